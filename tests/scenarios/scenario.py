"""A real job with its right answer. Tests and the accuracy benchmark play the same ones."""

import importlib
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from tests.support import jobs

ALL = ("mpi4py", "horovod", "torch")
SHORT_THRESHOLDS = ("--stall-after", "4", "--busy-after", "120")


@dataclass(frozen=True)
class Draw:
    """What varies between runs. Scripts read it as ``CULPRIT`` and ``MOMENT``."""

    framework: str
    ranks: int
    culprit: int
    moment: int = 5


def culprit(draw):
    return [draw.culprit]


def everyone(draw):
    return list(range(draw.ranks))


def the_others(draw):
    return [rank for rank in range(draw.ranks) if rank != draw.culprit]


def nobody(draw):
    return []


@dataclass(frozen=True)
class Scenario:
    name: str
    script: str
    """In ``jobs/``."""
    args: tuple[str, ...] = ()
    kind: str | None = None
    """``None`` for a healthy job, which must end with ``status`` and page nobody."""
    frameworks: tuple[str, ...] = ALL
    blamed: Callable[[Draw], list[int]] = culprit
    severity: str = "page"
    """With ``notice``, the job must show that incident and page nobody."""
    certainty: str | None = None
    line: str | None = None
    """The line that the evidence must name ends with the comment ``# <- LINE``."""
    mentions: tuple[str, ...] = ()
    """Regular expressions that the incident's text must hold."""
    sizes: tuple[int, ...] = (3, 2, 4, 5, 6, 8)
    """World sizes at which the answer holds; tests take the first."""
    fixed_culprit: int | None = None
    options: tuple[str, ...] = SHORT_THRESHOLDS
    variables: dict[str, str] = field(default_factory=dict)
    act: Callable[[jobs.Job, Draw], None] | None = None
    """What befalls the job from outside, once it has started."""
    status: int | None = 0
    in_ci: bool = True
    """False for a slow one that quicker tests cover. EVERY_FRAMEWORK=1 runs it too."""

    def draw(self, framework, ranks=None, culprit=1, moment=5):
        ranks = 1 if framework == "python" else ranks or self.sizes[0]
        culprit = culprit % ranks if self.fixed_culprit is None else self.fixed_culprit
        return Draw(framework, ranks, culprit, moment)

    def start(self, folder, draw):
        variables = {"CULPRIT": draw.culprit, "MOMENT": draw.moment, **self.variables}
        return jobs.start(
            folder, self.script, draw.framework, draw.ranks, self.args, self.options, variables
        )

    def play(self, job, draw):
        """Return the incident to judge, or fail where a job that should not page does."""
        if self.act:
            self.act(job, draw)
        if self.kind and self.severity == "page":
            return job.page()
        job.wait_for(lambda: job.process.poll() is not None or job.pages(), "its end", 300)
        assert not job.pages(), f"a false page: {job.pages()}\n{job.story()}"
        assert self.status in (None, job.finish()), job.story()
        found = [incident for incident in job.incidents() if incident["kind"] == self.kind]
        assert found or not self.kind, f"no {self.kind}\n{job.story()}"
        # Start-up may have had a notice of the same kind.
        return max(found, key=lambda each: each["ranks"] == self.blamed(draw), default=None)

    def judge(self, job, draw):
        incident = self.play(job, draw)
        if self.kind:
            self.check(job, draw, incident)
        assert "the probe failed" not in job.stderr, job.story()
        assert "failed to diagnose" not in job.stderr, job.story()

    def check(self, job, draw, incident):
        # The terminal hears of a page later than the webhook does.
        story = f"{job.story()}\n--- judged\n{incident['summary']}\n{incident['evidence']}"
        assert (incident["kind"], incident["ranks"]) == (self.kind, self.blamed(draw)), story
        assert self.certainty in (None, incident["certainty"]), story
        if self.line:
            assert self.where() in [line["where"] for line in incident["evidence"]], story
        lines = [line["what"] for line in incident["evidence"]]
        text = "\n".join([incident["summary"], incident["advice"], *lines])
        for pattern in self.mentions:
            assert re.search(pattern, text), f"{pattern!r} is not in:\n{text}"

    def where(self):
        path = jobs.JOBS / self.script
        lines = enumerate(path.read_text().splitlines(), 1)
        (number,) = [number for number, line in lines if line.endswith(f"# <- {self.line}")]
        return f"{path.name}:{number}"


def catalog():
    """Every module in ``rows/`` lists its ``SCENARIOS``."""
    names = sorted(path.stem for path in (Path(__file__).parent / "rows").glob("[a-z]*.py"))
    modules = [importlib.import_module(f"tests.scenarios.rows.{name}") for name in names]
    return [scenario for module in modules for scenario in module.SCENARIOS]
