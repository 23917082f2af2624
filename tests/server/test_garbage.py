"""A freeze of the cycle collector must not keep real garbage for good."""

import gc
import weakref

import pytest

from stallwatch_server.monitor.gc_freeze import GcFreeze


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.fixture(autouse=True)
def only_collections_asked_for():
    gc.disable()
    yield
    gc.enable()


def outlives_a_young_collection(freeze, now):
    garbage = weakref.ref(Cycle())
    freeze.skip_young_objects(now)
    gc.collect(1)
    has_survived = garbage() is not None
    gc.collect()
    assert garbage() is None
    return has_survived


def test_a_freeze_is_short_and_rare():
    freeze = GcFreeze()
    spared = [now for now in (0, 59, 61, 599, 601) if outlives_a_young_collection(freeze, now)]
    assert spared == [0, 59, 601]
