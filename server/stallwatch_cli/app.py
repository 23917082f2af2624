"""Finds the command and imports only that, so that ``run`` starts quickly."""

import gc
import importlib
import io
import sys

from stallwatch_agent.errors import UserError
from stallwatch_cli.messages import did_you_mean, say
from stallwatch_cli.process_list import hide_secrets
from stallwatch_server.config.errors import SetupError
from stallwatch_server.text.words import printable

COMMANDS = {
    "run": "Run a command and say why, if it stalls.",
    "demo": "Run a small MPI training job that hangs, and diagnose it.",
    "why": "Show the diagnosis of a job.",
    "status": "List the jobs that a server watches.",
    "link": "Print the address of a job's web page.",
    "inspect": "Diagnose a job that was started without stallwatch.",
    "explain": "Read the stall warnings in a Horovod or PyTorch log.",
    "doctor": "Say what will and won't be seen on this node.",
    "serve": "Run a central server for many jobs.",
    "sidecar": "Watch this node's ranks from a pod or a service.",
    "nodes": "Rank hosts by the incidents that they caused.",
    "drain": "Drain this SLURM node if a fault that a job reported is confirmed here.",
    "ack": "Acknowledge an incident.",
    "silence": "Hold back pages for a while.",
    "notify-test": "Send a test page.",
}


def _usage() -> str:
    commands = "\n".join(f"  {name:<12} {purpose}" for name, purpose in COMMANDS.items())
    return (
        "Usage: stallwatch COMMAND [OPTIONS]\n\n"
        "Says which rank of a distributed training job diverged, at which line, and why:\n\n"
        "  stallwatch run -- mpiexec -n 4 python train.py\n\n"
        f"Commands:\n{commands}\n\n"
        "`stallwatch COMMAND --help` lists a command's options."
    )


def run_command_line() -> None:
    hide_secrets()
    if isinstance(sys.stdout, io.TextIOWrapper):  # A job's text may not fit the locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in ("-h", "--help"):
        print(_usage())
        return
    if name == "--version":
        from importlib.metadata import version

        print(f"stallwatch {version('stallwatch')}")
        return
    try:
        if name not in COMMANDS:
            hint = did_you_mean(name, COMMANDS, "stallwatch --help")
            raise UserError(f"there is no command {name!r}. {hint}")
        gc.disable()  # Loading is quicker without.
        module = importlib.import_module(f"stallwatch_cli.commands.{name.replace('-', '_')}")
        gc.enable()
        module.app(arguments, prog_name=f"stallwatch {name}")
    except UserError as error:
        say(f"stallwatch: {printable(str(error))}")
        sys.exit(2)
    except SetupError as error:  # It has escaped its own lines.
        say(f"stallwatch: {error}")
        sys.exit(2)
