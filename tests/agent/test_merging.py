import pytest

from stallwatch_agent.process.merging import merge_threads
from stallwatch_agent.wire.process import Blocker, Frame, ThreadState


def loader(line, **state):
    stack = (Frame(where=f"feed.py:{line}", function="fill", user=True),)
    return ThreadState(name="loader", stack=stack, **state)


QUEUE = [loader(line, working=True, blocker=Blocker(kind="lock")) for line in (7, 8, 8)]


def test_threads_at_work_in_one_function_are_shown_at_their_commonest_line():
    (crowd,) = merge_threads(QUEUE)
    assert (crowd.count, crowd.stack[0].where) == (3, "feed.py:8")


def test_the_gil_s_holder_is_one_of_the_crowd_while_it_waits_for_a_core():
    (crowd,) = merge_threads([*QUEUE, loader(9, holds_gil=True)])
    assert (crowd.count, crowd.holds_gil) == (4, True)


def test_a_thread_that_sleeps_with_the_gil_stands_alone_and_first():
    sleeper = loader(9, holds_gil=True, blocker=Blocker(kind="lock"))
    assert [thread.count for thread in merge_threads([*QUEUE, sleeper])] == [1, 3]


@pytest.mark.parametrize("frames", [0, 1])
def test_a_stack_that_was_read_in_part_is_one_of_the_crowd(frames):
    inner = Frame(where="feed.py:3", function="<genexpr>", user=True)
    whole = ThreadState(stack=(inner, *loader(8).stack), working=True)
    (crowd,) = merge_threads([ThreadState(stack=(inner,)[:frames], working=True), whole, whole])
    assert (crowd.count, crowd.stack) == (3, whole.stack)


def test_a_thread_that_seldom_gets_to_wake_is_one_of_the_crowd():
    (crowd,) = merge_threads([*QUEUE, loader(8, wakes=2.0)])
    assert (crowd.count, crowd.working) == (4, True)


def test_a_thread_that_never_wakes_is_not():
    asleep = loader(8, blocker=Blocker(kind="lock"))
    assert [thread.count for thread in merge_threads([*QUEUE, asleep])] == [3, 1]
