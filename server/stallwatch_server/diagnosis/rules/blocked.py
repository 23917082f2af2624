"""A rank is idle on a lock, stdin, a child, a file, a socket or a sleep."""

from dataclasses import replace

from stallwatch_server.diagnosis import profiles
from stallwatch_server.diagnosis.facts.blocking import Holdup
from stallwatch_server.diagnosis.facts.device import (
    advice_on,
    is_in_sync,
    name_device,
    spins_in_place,
)
from stallwatch_server.diagnosis.facts.job import Facts
from stallwatch_server.diagnosis.facts.logged import Absent
from stallwatch_server.diagnosis.facts.spinning import hot_lines, spins
from stallwatch_server.diagnosis.facts.stacks import (
    all_calls,
    library_calls,
    line_of,
    main_thread,
    user_frame,
)
from stallwatch_server.diagnosis.facts.suspects import Suspect, at_prompt
from stallwatch_server.diagnosis.facts.wait_chain import (
    ChainLink,
    into_member,
    lines_of,
    start_of,
    waits_for_unknown_thread,
    workers,
)
from stallwatch_server.diagnosis.facts.wait_ends import (
    advice_for,
    is_own_making,
    known_wait,
    may_end_unaided,
    name_end,
)
from stallwatch_server.diagnosis.hypothesis import Cause, Hypothesis, Line
from stallwatch_server.diagnosis.kinds import Rule
from stallwatch_server.diagnosis.model import Abstention, Rank
from stallwatch_server.diagnosis.policy.durations import ITERATOR_CLOSES_S
from stallwatch_server.diagnosis.wording import describe_events
from stallwatch_server.text.words import agree, name_ranks, sentence

RULE = Rule("a rank is blocked")

_READINGS_OF_ONE_CALL = 4
_MAY_COMMUNICATE = (
    " Whether the last collectives have completed is not observed, so it may be a {} or the "
    "network."
)


@RULE.explains(Suspect, decisive=True)
def _waits_for_a_person(suspect: Suspect, facts: Facts) -> Cause | Abstention:
    process = suspect.process
    for member in (process, *process.relatives):
        debugged = [each for each in member.threads if profiles.shows("debugger", all_calls(each))]
        thread = main_thread(member)
        if member.state == "traced" or (debugged and not suspect.is_busy):
            thread = debugged[0] if debugged else thread
            state, what = "stopped in a debugger", "sits in a debugger"
        elif at_prompt(member) and (member is process or not member.python or thread.stack):
            state, what = "at an interactive prompt", "sits at a prompt"
        else:
            continue
        return Cause(
            state=state,
            lines=((what, line_of(thread)),),
            advice="nothing, if someone is at the keyboard; this never pages. "
            "Otherwise remove the breakpoint or the prompt.",
            lasted_s=suspect.quiet_s,
            outlook="harmless",
        )
    if start_of(process).awaits != "stdin" or suspect.main.working or suspect.script_ended:
        return Abstention("the rank is not at a prompt or in a debugger")
    # Whatever its other threads do meanwhile, they will not answer.
    return replace(_describe(suspect), lasted_s=suspect.quiet_s - (process.main_worked_s or 0.0))


@RULE.explains(Suspect, decisive=True)
def _waits_for_its_gpu(suspect: Suspect, facts: Facts) -> Cause | Abstention:
    report, line = suspect.report, line_of(suspect.main)
    is_long_phase = suspect.phase is not None and suspect.phase.long
    cause = _on_its_gpu(facts.job.ranks[report.rank], line, facts)
    if is_in_sync(report) or (report.device and start_of(suspect.process).awaits == "driver"):
        return replace(cause, outlook="working") if is_long_phase else cause
    if is_long_phase or not spins_in_place(report, _READINGS_OF_ONE_CALL):
        return Abstention("the rank does not wait for a GPU")
    return replace(
        cause,
        state="inside one native call, which either waits for the GPU or computes",
        lines=(("spins without the GIL", line),),
        advice=f"if this line computes on the CPU, it may only be slow. If not, {cause.advice}",
    )


@RULE.explains(Rank, decisive=True)
def _syncs_unseen(rank: Rank, facts: Facts) -> Cause | Abstention:
    if not is_in_sync(rank.report):
        return Abstention("the rank is in no call that waits for a GPU")
    return _on_its_gpu(rank, None, facts)


def _on_its_gpu(rank: Rank, line: str | None, facts: Facts) -> Cause:
    may_communicate = rank.ledger is not None and bool(rank.ledger.unconfirmed)
    device = name_device([rank])
    return Cause(
        state=f"waiting for work that was queued on the {device}",
        lines=((f"waits for the {device}", line),),
        advice=advice_on(device),
        lasted_s=rank.report.quiet_s,
        outlook="queued",
        grace_s=facts.thresholds.as_before(facts.usual.lasted_s(rank.report)),
        remark=_MAY_COMMUNICATE.format(device) if may_communicate else "",
    )


