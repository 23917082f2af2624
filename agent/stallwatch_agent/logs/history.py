"""A history of bounded length."""

from typing import Generic, TypeVar

Item = TypeVar("Item")

KEPT_FIRST = 3
KEPT_LAST = 9


class BoundedHistory(Generic[Item]):
    """Keeps how it began and how it ended."""

    def __init__(self) -> None:
        self.items: list[Item] = []
        self.left_out = 0

    def append(self, item: Item) -> None:
        self.items.append(item)
        if len(self.items) > KEPT_FIRST + KEPT_LAST:
            del self.items[KEPT_FIRST]
            self.left_out += 1
