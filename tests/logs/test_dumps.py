"""Flight Recorder's dumps in NCCL's format. Real ones of Gloo are in ``test_real_jobs.py``."""

import json
import os
import pickle

import pytest

from stallwatch_agent.errors import UserError
from tests.logs.samples import explained_dumps

C10D = "/env/lib/python3.11/site-packages/torch/distributed/distributed_c10d.py"
GROUPS = {"0": [0, 1, 2], "1": [1, 2]}


def call(line, name="all_reduce", size=4, dtype="Float", group="0"):
    return {
        "profiling_name": f"nccl:{name}",
        "process_group": (group, "default_pg" if group == "0" else "tensor_parallel"),
        "input_sizes": [[size]],
        "input_dtypes": [dtype],
        "is_p2p": "send" in name or "recv" in name,
        "frames": [
            {"name": name, "filename": C10D, "line": 9},
            {"name": "train", "filename": "/me/train.py", "line": line},
            {"name": "<module>", "filename": "/me/train.py", "line": 90},
        ],
    }


STEPS = [call(20), call(22, size=1)] * 5


def dump(calls, pending=1, kept=100):
    entries, counts = [], dict.fromkeys(GROUPS, 0)
    for record, each in enumerate(calls):
        group = each["process_group"][0]
        counts[group] += not each["is_p2p"]
        state = "scheduled" if record >= len(calls) - pending else "completed"
        own = {"record_id": record, "collective_seq_id": counts[group], "state": state}
        entries.append(each | own | {"retired": state == "completed"})
    config = {name: {"name": name, "ranks": str(ranks)} for name, ranks in GROUPS.items()}
    status = {"0": {"last_enqueued_collective": counts["0"]}}
    kept = entries[len(entries) - min(kept, len(entries)) :]
    return {"version": "2.10", "pg_config": config, "pg_status": status, "entries": kept}


def as_json(each):
    entries = [{k: v for k, v in entry.items() if k != "frames"} for entry in each["entries"]]
    return json.dumps(each | {"entries": entries})


@pytest.fixture
def verdict(tmp_path):
    def of(*dumps):
        for rank, each in enumerate(dumps):
            if each is not None:
                data = each if isinstance(each, bytes) else pickle.dumps(each, 2)
                (tmp_path / f"nccl_trace_rank_{rank}").write_bytes(data)
        return explained_dumps(tmp_path).verdict

    return of


def told(finding):
    return finding.kind, finding.ranks


@pytest.mark.parametrize("kept", [100, 7])
def test_an_extra_collective_that_paired_silently_is_the_first_difference(verdict, kept):
    usual = dump([*STEPS, call(20), call(22, size=1), call(20)], kept=kept)
    odd = dump([*STEPS, call(20), call(21, size=1), call(22, size=1)], kept=kept)
    finding = verdict(usual, odd, usual)
    assert told(finding) == ("collective_mismatch", (1,))
    assert "#12" in finding.evidence[0].what
    assert "collective 12," in finding.summary
    assert "/me/train.py:21" in finding.summary
    assert "shape" not in finding.summary + finding.advice


@pytest.mark.parametrize(("odd", "what"), [({"size": 3}, "shape"), ({"dtype": "Half"}, "type")])
def test_a_size_or_type_is_the_cause_on_one_path(verdict, odd, what):
    usual = dump([*STEPS, call(20)])
    finding = verdict(usual, usual, dump([*STEPS, call(20, **odd)]))
    assert told(finding) == ("collective_mismatch", (2,))
    assert f"the {what} differs" in finding.summary


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_has_no_paths_and_so_no_cause(verdict, encoding):
    usual, odd = (as_json(dump([*STEPS, call(20, size=n)])).encode(encoding) for n in (4, 3))
    finding = verdict(odd, usual, usual)
    assert told(finding) == ("collective_mismatch", (0,))
    assert "all_reduce #11" in finding.summary
    assert "no call paths" in finding.summary


def test_one_sides_line_is_shown_though_autograds_thread_has_no_frames(verdict):
    usual = dump([*STEPS, call(20) | {"frames": []}])
    finding = verdict(usual, dump([*STEPS, call(40, size=1)]), usual)
    assert (finding.ranks, finding.evidence[0].where) == ((1,), "/me/train.py:40")


@pytest.mark.parametrize("kept", [100, 0], ids=["whole", "only the active"])
def test_a_rank_that_is_behind_is_blamed_whatever_once_differed(verdict, kept):
    root, rest = [call(5, "broadcast"), *STEPS], [call(7, "broadcast"), *STEPS]
    ahead = [call(20), call(22, size=1)]
    finding = verdict(dump(root + ahead, 2), dump(rest, 0, kept), dump(rest + ahead, 2))
    assert told(finding) == ("blocked", (1,))
    assert "all_reduce #12" in finding.summary


def test_a_rank_that_waits_for_another_in_a_subgroup_is_innocent(verdict):
    dumps = dump([*STEPS, call(20)]), dump([*STEPS, call(19, group="1")]), dump(STEPS, 0)
    assert told(verdict(*dumps)) == ("blocked", (2,))


def test_ranks_that_wait_for_one_another_in_two_groups(verdict):
    world, pair = dump([*STEPS, call(20)]), dump([*STEPS, call(19, group="1")])
    assert told(verdict(world, world, pair)) == ("collective_mismatch", (2,))


def test_a_message_waits_for_its_peer(verdict):
    idle, receives = dump(STEPS, 0), dump([*STEPS, call(30, "recv 1<-0", group="1")])
    assert told(verdict(idle, idle, receives)) == ("blocked", (1,))


def test_dumps_that_agree(verdict):
    assert verdict(*[dump(STEPS, 0)] * 3) is None
    assert told(verdict(*[dump(STEPS)] * 3)) == ("transport_stall", ())


def test_a_missing_dump_counts_for_less_than_a_difference(verdict):
    usual = dump([*STEPS, call(20)])
    assert told(verdict(usual, None, usual)) == ("blocked", (1,))
    assert verdict(usual, None, dump([*STEPS, call(40, "barrier")])).kind == "collective_mismatch"


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize(
    ("data", "note"),
    [
        (pickle.dumps({"entries": [Trap()]}), "refers to Python code"),
        (pickle.dumps(dump(STEPS), 2)[:-40], "cut off"),
        (b"", "cut off"),
        (b"\x80\x02}r\xff\xff\xff\x0f.", "cut off"),
        (pickle.dumps({"version": "9", "entries": [{"profiling_name": 3}]}), "no known format"),
    ],
    ids=["code", "cut", "empty", "huge index", "other fields"],
)
def test_a_bad_file_is_reported_and_blames_nobody(verdict, tmp_path, monkeypatch, data, note):
    monkeypatch.chdir(tmp_path)
    assert verdict(dump(STEPS), data, dump(STEPS)).ranks == ()
    assert note in explained_dumps(tmp_path).limits[0]
    assert not (tmp_path / "sprung").exists()


def test_nodes_may_have_a_folder_each_but_two_hangs_are_refused(tmp_path):
    def write(folder, rank, calls):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / f"rank_{rank}").write_bytes(pickle.dumps(dump(calls, len(calls) % 2)))

    (tmp_path / "slurm-71").write_text("epoch 3")
    write("a", 0, STEPS)
    for rank in (1, 2):
        write("b", rank, [*STEPS, call(20)])
    assert explained_dumps(tmp_path).verdict.ranks == (0,)
    write("a", 1, STEPS)
    with pytest.raises(UserError, match="rank 1 has two dumps"):
        explained_dumps(tmp_path)
