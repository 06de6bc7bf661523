"""Changing a chip's thresholds, so that kernels small enough to simulate get what only large ones would."""

from dataclasses import replace
from unittest import mock

from headrace.targets import TARGETS

PING_PONG_AT_ANY_SIZE = {"ping_pong_accumulator_bytes": 1, "shared_ring_bytes": 1}


def retuned(chip, **thresholds):
    """A context in which `chip` has these fields of `Tuning`."""
    target = TARGETS[chip]
    return mock.patch.dict(TARGETS, {chip: replace(target, tuning=replace(target.tuning, **thresholds))})
