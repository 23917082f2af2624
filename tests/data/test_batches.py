"""Sizes of batches, and lengths of loaders."""

import dataclasses
import math
import random
from collections import UserDict, namedtuple

import numpy
import pytest

from stallwatch._data.batches import measure
from stallwatch._data.lengths import is_safe_to_ask

IMAGES, LABELS = numpy.zeros((8, 3, 4)), numpy.zeros(8)


@dataclasses.dataclass
class Fields:
    name: str
    images: object


class Touchy:
    def __getattribute__(self, name):
        pytest.fail(f"it was asked for {name}")


def holds_itself():
    batch = [IMAGES]
    batch.append(batch)
    return batch


@pytest.mark.parametrize(
    ("batch", "expected"),
    [
        (IMAGES, (8, 96)),
        ((IMAGES, LABELS), (8, 104)),
        (namedtuple("Pair", "x y")(IMAGES, LABELS), (8, 104)),
        ({"id": 7, "inputs": {"a": [IMAGES], "b": None}, "y": LABELS}, (8, 104)),
        (UserDict(ids=IMAGES), (8, 96)),
        (Fields("name", IMAGES), (8, 96)),
        ((5, IMAGES), (8, 96)),
        (["text"] * 20, (20, 20)),
        ([LABELS] * 1000, (1000, 8000)),
        (numpy.float32(1), (0, 1)),
        (7, (0, 0)),
        ([], (0, 0)),
        (None, (0, 0)),
    ],
)
def test_measure(batch, expected):
    assert measure(batch) == expected


def test_an_unknown_type_is_not_touched():
    assert measure({"odd": Touchy(), "images": IMAGES}) == (8, 96)


def test_a_batch_that_holds_itself_ends():
    assert measure(holds_itself())[0] == 8


@pytest.mark.parametrize(
    ("method", "is_safe"),
    [
        (lambda self: self.count, True),
        (lambda self: math.ceil(len(self.data) / self.size), True),
        (lambda self: len(list(iter(self))), False),
        (lambda self: sum(1 for _ in self), False),
        (lambda self: len(self.batches()), False),
        (lambda self: random.randrange(9), False),
    ],
)
def test_a_length_is_asked_only_of_plain_arithmetic(method, is_safe):
    assert is_safe_to_ask(type("Sampler", (), {"__len__": method})()) == is_safe
