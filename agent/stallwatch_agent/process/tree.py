"""Lists a process's children, and theirs."""

import os
from collections import defaultdict
from collections.abc import Collection

from stallwatch_agent.process import procfs

_KERNEL_LISTS_CHILDREN = os.path.exists(f"{procfs.task(os.getpid(), os.getpid())}/children")


def children(pid: int) -> list[int]:
    if not _KERNEL_LISTS_CHILDREN:
        return _all_children()[pid]
    return [
        int(child)
        for tid in procfs.numbered(f"/proc/{pid}/task")
        for child in procfs.read(f"{procfs.task(pid, tid)}/children").split()
    ]


def descendants(pid: int, without: Collection[int] = ()) -> list[int]:
    """List a process's descendants, parents first, ``without`` some and all of theirs."""
    children_of = children if _KERNEL_LISTS_CHILDREN else _all_children().__getitem__
    found = [pid]
    seen = {pid, *without}
    for parent in found:
        fresh = [child for child in children_of(parent) if child not in seen]
        seen.update(fresh)
        found += fresh
    return found[1:]


def _all_children() -> defaultdict[int, list[int]]:
    by_parent = defaultdict(list)
    for pid in procfs.numbered("/proc"):
        if stat := procfs.stat(pid):
            by_parent[stat.parent].append(pid)
    return by_parent
