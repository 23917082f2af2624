"""Describes each of the dispatcher's operations: its name, its peer, and whom it needs."""

from __future__ import annotations

from stallwatch import _waits
from stallwatch._groups import Call, describe
from stallwatch._hooks.torch_distributed import groups
from stallwatch._hooks.torch_distributed.device import Queue
from stallwatch._paths import path_of
from stallwatch._types import Any, Callable, FrameType

# By the start of the dispatcher's name: the user's name for it, what the root and the others
# need, and which argument must have the same shape on every rank.
_FAMILIES = {
    "allreduce": ("all_reduce", "all", "all", 0),
    "allgather": ("all_gather", "all", "all", 1),
    "reduce_scatter": ("reduce_scatter", "all", "all", None),
    "alltoall": ("all_to_all", "all", "all", None),
    "barrier": ("barrier", "all", "all", None),
    "monitored_barrier": ("monitored_barrier", "all", "all", None),
    "broadcast": ("broadcast", "none", "root", 0),
    "scatter": ("scatter", "all", "root", 0),
    "gather": ("gather", "all", "root", 1),
    "reduce": ("reduce", "all", "none", 0),
    "send": ("send", "send", "send", None),
    "recv": ("recv", "recv", "recv", None),
}
_MOST_SHAPES = 8


class Submission:
    __slots__ = ("_is_pending", "began", "call", "is_complete", "queue", "target")

    def __init__(self, call: Call, queue: Queue | None) -> None:
        self.call = call
        self.queue = queue
        self.is_complete = False
        self._is_pending = True
        self.target = call.submit()
        self.began = _waits.begin(self.target)

    def complete(self) -> None:
        self.is_complete = True
        self.stop_tracking()

    def stop_tracking(self) -> None:
        """Count it as complete, since one whose end cannot be seen must not stay pending."""
        if self._is_pending:
            self._is_pending = False
            self.call.complete()


def first_tensor(argument: Any) -> Any:
    while type(argument) is list:
        argument = argument[0] if argument else None
    return argument


def _position(parameters: list[str], *names: str) -> int | None:
    return next((index for index, name in enumerate(parameters) if name in names), None)


class Operation:
    """One operator. Arguments are found by their names in the schema, since versions add some."""

    def __init__(self, name: str, parameters: list[str], unbox: Callable[[Any], Any]) -> None:
        name = name.strip("_")
        family = next((each for start, each in _FAMILIES.items() if name.startswith(start)), None)
        self._op, self._root_needs, self._needs, self._shape_at = family or (
            (name, "none", "none", None)
        )
        self.blocks = name == "monitored_barrier"
        self.reaches_peers = self.blocks or self._needs in ("send", "recv")
        self._unbox = unbox
        self._group_at = parameters.index("process_group")
        self._peer_at = _position(parameters, "root_rank", "dst", "src")
        self._tag_at = _position(parameters, "tag")

    def begin(self, arguments: tuple[Any, ...], frame: FrameType | None) -> Submission | None:
        tensor = first_tensor(arguments[0])
        if tensor is None:
            tensor = first_tensor(arguments[1])  # Only the root of a gather has outputs.
        device = getattr(tensor, "device", None)
        channel = device and groups.channel_of(self._unbox(arguments[self._group_at]), device)
        if not channel:
            return None
        needs, peer, tag = self._needs, None, None
        if self._peer_at is not None:
            if not 0 <= arguments[self._peer_at] < len(channel.ranks):
                return None  # PyTorch is about to refuse it.
            peer = channel.ranks[arguments[self._peer_at]]
            if peer == channel.rank:
                needs = self._root_needs
        on_device = channel.queue is not None
        if self._tag_at is not None:
            tag = 0 if on_device else arguments[self._tag_at]  # NCCL ignores tags.
        # A monitored barrier is there to time out. The host never has to wait for a device.
        soft = self.blocks or on_device
        call = channel.group.call(path_of(frame), self._op, needs, peer, tag, self.blocks, soft)
        if self._shape_at is not None:
            self._follow_shape(call, first_tensor(arguments[self._shape_at]))
        return Submission(call, channel.queue)

    def _follow_shape(self, call: Call, tensor: Any) -> None:
        """Record a changed shape before the call, since Gloo aborts when sizes differ."""
        last, changes = call.shapes
        if changes <= _MOST_SHAPES and tensor is not None:
            shape = tensor.shape, tensor.dtype
            if shape != last:
                call.shapes = shape, changes + 1
                call.redescribe(describe(tensor) if changes < _MOST_SHAPES else (None, None))
