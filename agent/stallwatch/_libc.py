"""The few calls into the C library that ``os`` and ``mmap`` do not offer."""

from __future__ import annotations

import _ctypes  # ctypes itself takes several times as long to import.
import errno
import mmap
import os

_MAP_FIXED = 0x10
_PR_SET_PTRACER = 0x59616D61
_PR_SET_PTRACER_ANY = -1


class _Long(_ctypes._SimpleCData):  # type: ignore[type-arg]
    _type_ = "l"


class _Int(_ctypes._SimpleCData):  # type: ignore[type-arg]
    _type_ = "i"


class _Function(_ctypes.CFuncPtr):
    _flags_ = _ctypes.FUNCFLAG_CDECL | _ctypes.FUNCFLAG_USE_ERRNO
    _restype_ = _Int


class _Library:
    _handle = _ctypes.dlopen(None)  # type: ignore[arg-type]


_mmap, _prctl, _sigpending = (
    _Function((name, _Library))  # type: ignore[arg-type]
    for name in ("mmap", "prctl", "sigpending")
)


def _call(function: _Function, *arguments: int) -> None:
    if function(*map(_Long, arguments)) == -1:
        number = _ctypes.get_errno()
        raise OSError(number, os.strerror(number))


def _address(memory: mmap.mmap, offset: int = 0) -> int:
    return _ctypes.addressof(_Long.from_buffer(memory, offset))


def map_file(descriptor: int, length: int) -> mmap.mmap:
    """Map a file without keeping a descriptor.

    ``mmap.mmap`` keeps a duplicate and closes it later, when the job may have closed that number
    and given it to a file of its own. So the file is mapped over anonymous memory.
    """
    memory = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE)
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    _call(_mmap, _address(memory), length, access, flags, descriptor, 0)
    return memory


def back_page(memory: mmap.mmap, page: int) -> None:
    """Make the file system find room for an unused page, or raise ``OSError``.

    The job's own first write would get SIGBUS from a full one. The kernel's gets an error, and
    ``sigpending`` is a call that does nothing but write eight bytes.
    """
    offset = page * mmap.PAGESIZE
    try:
        _call(_sigpending, _address(memory, offset))
    except OSError:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from None
    memory[offset : offset + 8] = bytes(8)


def allow_tracing() -> None:
    """Under Yama, let this user's other processes read this one's memory."""
    _call(_prctl, _PR_SET_PTRACER, _PR_SET_PTRACER_ANY, 0, 0, 0)
