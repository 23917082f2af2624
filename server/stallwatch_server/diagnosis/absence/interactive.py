"""A process that waits for a person is not stalled."""

import re

from stallwatch_agent.wire.process import Member
from stallwatch_server.diagnosis.absence.cause import Cause, Suspect
from stallwatch_server.diagnosis.absence.stacks import all_calls, line_of, main_thread

_DEBUGGER = re.compile(
    r"^(pdb|bdb)\.py:|^(ipdb|pudb|pdbpp|IPython/terminal/debugger)\b|pydevd.*:_?do_wait_suspend",
    re.MULTILINE,
)
_CONSOLE = re.compile(
    r"^(code\.py:interact|_pyrepl/|IPython/terminal/|ipykernel/|ptpython/|jupyter_server/"
    r"|notebook/notebookapp)",
    re.MULTILINE,
)
_RUNS_A_CELL = re.compile(r":(run_?code|run_cell\w*)$", re.MULTILINE)


def at_prompt(member: Member) -> bool:
    """A shell, whatever it runs, or an interpreter or notebook kernel between two commands."""
    main = main_thread(member)
    if member.console and not (member.python and main.stack):
        return True
    calls = all_calls(main)
    console = _CONSOLE.search(calls)
    # Innermost first: a console that a running cell has opened is a prompt again.
    return console is not None and not _RUNS_A_CELL.search(calls, 0, console.end() + 64)


def find_person(suspect: Suspect) -> Cause | None:
    process = suspect.process
    for member in (process, *process.relatives):
        debugged = [each for each in member.threads if _DEBUGGER.search(all_calls(each))]
        if member.state == "traced" or (debugged and not suspect.working):
            thread = debugged[0] if debugged else main_thread(member)
            state, what = "stopped in a debugger", "sits in a debugger"
        elif at_prompt(member) and (member is process or _is_shell_at_prompt(member)):
            thread = main_thread(member)
            state, what = "at an interactive prompt", "sits at a prompt"
        else:
            continue
        return Cause(
            kind="blocked",
            state=state,
            lines=((what, line_of(thread)),),
            advice="nothing, if someone is at the keyboard; this never pages. "
            "Otherwise remove the breakpoint or the prompt.",
            lasted_s=suspect.quiet_s,
            patience="endless",
        )
    return None


def _is_shell_at_prompt(member: Member) -> bool:
    return not member.python or bool(main_thread(member).stack)