@RULE.explains(Suspect)
def _closes_an_iterator(suspect: Suspect, facts: Facts) -> Cause | Abstention:
    """Explain a rank that has taken its last batch, and waits in native code at the loop's line."""
    loaders = suspect.report.data.loaders if suspect.report.data else ()
    line = suspect.main.stack[0].where if suspect.main.stack else None
    is_idle = suspect.is_on_a_lock and not suspect.working and not suspect.script_ended
    if not is_idle or not any(each.exhausted and each.site.where == line for each in loaders):
        return Abstention("the rank is not at the end of a pass")
    return Cause(
        state="at the end of a pass over the data, waiting for the iterator's threads to end",
        lines=(("waits for its iterator to close", line),),
        advice=profiles.fix("close_iterator"),
        lasted_s=suspect.idle_s,
        grace_s=ITERATOR_CLOSES_S,
    )


def _idle_workers(suspect: Suspect, chain: list[ChainLink]) -> list[Line]:
    """List the children that a rank which polls or waits for an event may be waiting for."""
    if len(chain) > 1 or chain[0].awaits not in ("sleep", "lock", "poll"):
        return []
    links = [into_member(member, "child") for member in workers(suspect.process)]
    busy = [link for link in links if user_frame(link.thread)]
    own = (link for link in busy if not profiles.shows("loader_worker", library_calls(link.thread)))
    return [link.line() for link in own][:2]


@RULE.explains(Suspect)
def _idles(suspect: Suspect, facts: Facts) -> Cause | Abstention:
    if suspect.working or suspect.script_ended:
        return Abstention("the rank is working, or its script has ended")
    pause, main = suspect.report.pause, suspect.main
    goes_round = pause is not None and pause.is_in_bounded_loop and main.wakes > 0
    is_unseen = goes_round or known_wait(suspect.chain[-1]) is not None
    return replace(_describe(suspect), grace_s=facts.thresholds.unseen_s * is_unseen)


@RULE.explains(Suspect)
def _spins(suspect: Suspect, facts: Facts) -> Cause | Abstention:
    loop = suspect.report.pause and suspect.report.pause.step_loop
    if not loop or not suspect.main.working or not spins(suspect, facts.usual, []):
        return Abstention("the rank does not spin in a loop that its steps go through")
    lines = hot_lines(suspect)
    if all(where != loop for _, where in lines):
        lines.append(("has not left this loop", loop))
    return Cause(
        state="spinning in a loop that its earlier steps left at once",
        lines=tuple(lines),
        advice="find why this loop's condition no longer ends it, and limit its tries.",
        lasted_s=suspect.quiet_s,
        fault_in="code",
    )


def _describe(suspect: Suspect) -> Cause:
    chain = suspect.chain
    end = chain[-1]
    # The holder of a file lock may sleep for good reasons; that it keeps the lock is the fault.
    telling = next((link for link in chain if link.awaits == "file_lock"), end)
    if end.awaits == "stdin":
        telling = end
    elif len(chain) > 1 and waits_for_unknown_thread(chain[0]):
        telling = chain[0]
    name = name_end(telling)
    if telling.member is not suspect.process:
        name = f"{telling.member.command}, which is blocked on {name}"
    lines = lines_of(chain)
    circles = [(describe_events(each), None) for each in suspect.progress.circles]
    is_elsewhere = any(profiles.shows("runs_elsewhere", link.member.command) for link in chain)
    return Cause(
        state=f"blocked on {name}",
        outlook="working" if is_elsewhere and end.awaits != "stdin" else "idle",
        lines=(
            *(lines if telling is end else lines[::-1]),
            *circles,
            *_idle_workers(suspect, chain),
        ),
        advice=advice_for(telling),
        lasted_s=suspect.idle_s,
        self_inflicted=end.awaits == "stdin" and all(on.awaits != "file_lock" for on in chain),
        fault_in="code" if is_own_making(end) and not suspect.report.device else None,
        may_pass=may_end_unaided(end),
        nap_s=(end.member.nap_s or 0.0) if end.thread.main else 0.0,
    )


@RULE.explains(Rank)
def _cannot_be_observed(rank: Rank, facts: Facts) -> Cause | Abstention:
    if rank.report.quiet_s < facts.thresholds.notice_s:
        return Abstention("the rank makes progress")
    return Cause(
        state="making no progress, and could not be observed from outside",
        lines=(("is quiet; whether it works or idles could not be seen", None),),
        advice="run `stallwatch doctor` on its node to see why it cannot be observed.",
        lasted_s=rank.report.quiet_s,
        outlook="working",
    )


@RULE.explains(Holdup)
def _idles_in_a_graph(holdup: Holdup, facts: Facts) -> Hypothesis | Abstention:
    if not holdup.idle_in_graphs(facts.graph):
        return Abstention("no rank idles inside a compiled graph")
    return replace(
        holdup.found,
        summary="The ranks are idle inside their graphs, and no collective completes.",
        advice="look at the input pipeline that the graph reads, and at the network. "
        + profiles.fix("same_graph"),
    )


@RULE.explains(Absent)
def _never_came(absent: Absent, facts: Facts) -> Hypothesis:
    who = name_ranks(absent.ranks)
    return Hypothesis(
        ranks=absent.ranks,
        summary=f"{sentence(who)} {absent.sign}. Nothing here tells whether "
        f"{agree(absent.ranks, 'it is', 'they are')} stuck or still working.",
        advice=f"read the last output of {who}. While the job still hangs, `stallwatch inspect "
        "PID` shows the line that holds it; next time, start it with `stallwatch run`.",
    )
