"""What the host shows of a rank whose work is queued on a GPU."""

from collections.abc import Iterable

from stallwatch_agent.wire.process import ThreadState
from stallwatch_agent.wire.report import RankReport
from stallwatch_server.diagnosis import profiles
from stallwatch_server.diagnosis.facts.stacks import main_thread
from stallwatch_server.diagnosis.model import Rank
from stallwatch_server.diagnosis.policy.durations import SYNC_S

_STILL_READINGS = 2
_DATA_PER_S = 16 * 1024


def name_device(ranks: Iterable[Rank]) -> str:
    return "GPU" if all(r.report.device.is_gpu for r in ranks if r.report.device) else "device"


def advice_on(device: str) -> str:
    return profiles.fix("check_gpu") if device == "GPU" else profiles.fix("check_device")


def is_in_sync(report: RankReport) -> bool:
    """Tell whether it stands in a call that is known to wait for its GPU."""
    return report.device is not None and report.device.sync_s >= SYNC_S


def spins_in_place(report: RankReport, readings: int = _STILL_READINGS) -> bool:
    """Tell whether it uses a core and stays on its line without the GIL, as a wait for a GPU does.

    So does one long call of a native library.
    """
    process = report.process
    if report.device is None or process is None or not process.working:
        return False
    in_python = [thread for thread in process.threads if thread.working and thread.stack]
    return (
        all(thread.still >= readings for thread in (main_thread(process), *in_python))
        and process.read + process.written + process.transferred < _DATA_PER_S
        and not any(member.working for member in process.relatives)
    )


def host_waits(report: RankReport) -> bool:
    """Tell whether it will submit nothing until its GPU goes on, given that this is held up."""
    return is_in_sync(report) or spins_in_place(report)


def is_working(thread: ThreadState, report: RankReport) -> bool:
    """A thread that spins in place beside a GPU is taken to wait for it."""
    return thread.working and not (report.device and thread.still >= _STILL_READINGS)
