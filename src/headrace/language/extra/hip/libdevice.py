"""Another path to `extra.libdevice`."""

from headrace.language.extra.libdevice import *  # noqa: F403
