"""Finds the job's processes on this node, and decides which of them are its ranks."""

import contextlib
import logging
import os
import shutil
import sys

from stallwatch import _layout as layout
from stallwatch_agent import channel, mount
from stallwatch_agent.channel import Channel, RunState
from stallwatch_agent.nccl import reader as nccl_reader
from stallwatch_agent.nccl.member import NcclMember, facts_without_probe
from stallwatch_agent.nccl.reader import NcclRecord
from stallwatch_agent.process.foreground import foreground
from stallwatch_agent.records.reader import DamagedRecord, RecordReader
from stallwatch_agent.sidecar.command import Command
from stallwatch_agent.sidecar.expected import expect_ranks
from stallwatch_agent.sidecar.handles import find_writer
from stallwatch_agent.sidecar.leftovers import are_all_gone, mark_as_watched
from stallwatch_agent.sidecar.other_jobs import environment_of
from stallwatch_agent.sidecar.watched import Watched
from stallwatch_agent.wire.log_file import swallowing

_log = logging.getLogger(__name__)
_MOST_RANKS = 1024
_MOST_NOTES = 8
_LINGERING_S = 1.0
_SETTLED_S = 1.5
_RESTING_S = 5.0

File = RecordReader | Channel | NcclRecord
_READERS: dict[str, type[File]] = {
    layout.RECORD_SUFFIX: RecordReader,
    channel.SUFFIX: Channel,
    nccl_reader.SUFFIX: NcclRecord,
}


