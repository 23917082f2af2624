"""Gives each of a job's worlds a track, and a name where the job has more than one stage."""

from collections import Counter
from pathlib import PurePath

from stallwatch_server.diagnosis.facts.serving import is_active, trains
from stallwatch_server.diagnosis.model import SCRIPT_TRACK, Identity, Job, Node, Rank
from stallwatch_server.jobs.tracks import Track
from stallwatch_server.jobs.worlds import (
    World,
    find_worlds,
    follows,
    has_ended,
    is_script,
    program_of,
    without_the_left_behind,
)

_MOST_TRACKS = 256


class Stages:
    def __init__(self, known_launches: int = 0) -> None:
        self.found_ended: set[Identity] = set()
        """Processes that had exited when their node was first heard."""
        self.tracks = [Track(self.found_ended, known_launches)]
        self._programs: set[str] = set()

    def forget(self, identity: Identity) -> None:
        self.found_ended.discard(identity)
        for track in self.tracks:
            track.superseded.discard(identity)

    def views(self, job: Job, processes: list[Rank], silent: set[Node]) -> list[Job]:
        """Return the job as each world sees it, and as its script does between stages."""
        for track in self.tracks:
            if track.superseded:
                processes = [rank for rank in processes if rank.identity not in track.superseded]
        placed = self._place(find_worlds(processes), job)
        views = []
        for number, world in sorted(placed.items()) or [(0, processes)]:
            heard = without_the_left_behind(world, silent) if silent else world
            views.append(self.tracks[number].view(job, heard, silent))
            views[-1].track = number
        self._relate(views)
        scripts = [r for r in processes if is_script(r) and r.report.stage != "exited"]
        if scripts and placed and not any(map(is_active, views)):
            script = Track(self.found_ended).view(job, scripts[-1:], silent)
            script.track, script.attempt = SCRIPT_TRACK, views[0].attempt
            program = program_of(scripts[-1:])
            script.stage = program if PurePath(program).stem not in ("", job.info.name) else None
            views.append(script)
        return views

    def _place(self, worlds: list[World], job: Job) -> dict[int, World]:
        """A world keeps its track. A new one takes that of a world which had ended before it."""
        placed: dict[int, World] = {}
        members_on: dict[int, set[Identity]] = {}
        new = []
        for world in worlds:
            members = {rank.identity for rank in world}
            own = (n for n, each in enumerate(self.tracks) if not each.members.isdisjoint(members))
            if (number := next((n for n in own if n not in placed), None)) is None:
                new.append((world, members))
            else:
                placed[number], members_on[number] = world, members
        for world, members in new:
            free = (n for n in range(_MOST_TRACKS) if follows(world, placed.get(n, [])))
            if (number := next(free, None)) is None:
                job.notes.append(f"only {_MOST_TRACKS} of its worlds are watched at once")
                break
            if number == len(self.tracks):
                self.tracks.append(Track(self.found_ended))
            self.tracks[number].supersede(placed.get(number, []))
            placed[number], members_on[number] = world, members
        for number, track in enumerate(self.tracks):
            track.members = members_on.get(number, set())
        if len(self._programs) < 2:
            joined = (world for world in worlds if any(rank.report.progress for rank in world))
            self._programs.update(filter(None, map(program_of, joined)))
        return placed

    def _relate(self, views: list[Job]) -> None:
        worlds = [list(view.ranks.values()) for view in views]
        training = [w for w in worlds if len(views) > 1 and any(map(trains, w))]
        programs = Counter(map(program_of, worlds))
        is_script_run = any(node.runs_script for node in views[0].nodes)
        for view, world in zip(views, worlds, strict=True):
            view.has_neighbours = len(views) > 1
            view.is_beside_training = any(w is not world and not has_ended(w) for w in training)
            program = program_of(world)
            is_part = is_script_run and PurePath(program).stem != view.info.name
            if programs[program] > 1:
                view.stage = f"{program or 'world'} #{view.track + 1}"
            elif len(views) > 1 or len(self._programs) > 1 or is_part:
                view.stage = program or None
