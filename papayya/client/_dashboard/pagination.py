"""One page of a long list."""

from typing import TypeVar

T = TypeVar("T")


class Page(list[T]):
    """The first `size` of the rows that were found. Read one row more than that, to learn `has_more`."""

    def __init__(self, found: list[T], size: int) -> None:
        super().__init__(found[:size])
        self.has_more = len(found) > size
