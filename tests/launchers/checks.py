"""What the tests of launchers share."""

from tests.support import jobs
from tests.support.tools import STALLWATCH, tool_environment

UNEVEN = ("uneven.py", "barrier", "-1")
RUN = (STALLWATCH, "run")


def open_mpi(*options):
    folder = tool_environment("openmpi") / "bin"
    always = ("--allow-run-as-root", "--oversubscribe", "--mca", "mpi_yield_when_idle", "1")
    return jobs.Launch([folder / "mpiexec", *always, *options, folder / "python"], {})


def assert_blames_short_rank(job, rank, world_size):
    """For ``UNEVEN``. Returns the page."""
    page = job.page()
    assert (page["kind"], page["certainty"], page["ranks"]) == ("uneven_batches", "proven", [rank])
    summary = job.events()[0]["job"]
    assert (summary["watched"], summary["world_size"]) == (world_size, world_size), job.story()
    return page
