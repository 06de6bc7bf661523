"""Seeing whether launches put their CTAs in pairs, which each decides for itself."""

from contextlib import contextmanager
from unittest import mock

from headrace.runtime.launch import launcher


@contextmanager
def pairings():
    """Gives a list of that, for each launch that had the choice and whose launcher was made inside."""
    seen, define = [], launcher.define

    class Watched(dict):
        def __missing__(self, key):
            seen.append(self["verdicts"][key][0])
            return self["verdicts"][key]

    def watching(name, params, body, scope):
        watched = {"pairing": Watched(verdicts=scope["pairing"])} if "pairing" in scope else {}
        return define(name, params, body, scope | watched)

    with mock.patch.object(launcher, "define", watching):
        yield seen
