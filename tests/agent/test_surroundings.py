"""What the sidecar says of the source around a line of a call path."""

import os
import time

import pytest

from stallwatch_agent.source.files import SourceFiles
from stallwatch_agent.source.surroundings import surroundings, switches

SOURCE = """\
class Trainer:
    @decorated
    def fit(self, loader):
        if self.rank != 0:
            return
        for batch in loader:  # a comment
            for part in batch:
                if not part:
                    break
            if self.is_bad(
                batch,
            ):
                continue
            if self.syncs:
                pass
            else:
                self.exchange(batch)
            if self.is_done:
                break
        if self.is_tired:
            return

    def other(self):
        if self.never:
            return
"""


@pytest.mark.parametrize("is_users", [True, False])
@pytest.mark.parametrize("saved_as", ["\n", "\r\n"])
def test_blocks_and_the_jumps_that_lead_past_a_line_are_found(is_users, saved_as):
    source = (SOURCE + f"# {is_users}\n").replace("\n", saved_as).encode("utf-8-sig")
    found = surroundings(source, "Trainer.fit", 2, 17, is_users)
    assert found.source == ("self.exchange(batch)" if is_users else "")
    assert [(block.kind, block.line, block.text) for block in found.blocks] == [
        ("for", 6, "for batch in loader:"),
        ("else", 14, "if self.syncs:"),
    ]
    assert {(jump.kind, jump.guard.text) for jump in found.jumps} == {
        ("return", "if self.rank != 0:"),
        ("continue", "if self.is_bad(batch):"),
        ("break", "if self.is_done:"),
    }


@pytest.mark.parametrize(
    "line",
    [
        "save(model, token='s3cr3t-value')",
        "if password == 's3cr3t-value': pass",
        "if password != b's3cr3t-value': pass",
        "upload('https://me:s3cr3t-value@example.org/model')",
        "upload(f'https://me:s3cr3t-value@{host}/model')",
        "post(headers={'Authorization': 'Token s3cr3t-value'})",
        "login(password=f's3cr3t-{value}')",
        "config['api_key'] = 's3cr3t-value'",
        "login(password='s3cr3t' '-value')",
        "save(model)  # the password is s3cr3t-value",
    ],
)
def test_no_secret_is_shown(line):
    shown = surroundings(f"{line}\n".encode(), "<module>", 1, 1, is_users=True).source
    assert shown
    assert "s3cr3t" not in shown


def test_code_that_only_names_a_secret_is_shown_whole():
    line = "save(path='last.pt', token=token)"
    assert surroundings(line.encode(), "<module>", 1, 1, is_users=True).source == line


@pytest.mark.parametrize("source", [b"", b"\0\xff", b"def (", b"x = " + b"-" * 50_000 + b"1"])
@pytest.mark.parametrize("is_users", [True, False])
def test_what_cannot_be_read_has_no_surroundings(source, is_users):
    assert surroundings(source, "fit", 1, 1, is_users) == ("", (), ())


def test_lines_that_steer_a_trainer_are_found_with_their_conditions():
    source = b"""\
from library import EarlyStoppingCallback
def on_step_end(control):
    # control.should_save = True
    if control.should_log == 1 and late():
        control.should_training_stop = True
"""
    ((name, number, around, _),) = switches(source)
    assert (name, number) == ("should_training_stop", 5)
    assert around.blocks[0].text == "if control.should_log == 1 and late():"


def test_a_switch_on_which_the_ranks_agree_is_no_suspect():
    agreed = b"trainer.should_stop = trainer.strategy.reduce_boolean_decision(stop)\n"
    assert not switches(agreed)
    assert switches(b"trainer.should_stop = loss < reduced\n")


def test_no_sync_reaches_only_as_far_as_its_function():
    source = b"def step():\n    with model.no_sync():\n        learn()  # under no_sync\nstep()\n"
    assert [(each.line, each.reach) for each in switches(source)] == [(2, range(1, 4))]


def test_a_file_that_was_edited_while_the_job_ran_is_not_quoted(tmp_path):
    read_early, read_late = (tmp_path / name for name in ("early.py", "late.py"))
    for path in (read_early, read_late):
        path.write_text("first()\n")
    files = SourceFiles()
    assert files.kept(str(read_early)) == b"first()\n"
    for path in (read_early, read_late):
        path.write_text("second()\n")
        os.utime(path, (now := time.time(), now))
    assert (files.kept(str(read_early)), files.kept(str(read_late))) == (b"first()\n", b"")