class Discovery:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.processes: list[Watched] = []
        self.commands: list[Command] = []
        self.notes: list[str] = []
        self.script: Watched | None = None
        """What stands for the command, where no rank does."""
        self._seen: set[str] = set()
        self._unready: dict[str, File] = {}

    def note(self, text: str) -> None:
        """Tell the server and the log of something that could not be watched."""
        _log.warning("%s", text, exc_info=sys.exception())
        if text not in self.notes and len(self.notes) < _MOST_NOTES:
            self.notes.append(text)

    def update(self, now: float) -> None:
        known = len(self.commands)
        self._discover(now)
        if any(command.mount for command in self.commands[known:]):
            self._discover(now)  # Its container may have ended, and then this look is the last.
        for command in self.commands:
            command.update(now)
        counted = {command.handle.pid: command.output_steps for command in self.commands}
        for watched in list(self.processes):
            watched.output_steps = counted.get(watched.handle.pid)
            try:
                watched.update(now)
            except DamagedRecord as error:
                self.note(f"a record cannot be read: {error}")
                self.drop(watched)
            else:
                if watched.facts.is_another_job:
                    self.drop(watched)

    def _discover(self, now: float) -> None:
        try:
            names = set(os.listdir(self.folder))
        except OSError:
            names = set()
        for command in self.commands:
            if command.mount:
                names.update(mount.files_written_in(command.mount))
        for name in sorted(names - self._seen):
            if reader := _READERS.get(os.path.splitext(name)[1]):
                with swallowing(OSError, f"cannot open {name}"):
                    self._unready[name] = reader(os.path.join(self.folder, name))
            elif name.endswith(layout.FAILURE_SUFFIX):
                code = name.split(".")[-2]
                reason = os.strerror(int(code)) if code.isdigit() else "unknown error"
                self.note(f"a process found no room in {os.path.dirname(self.folder)}: {reason}")
                self._unlink(name)
        self._seen = names
        inherited = []
        for name, file in list(self._unready.items()):
            try:
                if watched := self._admit(file, now):
                    del self._unready[name]
                    if mark_as_watched(file.path):
                        inherited.append(watched)
                    continue
                is_in_container = os.path.isabs(name)  # Its pid means nothing here.
                may_be_alive = is_in_container or os.path.exists(f"/proc/{name.partition('-')[0]}")
                if may_be_alive and not file.is_deleted():
                    continue
            except (DamagedRecord, OSError) as error:
                self.note(f"a record cannot be read: {error}")
            self._unlink(name)
            self._unready.pop(name).close()
        if inherited:
            self._drop_an_earlier_job(inherited)

    def _drop_an_earlier_job(self, inherited: list[Watched]) -> None:
        everyone = [*self.processes, *self.commands]
        has_successor = self._unready or not set(everyone) <= set(inherited)
        if has_successor and are_all_gone(inherited):
            for watched in set(everyone).intersection(inherited):
                self.drop(watched)

    def _admit(self, file: File, now: float) -> Watched | None:
        """Start to watch its process, unless it is not ready yet."""
        if isinstance(file, Channel):
            if not (told := file.read(RunState())).pid:
                return None
            self.commands.append(Command(file, told, now))
            return self.commands[-1]
        if not file.refresh():
            return None
        if isinstance(file, NcclRecord):
            return self._attach(file, now)
        writer = find_writer(file.facts.pid, file.facts.namespace, os.path.basename(file.path))
        for earlier in [w for w in self.processes if w.handle.pid == writer.pid]:
            if earlier.exited_at is None:
                self.drop(earlier)  # It has replaced itself with exec.
        self.processes.append(Watched(file, writer, now))
        return self.processes[-1]

    def _attach(self, file: NcclRecord, now: float) -> Watched:
        """Give the plugin's record to its process, which need not have a probe."""
        writer = find_writer(file.pid, file.namespace, os.path.basename(file.path))
        alike = (w for w in reversed(self.processes) if w.handle.pid == writer.pid)
        watched = next((w for w in alike if writer.started in (None, w.handle.started)), None)
        environment = environment_of(writer.pid)
        if watched is None:
            watched = Watched(RecordReader.empty(facts_without_probe(environment)), writer, now)
            self.processes.append(watched)
        else:
            writer.close()
            self._detach(watched)
        watched.nccl = NcclMember(file, environment)
        return watched

    def _detach(self, watched: Watched) -> None:
        if watched.nccl:
            watched.nccl.record.close()
            self._unlink(watched.nccl.record.path)

    def _unlink(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(self.folder, name))

    def drop(self, watched: Watched) -> None:
        if isinstance(watched, Command):
            self.commands.remove(watched)
            watched.runner.close()
            watched.channel.close()
            shutil.rmtree(mount.beside(watched.channel.path), ignore_errors=True)
            self._unlink(watched.channel.path)
        else:
            self.processes.remove(watched)
            self._detach(watched)
            if watched.record.path:
                self._unlink(watched.record.path)
        watched.record.close()
        watched.handle.close()

    def is_expecting(self) -> bool:
        return not all(map(os.path.isabs, self._unready))

    def ranks(self, now: float) -> list[Watched]:
        """Return the processes that have joined a group. Until some do, the likeliest stand in."""
        if members := [watched.nccl for watched in self.processes if watched.nccl]:
            probed = [watched.record.facts for watched in self.processes]
            is_alone = not any(facts.framework or facts.stage == "joining" for facts in probed)
            for member in members:
                member.makes_a_rank = is_alone
        joined = [watched for watched in self.processes if watched.facts.framework]
        others = [watched for watched in self.processes if not watched.facts.framework]
        python_pids = {watched.handle.pid for watched in self.processes}
        others += [command for command in self.commands if command.handle.pid not in python_pids]
        for watched in others:
            if not watched.is_helper:
                watched.is_helper = any(_are_related(watched, rank) for rank in joined)
        expected = expect_ranks(joined, others)
        candidates = [each for each in others if not each.is_helper and not each.expected]
        launched = [watched for watched in candidates if watched.facts.launched_as]
        ranks = joined + expected + _innermost_launched(launched)
        ranks += _own_worlds([each for each in candidates if not each.facts.launched_as], ranks)
        self.script = None
        if not ranks or self._is_between_stages(ranks, now):
            free = [each for each in others if each not in ranks] if ranks else candidates
            self.script = next(iter(self._world_of_one(free, now)), None)
        if self.script:
            ranks.append(self.script)
            if isinstance(self.script, Command):
                self.script.name_stage()
        self._forget_the_rest(ranks)
        return ranks[-_MOST_RANKS:]

    def _is_between_stages(self, ranks: list[Watched], now: float) -> bool:
        """Whether the command may be doing something other than waiting for its ranks."""
        ended = [rank.exited_at for rank in ranks if rank.exited_at is not None]
        alive = [rank for rank in ranks if rank.exited_at is None]
        return (
            any(each.told.whole_job and each.exited_at is None for each in self.commands)
            and all(now - ended_at > _SETTLED_S for ended_at in ended)
            and all(rank.quiet_s(now) > _RESTING_S for rank in alive)
            and (not alive or self.commands[0].is_script)
        )

    def _world_of_one(self, candidates: list[Watched], now: float) -> list[Watched]:
        if not self.commands:
            return [watched for watched in candidates if watched.steps][:1]
        command = min(self.commands, key=lambda each: each.exited_at is not None)
        alive = [w for w in candidates if w.exited_at is None or command.exited_at is not None]
        stepping = [watched for watched in alive if watched.steps]
        itself = [watched for watched in candidates if watched.handle.pid == command.handle.pid]
        latest_to_step = sorted(stepping, key=lambda watched: watched.quiet_s(now) > _LINGERING_S)
        if command.told.is_remote and command.output_steps is None:
            return latest_to_step[:1]
        if meeting := [watched for watched in alive if watched.stage == "joining"]:
            return meeting[:1]
        in_python = [watched for watched in itself if watched is not command]
        return (latest_to_step or in_python or _wrapped(command, alive, now) or itself)[:1]

    def _forget_the_rest(self, ranks: list[Watched]) -> None:
        command_pids = {command.handle.pid for command in self.commands}
        kept = set(ranks[-_MOST_RANKS:])
        for watched in [w for w in self.processes if w.exited_at is not None]:
            if watched not in kept and watched.handle.pid not in command_pids:
                self.drop(watched)


