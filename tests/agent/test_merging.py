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
