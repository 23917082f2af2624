"""NCCL's completion logic, on states that ``jobs/nccl_states.py`` has recorded on a GPU."""

import copy
import json
from pathlib import Path

import pytest

from stallwatch import _layout as layout
from stallwatch._hooks.torch_distributed import device
from stallwatch._record import Record

STATES = json.loads((Path(__file__).parent / "recorded/flight_recorder.json").read_text())["states"]


class Call:
    completed = 0

    def complete(self):
        self.completed += 1


class Rank:
    """A queue for each of two groups. A target is 100 times the group, plus the number."""

    def __init__(self, record):
        self.words = record.words
        self.call = Call()
        self.watch = device.Watch(lambda: self.dump)
        self.watch.queues = {"0": device.Queue(), "1": device.Queue()}

    def submit(self, *targets):
        for target in targets:
            self.watch.queues[str(target // 100)].add(self.call, target)

    def poll(self, *counts):
        """Return what the main thread is shown to wait for."""
        state = copy.deepcopy(STATES["all_reduces, pending"])
        status = state["pg_status"].pop("0")
        for uid, (enqueued, completed) in enumerate(counts):
            state["pg_status"][str(uid)] = {
                **status,
                "last_enqueued_collective": str(enqueued),
                "last_completed_collective": str(completed),
            }
        return self.see(state)

    def see(self, state):
        self.dump = json.dumps(state).encode()
        self.watch.poll()
        first, more = self.words[layout.SLOTS], layout.SLOTS + layout.SLOT_TARGETS
        rest = self.words[more : more + self.words[layout.SLOTS + layout.SLOT_MORE]]
        return [first, *rest] if first else []


@pytest.fixture
def rank(monkeypatch):
    monkeypatch.setattr(device, "record", Record())
    return Rank(device.record)


@pytest.mark.parametrize(
    ("name", "targets", "awaited"),
    [("all_reduces", [1, 2], [1]), ("message", [1], [1]), ("batch", [1, 2], [1, 2])],
)
def test_a_recorded_wait_for_a_late_peer(rank, name, targets, awaited):
    device.coalesce(name == "batch")
    rank.submit(*targets)
    device.coalesce(False)
    rank.see(STATES[f"{name}, pending"])
    assert rank.see(STATES[f"{name}, pending"]) == awaited
    assert rank.see(STATES[f"{name}, complete"]) == []
    assert rank.call.completed == len(targets)


def test_a_host_that_runs_ahead_of_a_moving_device_does_not_wait(rank):
    for step in range(1, 20):
        rank.submit(2 * step - 1, 2 * step)
        assert rank.poll((2 * step, 2 * step - 2)) == []
    assert rank.call.completed == 36


def test_the_oldest_operation_is_the_wait_until_the_device_moves(rank):
    rank.submit(1, 2, 3, 4, 5)
    assert rank.poll((5, 3)) == []
    assert rank.poll((5, 3)) == [4]
    assert rank.call.completed == 3
    assert rank.poll((5, 5)) == []
    assert rank.call.completed == 5


def test_the_first_operation_of_all_can_be_stuck(rank):
    rank.submit(1, 2)
    rank.poll((2, -1))
    assert rank.poll((2, -1)) == [1]


def test_every_stuck_group_is_shown(rank):
    rank.submit(1, 101, 102)
    rank.poll((1, -1), (2, 1))
    assert rank.poll((1, -1), (2, 1)) == [1, 102]


def test_coalesced_messages_are_one_operation_and_numbered_apart(rank):
    rank.submit(1, 2, 3)
    device.coalesce(True)
    rank.submit(8, 9)
    device.coalesce(False)
    rank.poll((1, 3))
    assert rank.poll((1, 3)) == [8, 9]


def test_a_wait_that_the_thread_declared_is_left_alone(rank):
    rank.submit(1)
    rank.words[layout.SLOTS] = 77
    rank.poll((1, -1))
    assert rank.poll((1, -1)) == [77]


def test_without_the_recorder_the_rank_is_not_watched(rank, monkeypatch):
    reasons = []
    monkeypatch.setattr(device, "blind", reasons.append)
    rank.submit(1)
    assert rank.poll() == rank.poll() == []
    assert "flight recorder is switched off" in reasons[0]
