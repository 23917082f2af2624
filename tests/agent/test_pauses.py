"""What the sidecar makes of a paused rank's output and of its place in the source."""

import textwrap

import pytest

from stallwatch_agent.process.python_stacks import line_and_callee
from stallwatch_agent.records.loop_frames import LoopFrames
from stallwatch_agent.records.output import Output
from stallwatch_agent.records.reader import RecordReader
from stallwatch_agent.sidecar.pauses import place_of
from stallwatch_agent.wire.process import Frame, ThreadState
from tests.probe.probing import run_probed


def record_of(tmp_path, script):
    done, (path,) = run_probed(tmp_path, "import stallwatch\n" + textwrap.dedent(script))
    assert done.returncode == 0, done.stderr
    return done, RecordReader(str(path))


def news_of(tmp_path, script):
    done, record = record_of(tmp_path, f"stallwatch.step()\n{script}")
    output = Output(record)
    record.refresh()
    kinds = [kind for _, kind in output.news()]
    record.close()
    return done, kinds


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("uploaded shard {n}: 200 OK", "line"),
        ("12:00:0{n} scored {n} of 9, {n} pending, error rate 0.{n}", "line"),
        ("\\r {n}0%|###   | {n}/10 [00:0{n}<00:10, 1.0{n}it/s, waiting=3]", "line"),
        ("\\r 30%|###   | 3/10 [00:0{n}<00:1{n}, 1.0{n}it/s]", "repeat"),
        ("2026-03-0{n} 10:00:0{n},12{n} INFO the queue is empty", "repeat"),
        ("[177000000{n}.5] no answer after {n}.0 s{'.' * n}", "repeat"),
        ("\\x1b[3{n}mwaiting for the server ({n})", "repeat"),
        ("attempt {n}: connection refused", "retry"),
    ],
)
def test_a_line_is_new_unless_only_time_has_passed(line, expected, tmp_path):
    _, kinds = news_of(tmp_path, f'for n in range(1, 5): print("rank", 0, f"{line}")')
    assert kinds[-1] == expected


def test_output_that_overruns_the_ring_is_unchanged_and_its_end_is_read(tmp_path):
    done, kinds = news_of(tmp_path, "for n in range(999): print('é' * (n % 400), n)")
    assert done.stdout.splitlines() == [f"{'é' * (n % 400)} {n}" for n in range(999)]
    assert set(kinds) == {"line"}


def test_printing_works_at_the_recursion_limit_and_at_shutdown(tmp_path):
    done, record = record_of(
        tmp_path,
        """
        import sys
        stallwatch.step()
        assert sys.stdout is sys.__stdout__ and sys.stdout.write("") == 0

        def dive():
            try:
                dive()
            except RecursionError:
                print("deep")

        class Late:
            def __del__(self, write=sys.stdout.write):
                write("late")

        dive()
        sys.late = Late()
        """,
    )
    record.refresh()
    record.close()
    assert (done.stdout.endswith("deep\nlate"), done.stderr) == (True, "")
    assert not record.facts.notes and not record.is_off("steps")


LOOPS = """
    def sample():
        while False:
            pass  # every step

    def sometimes(step):
        if step % 100:
            return
        while False:
            pass  # after a return

    def generate():
        while False:
            pass  # generating

    def train():
        for step in range(3):
            sample()  # samples
            sometimes(step)  # sometimes
            if step == 2:
                generate()  # guarded
            stallwatch.step()
        generate()  # after the loop

    train()  # trains
    generate()  # after training
"""


@pytest.mark.parametrize(
    ("marks", "enclosing", "is_in_every_step"),
    [
        (("every step", "samples", "trains"), 2, True),
        (("after a return", "sometimes", "trains"), 2, False),
        (("generating", "guarded", "trains"), 2, False),
        (("generating", "after the loop", "trains"), 2, False),
        (("generating", "after training"), 1, False),
    ],
)
def test_a_stack_is_held_against_the_steps(marks, enclosing, is_in_every_step, tmp_path):
    _, record = record_of(tmp_path, LOOPS)
    record.refresh()
    record.close()
    lines = [line.partition("# ")[2] for line in (tmp_path / "train.py").read_text().splitlines()]
    places = (f"train.py:{lines.index(mark) + 1}" for mark in marks)
    frames = LoopFrames(record, [Frame(where=where, function="f", user=True) for where in places])
    assert (frames.enclosing(), bool(frames.step_loop())) == (enclosing, is_in_every_step)


def stack(*calls):
    parts = (call.rpartition(" ") for call in (*calls, "my.py main"))
    return tuple(Frame(where=f"{f}:1", function=name, user=f == "my.py") for f, _, name in parts)


def test_pauses_in_a_librarys_loop_have_places_of_their_own():
    def place(*calls):
        return place_of(ThreadState(stack=stack(*calls, "trainer/loop.py fit")))

    assert place("ssl.py read", "trainer/hub.py push") == place("trainer/hub.py push")
    assert place("trainer/hub.py push") != place("trainer/loop.py fetch")


def test_work_is_named_in_the_users_terms():
    importing = stack("<frozen importlib._bootstrap_external> _compile_bytecode")
    assert line_and_callee(importing)[1] == "an import"
    saving = stack("torch/serialization.py _save", "torch/serialization.py save")
    assert line_and_callee(saving) == (saving[-1], "torch's save")
