"""Names for the probe's annotations. They are placeholders at run time: ``typing`` is slow."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType, FrameType
    from typing import Any, Callable, Iterator, Mapping, Sequence

    Function = Callable[..., Any]
    Steps = Iterator[None]
    """An interceptor's generator. The intercepted call is made at its ``yield``."""
else:
    Any = Callable = CodeType = FrameType = Function = Iterator = Mapping = Sequence = object
    Steps = object

__all__ = ["Any", "Callable", "CodeType", "FrameType", "Function", "Iterator", "Mapping"]
__all__ += ["Sequence", "Steps"]
