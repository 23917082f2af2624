"""Uses the verdict to decide whether a job is started again, and without which hosts."""

from typing import TYPE_CHECKING

from stallwatch_cli.messages import tell
from stallwatch_cli.running import requeue

if TYPE_CHECKING:
    from stallwatch_server.document.model import Document, Incident

_ENDS_A_JOB = ("rank_failed", "gpu_fault", "node_lost", "transport_stall")


def open_page(document: "Document | None") -> "Incident | None":
    """Find the page for which the job is ending. One for a stall goes before any other."""
    incidents = document.incidents if document else []
    pages = [each for each in incidents if each.severity == "page" and not each.resolved_at]
    ending = [e for e in pages if e.stalled_seconds is not None or e.kind in _ENDS_A_JOB]
    return max(ending, key=lambda each: each.stalled_seconds is not None, default=None)


def _fault_of_code(page: "Incident | None") -> str:
    """Name its kind and place, on whichever rank. Without a line it cannot be known again."""
    if page is None or page.fault_in != "code":
        return ""
    places = sorted({line.where for line in page.evidence if line.where})
    return f"{page.kind} at {', '.join(places)}" if places else ""


class Recovery:
    def __init__(self, environment: dict[str, str]) -> None:
        self._environment = environment
        self._earlier_fault = requeue.earlier_fault(environment)
        self.has_given_up = False

    def is_worth_it(self, page: "Incident | None") -> bool:
        fault = _fault_of_code(page)
        self.has_given_up = bool(fault) and fault == self._earlier_fault
        self._earlier_fault = fault
        if self.has_given_up:
            tell(f"not starting it again: the same fault of the code has come back ({fault})")
        return not self.has_given_up

    def requeue(self, page: "Incident | None") -> None:
        requeue.keep_fault(self._environment, self._earlier_fault)
        requeue.requeue(
            self._environment, page.hosts if page and page.fault_in == "machine" else []
        )
