"""Puts a wrapper in the place of one of the job's callables, so that the job cannot tell.

A wrapper pickles, copies, binds and introspects as the original does. Every hook goes through
``replace``, and ``tests/probe/test_replacements.py`` finds and checks whatever it has replaced.
"""

from __future__ import annotations

import sys

from stallwatch._guard import hide_wrapper

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any, Callable

    from stallwatch._guard import Hook

    Function = Callable[..., Any]
    Watch = Callable[[Function], Function]
    Arguments = tuple[Any, ...]
    Options = dict[str, Any]
    Before = Callable[[Arguments, Options, FrameType | None], Any]
    After = Callable[[Any, Any, BaseException | None], object]

_DESCRIBED_BY = ("__module__", "__name__", "__qualname__", "__doc__", "__annotations__")
_MethodType = type((lambda: None).__get__(0))
_own = object.__getattribute__


class StandIn:
    """Passes for another object, also in ``isinstance``, but for the attributes in ``OWN``."""

    __slots__ = ("__weakref__", "real")
    OWN: tuple[str, ...] = ()

    def __init__(self, real: Any) -> None:
        object.__setattr__(self, "real", real)

    def __getattribute__(self, name: str) -> Any:
        return _own(self, name) if name in type(self).OWN else getattr(_own(self, "real"), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(_own(self, "real"), name, value)

    def __repr__(self) -> str:
        return repr(_own(self, "real"))

    def __eq__(self, other: object) -> bool:
        return self is other or bool(_own(self, "real") == other)

    def __hash__(self) -> int:
        return hash(_own(self, "real"))


class _Builtin(StandIn):
    """For a function written in C. Unlike one in Python, it does not bind when a class holds it."""

    __slots__ = ("__call__",)  # A slot, so that calling it adds no frame.
    OWN = ("__call__", "__reduce_ex__", "__deepcopy__")

    def __init__(self, real: Any, wrapper: Function) -> None:
        StandIn.__init__(self, real)
        object.__setattr__(self, "__call__", wrapper)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _own(self, "real").__reduce_ex__(protocol)

    def __copy__(self) -> _Builtin:
        return self

    def __deepcopy__(self, _: object) -> _Builtin:
        return self


class _ExtensionMethod(StandIn):
    """For a method written in C++. Only instances of the class itself get the wrapper.

    pybind11 takes any Python function for a subclass's override, and would call it in a circle.
    """

    __slots__ = ("in_class", "owner", "wrapper")
    OWN = ("__get__",)

    def __init__(self, real: Any, wrapper: Function, owner: type) -> None:
        StandIn.__init__(self, real)
        object.__setattr__(self, "wrapper", wrapper)
        object.__setattr__(self, "owner", owner)
        object.__setattr__(self, "in_class", getattr(owner, real.__name__, real))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if type(instance) is _own(self, "owner"):
            return _MethodType(_own(self, "wrapper"), instance)
        if instance is None:
            return _own(self, "in_class")
        return _own(self, "real").__get__(instance, owner)


class _Signature(StandIn):
    """``getfullargspec`` does not follow ``__wrapped__``. This is worked out only if it is used."""

    __slots__ = ("function",)

    def __init__(self, function: Function) -> None:
        object.__setattr__(self, "function", function)

    @property
    def real(self) -> Any:
        import inspect

        return inspect.signature(_own(self, "function"))

    def __str__(self) -> str:
        return str(_own(self, "real"))


def _dress(wrapper: Any, real: Any) -> Any:
    """As ``functools.wraps``, which is slow to import."""
    for name in _DESCRIBED_BY:
        if hasattr(real, name):
            setattr(wrapper, name, getattr(real, name))
    vars(wrapper).update(getattr(real, "__dict__", ()), __wrapped__=real)
    if hasattr(real, "__code__") and not hasattr(real, "__wrapped__"):
        wrapper.__signature__ = _Signature(real)
    return wrapper


def _is_ours(candidate: Any) -> bool:
    home = getattr(candidate, "__globals__", {}).get("__name__", "")
    return issubclass(type(candidate), StandIn) or home.startswith("stallwatch.")


def disguise(real: Any, watch: Watch, owner: Any) -> Any:
    """What ``owner`` is to hold in the place of ``real``."""
    if isinstance(real, classmethod):
        return classmethod(disguise(real.__func__, watch, owner))
    if hasattr(real, "__code__"):  # Python's functions, and Cython's
        return _dress(watch(real), real)
    if hasattr(type(real), "__get__"):
        function = real.__get__(None, owner)
        return _ExtensionMethod(real, _dress(watch(function), function), owner)
    return _Builtin(real, watch(real))


def replace(owner: Any, name: str, watch: Watch) -> None:
    """Put ``watch(original)`` in a module or in the class that defines ``name``."""
    real = vars(owner)[name]
    if _is_ours(real):
        return  # Its module was loaded a second time, and has left it in place.
    wrapper = disguise(real, watch, owner)
    setattr(owner, name, wrapper)
    # Pickle looks for a function in the module that defined it.
    home = sys.modules.get(getattr(real, "__module__", None) or "")
    if home is not None and vars(home).get(name) is real:
        setattr(home, name, wrapper)


def around(hook: Hook, before: Before | None = None, after: After | None = None) -> Watch:
    """The usual wrapper, for all but the hottest calls.

    ``before(arguments, options, caller's frame)`` runs first. Unless it returns ``None``,
    ``after(what it returned, result, error)`` follows. With no ``before``, that gets the arguments.
    """

    def watch(real: Function) -> Function:
        def wrapper(*arguments: Any, **options: Any) -> Any:
            state: Any = arguments
            if before:
                state = hook.attempt(before, arguments, options, sys._getframe().f_back)
            try:
                result = real(*arguments, **options)
            except BaseException as error:
                hide_wrapper(error)
                if after and state is not None:
                    hook.attempt(after, state, None, error)
                raise
            if after and state is not None:
                hook.attempt(after, state, result, None)
            return result

        return wrapper

    return watch


def argument(
    arguments: Arguments, options: Options, position: int, name: str, default: Any = None
) -> Any:
    return arguments[position] if len(arguments) > position else options.get(name, default)
