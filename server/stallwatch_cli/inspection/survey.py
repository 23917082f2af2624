"""Watching a job's ranks for a moment, and making a report of it."""

import pwd
import re
import socket
import time
from dataclasses import dataclass, field

from stallwatch_agent.process import procfs
from stallwatch_agent.process.discovery import FoundRank
from stallwatch_agent.process.observer import Observer
from stallwatch_agent.process.python_stacks import NO_INTERPRETER
from stallwatch_agent.wire.base import clip
from stallwatch_agent.wire.process import Process
from stallwatch_agent.wire.report import VERSION, JobInfo, RankReport, Report, Stage
from stallwatch_server.diagnosis.absence.stacks import all_calls, main_thread

_WATCH_S = 2.5
_GIVE_UP_S = 20.0
_LEAST_SAMPLES = 4
_SHUTTING_DOWN = re.compile(r"^threading\.py:_shutdown$|/util\.py:_exit_function$", re.MULTILINE)


@dataclass
class Sighting:
    found: FoundRank
    samples: list[Process] = field(default_factory=list)


def survey(ranks: list[FoundRank]) -> tuple[list[Sighting], float]:
    """What was seen of each rank, and for how many seconds."""
    sightings = [Sighting(rank) for rank in ranks]
    observer = Observer(hurried=True)
    began = time.monotonic()
    try:
        while True:
            elapsed = time.monotonic() - began
            for sighting in sightings:
                observer.watch(sighting.found.pid, elapsed)
                latest = observer.latest(sighting.found.pid)
                if latest is not None and latest not in sighting.samples[-1:]:
                    sighting.samples.append(latest)
            # On a crowded node it takes longer to see as much.
            if elapsed > _GIVE_UP_S or (elapsed > _WATCH_S and all(map(_seen_enough, sightings))):
                return sightings, elapsed
            time.sleep(0.05)
    finally:
        observer.close()


def _seen_enough(sighting: Sighting) -> bool:
    return len(sighting.samples) >= _LEAST_SAMPLES or not is_alive(sighting.found)


def is_alive(rank: FoundRank) -> bool:
    stat = procfs.stat(rank.pid)
    return stat is not None and (stat.state != "Z" or stat.threads > 1)


def make_report(sightings: list[Sighting], seconds: float) -> Report:
    first = sightings[0]
    command = first.samples[-1].command if first.samples else "job"
    host = clip(socket.gethostname())
    return Report(
        version=VERSION,
        job=JobInfo(name=command.split()[-1].removesuffix(".py"), user=_owner(first.found.pid)),
        node=host,
        host=host,
        sidecar=0,
        number=0,
        ranks=tuple(_rank_report(sighting, seconds) for sighting in sightings),
    )


def _owner(pid: int) -> str:
    uid = procfs.fields(f"/proc/{pid}/status").get("Uid", "").partition("\t")[0]
    try:
        return clip(pwd.getpwuid(int(uid)).pw_name)
    except (KeyError, ValueError):
        return uid


def _rank_report(sighting: Sighting, seconds: float) -> RankReport:
    found = sighting.found
    process = sighting.samples[-1] if sighting.samples else None
    return RankReport(
        rank=found.rank,
        world_size=found.world_size,
        pid=found.pid,
        started=found.started,
        stage=_stage(process) if process else "running",
        # Nothing says how far it has come, so it is not taken to be starting.
        progress=1,
        quiet_s=seconds,
        stopped=process is not None and process.state == "stopped",
        process=process,
    )


def _stage(process: Process) -> Stage:
    main = main_thread(process)
    if not process.python or process.console or not process.command.startswith("python"):
        return "running"
    if not main.stack:
        gone = main.stack == () or f"no Python stack of {process.command}: {NO_INTERPRETER}" in (
            process.unseen
        )
        return "finalizing" if gone else "running"
    if _SHUTTING_DOWN.search(all_calls(main)):
        return "script_ended"
    # Only an exit handler or a finalizer runs on the main thread with no script beneath it.
    outermost = main.stack[-1].function
    return "running" if outermost in ("<module>", "_run_module_as_main") else "script_ended"
