"""Equal stacks merged across ranks, the odd one first."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from stallwatch_agent.wire.process import Member, Process, ThreadState
from stallwatch_server.diagnosis.facts.stacks import user_frame
from stallwatch_server.diagnosis.facts.wait_chain import ChainLink, describe_wait, workers
from stallwatch_server.diagnosis.model import Job
from stallwatch_server.document.model import MergedStack, StackFrame

_GROUPS_KEPT = 32


def merge_stacks(job: Job, suspects: Collection[int] = ()) -> list[MergedStack]:
    """The rarest come first, and ``suspects`` settle a tie."""
    ranks: defaultdict[object, set[int]] = defaultdict(set)
    examples: dict[object, ChainLink] = {}
    for number in sorted(job.ranks):
        if (process := job.ranks[number].report.process) is not None:
            for member, thread in _worth_showing(process):
                own = member is process
                key = (own, thread.main, thread.stack or member.command)
                ranks[key].add(number)
                if key not in examples:
                    examples[key] = ChainLink(_name(member, thread, own), member, thread)
    blamed = set(suspects)
    order = sorted(ranks, key=lambda key: (len(ranks[key]), blamed.isdisjoint(ranks[key])))
    return [_merged(examples[key], ranks[key]) for key in order[:_GROUPS_KEPT]]


def _worth_showing(process: Process) -> Iterator[tuple[Member, ThreadState]]:
    """Leaves out the threads that libraries keep asleep in every process."""
    for member in (process, *workers(process)):
        for thread in member.threads:
            if thread.main or (thread.stack and (thread.working or user_frame(thread))):
                yield member, thread


def _name(member: Member, thread: ThreadState, own: bool) -> str:
    name = "main thread" if thread.main else f'thread "{thread.name}"'
    if own:
        return name
    return f"child {member.command}" + ("" if thread.main else f", {name}")


def _merged(link: ChainLink, ranks: set[int]) -> MergedStack:
    return MergedStack(
        ranks=sorted(ranks),
        thread=link.who,
        count=link.member.count * link.thread.count,
        doing="runs" if link.thread.working else describe_wait(link),
        frames=[
            StackFrame(where=frame.where, function=frame.function, user=frame.user)
            for frame in link.thread.stack or ()
        ],
    )