def _wrapped(command: Command, candidates: list[Watched], now: float) -> list[Watched]:
    """The Python script that the command only waits for, whose own record says more."""
    settled = {
        watched.handle.pid: watched
        for watched in candidates
        if watched is not command and watched.exited_at is None and watched.age_s(now) > _SETTLED_S
    }
    for pid, is_wrapped in foreground(command.handle.pid) if settled else ():
        if watched := settled.get(pid):
            stands_in = is_wrapped and command.output_steps is None and not command.is_console
            return [watched] if stands_in or watched.has_ended() else []
    return []


def _own_worlds(plain: list[Watched], ranks: list[Watched]) -> list[Watched]:
    """Find those that train alone, beside one another or beside ranks, as in a sweep."""
    stepping = [each for each in plain if each.steps and not isinstance(each, Command)]
    pids = {each.handle.pid for each in stepping}
    apart = [w for w in stepping if w.exited_at is None and pids.isdisjoint(w.ancestors)]
    if ranks or len(apart) > 1 or any(each.is_own_world for each in plain):
        for each in apart:
            each.is_own_world = True
    return [each for each in plain if each.is_own_world]


def _are_related(one: Watched, other: Watched) -> bool:
    return one.handle.pid in other.ancestors or other.handle.pid in one.ancestors


def _innermost_launched(launched: list[Watched]) -> list[Watched]:
    """Of nested processes that all have a launcher's variables, the one that they are meant for."""

    def yields_to(one: Watched, other: Watched) -> bool:
        same = one.facts.launch == other.facts.launch
        same &= one.facts.launched_as == other.facts.launched_as
        if one.handle.pid in other.ancestors:
            return not same or isinstance(one, Command) or other.steps > one.steps
        if other.handle.pid in one.ancestors:
            return same and not isinstance(other, Command) and one.steps <= other.steps
        # Two in a row from one wrapper script.
        return same and one.exited_at is not None and other.exited_at is None

    return [one for one in launched if not any(yields_to(one, other) for other in launched)]
