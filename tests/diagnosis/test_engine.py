"""Rules fail alone, the policy alone judges, and a job that has not paged says why."""

import re

import pytest
from msgspec.structs import replace

from stallwatch_agent.wire.evidence import Reading, SourceEvidence
from stallwatch_server.diagnosis import engine, profiles
from stallwatch_server.diagnosis.facts.divergence import Divergence
from stallwatch_server.diagnosis.facts.peers import Peers
from stallwatch_server.diagnosis.kinds import kinds
from stallwatch_server.diagnosis.model import Options
from stallwatch_server.jobs.state import JobState
from tests.diagnosis.programs import INFO, Op, report_of
from tests.diagnosis.test_absence import ASLEEP, COMPUTING, job_of, rank, thread
from tests.support.tools import ROOT

SOURCE = ROOT / "server/stallwatch_server/diagnosis"


def diagnose(*reports, now=0.0):
    return engine.diagnose(job_of(*reports), now, Options())


def mismatch():
    state = JobState("job", INFO)
    for number, op in enumerate(("barrier", "allreduce", "allreduce")):
        state.apply(report_of(number, 3, 1, [Op(op, (0, 1, 2))], steady=True), 0.0)
    return engine.diagnose(state.views()[0], 0.0, Options())


@pytest.mark.parametrize(("kind", "fact"), [("uneven_batches", Divergence), ("straggler", Peers)])
def test_a_rule_that_raises_costs_only_itself(kind, fact):
    functions = kinds()[kind].functions
    functions.insert(0, (fact, True, lambda *_: 1 / 0))
    engine._rules_for.cache_clear()
    try:
        diagnosis = mismatch()
    finally:
        del functions[0]
        engine._rules_for.cache_clear()
    assert (diagnosis.stall.kind, diagnosis.stall.ranks) == ("collective_mismatch", (0,))
    assert [(name, type(error)) for name, error in diagnosis.errors] == [(kind, ZeroDivisionError)]


def test_finding_nothing_after_an_error_resolves_no_incident(monkeypatch):
    monkeypatch.setattr(engine, "blame", lambda *_: 1 / 0)
    diagnosis = diagnose(rank(ASLEEP))
    assert (diagnosis.stall, diagnosis.conclusive) == (None, False)


def test_rules_that_find_nothing_say_why():
    reasons = {each.rule: each.reason for each in mismatch().abstentions}
    assert (
        reasons["uneven_batches"]
        == "no rank has come to the end of a loop that others are still in"
    )


@pytest.mark.parametrize(
    ("main", "quiet_s", "words", "pages_in_s"),
    [
        (ASLEEP, 4, "A pause of under 10 s is usual", 56),
        (ASLEEP, 20, "waits for rank 0. No deadlock is proven", 40),
        (COMPUTING, 20, "--busy-after", 1780),
        (thread("stdin", "pdb.py interaction", "my.py train"), 20, "no reason to page", None),
    ],
)
def test_a_quiet_job_says_what_it_waits_for_and_when_it_pages(main, quiet_s, words, pages_in_s):
    quiet = diagnose(rank(main, quiet_s=quiet_s)).quiet
    assert words in quiet.waits_for
    assert quiet.pages_in_s == pages_in_s
    if pages_in_s:
        assert diagnose(rank(main, quiet_s=quiet_s + pages_in_s - 1)).stall.severity == "notice"
        paged = diagnose(rank(main, quiet_s=quiet_s + pages_in_s))
        assert (paged.stall.severity, paged.quiet) == ("page", None)


def test_the_time_to_a_page_allows_for_the_age_of_the_report():
    assert diagnose(rank(ASLEEP, quiet_s=20), now=3.0).quiet.pages_in_s == 37


def test_a_job_that_advances_has_nothing_to_explain():
    assert diagnose(rank(quiet_s=0.1)).quiet is None


def files_with(pattern):
    found = (path for path in SOURCE.rglob("*.py") if re.search(pattern, path.read_text()))
    return sorted(str(path.relative_to(SOURCE)) for path in found)


def test_only_the_policy_judges_and_only_facts_prove():
    assert files_with(r"\b(severity|certainty)=|\bFinding\(") == ["policy/judgement.py"]
    assert files_with(r"Proof\(\)") == [
        f"facts/{name}.py" for name in ("aftermath", "divergence", "failure")
    ]


def test_rules_name_no_library():
    named = files_with(r"(?i)torch|horovod|hvd\.|mpi4py|tensorflow|keras")
    assert [name for name in named if name.startswith("rules/")] == []


def test_every_fix_that_a_rule_asks_for_is_in_a_profile():
    text = "".join(path.read_text() for path in SOURCE.rglob("*.py"))
    asked = set(re.findall(r"""(?:profiles\.fix|fix_for|fix_of)\(["'](\w+)""", text))
    assert asked == {name for profile in profiles.profiles().values() for name in profile.fixes}
    assert "hvd.join()" in profiles.fix("uneven_batches", "horovod+mpi4py")
    assert "allreduce of the minimum" in profiles.fix("uneven_batches", None)


@pytest.mark.parametrize(
    ("source", "lines"),
    [
        (
            SourceEvidence(readings=(Reading("memory", 0.01), Reading("io", 0.6))),
            ["its node stalls on io 60% of the time"],
        ),
        (SourceEvidence(unseen="it is off"), []),
    ],
)
def test_a_nodes_evidence_reaches_the_finding(source, lines):
    state = JobState("job", INFO)
    report = replace(report_of(0, 1, 1, []), ranks=(rank(ASLEEP),), evidence={"pressure": source})
    state.apply(report, 0.0)
    stall = engine.diagnose(state.views()[0], 0.0, Options()).stall
    assert [line.what for line in stall.evidence] == ["sleeps", *lines]
