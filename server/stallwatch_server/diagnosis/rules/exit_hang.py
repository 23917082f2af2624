"""The script has finished, and the process does not exit."""

import re

from stallwatch_server.diagnosis.facts.job import Facts
from stallwatch_server.diagnosis.facts.stacks import all_calls, helpers, line_of
from stallwatch_server.diagnosis.facts.suspects import Suspect
from stallwatch_server.diagnosis.facts.wait_chain import (
    ChainLink,
    follow,
    into_member,
    into_thread,
    lines_of,
    start_of,
    unlikeliness,
    workers,
)
from stallwatch_server.diagnosis.hypothesis import Cause, Line
from stallwatch_server.diagnosis.kinds import Rule
from stallwatch_server.diagnosis.model import Abstention

RULE = Rule("it hangs on exit", "code")

_JOINS_CHILDREN = re.compile(r"^multiprocess(ing)?/util\.py:_exit_function$", re.MULTILINE)
_FLUSHES_QUEUE = re.compile(r"^multiprocess(ing)?/queues\.py:_finalize_join$", re.MULTILINE)
_JOINS_THREADS = re.compile(r"^threading\.py:_shutdown$", re.MULTILINE)
_FINISH = " With --on-exit-hang finish, stallwatch ends such a job with the script's own status."


@RULE.explains(Suspect)
def _outlives_its_script(suspect: Suspect, facts: Facts) -> Cause | Abstention:
    if not suspect.script_ended:
        return Abstention("the script has not ended")
    process = suspect.process
    main = start_of(process)
    calls = all_calls(main.thread)
    holders: list[ChainLink] = []
    if _FLUSHES_QUEUE.search(calls):
        holder = "a queue that nobody reads"
        advice = "drain the queue before the script ends, or call its cancel_join_thread()."
    elif _JOINS_CHILDREN.search(calls):
        holder = "a child process that is being joined"
        advice = "tell the child to stop before the script ends, or start it with daemon=True."
        awaited = main.blocker.pids if main.blocker else ()
        children = sorted(workers(process), key=lambda member: member.pid not in awaited)
        holders = [into_member(member, "child") for member in children[:1]]
    elif _JOINS_THREADS.search(calls):
        holder = "a thread that is not a daemon"
        advice = "tell the thread to stop before the script ends, or start it with daemon=True."
        holders = _outliving_threads(suspect)
    elif main.thread.stack:
        outermost = main.thread.stack[-1].function
        is_finalizer = outermost.endswith("__del__")
        holder = f"the {'finalizer' if is_finalizer else 'atexit handler'} {outermost}"
        advice = "give this clean-up a time limit, or do it before the script ends."
    elif suspect.report.stage == "finalizing":
        library = main.thread.library
        holder = "a native destructor or exit handler" + (f" in {library}" if library else "")
        advice = (
            "release that library's objects before the script ends, or flush all output and "
            "leave through os._exit()."
        )
    elif main.thread.stack == ():
        holder = "an atexit handler that is not written in Python"
        advice = "give this clean-up a time limit, or do it before the script ends."
    else:
        holder = "a thread, a child process or an atexit handler"
        advice = "stop the threads and child processes before the script ends."

    lines = [*lines_of(follow(process, holders[0] if holders else main))]
    lines += [link.line() for link in holders[1:3] if link.line() not in lines]
    status = suspect.report.asked_status
    asked = "" if status is None else f" with status {status}"
    ended: Line = (f"its script has ended{asked}", line_of(main.thread) if holders else None)
    return Cause(
        state=f"past the end of the script, but kept alive by {holder}",
        lines=(*lines, ended),
        advice=advice + _FINISH,
        lasted_s=suspect.idle_s,
        outlook="working" if suspect.working else "idle",
    )


def _outliving_threads(suspect: Suspect) -> list[ChainLink]:
    process = suspect.process
    threads = sorted(helpers(process), key=lambda thread: unlikeliness(thread)[::-1])
    named = [thread for thread in threads if thread.name[:40] in suspect.report.outliving]
    threads = named or threads
    return [into_thread(process, thread) for thread in threads]
