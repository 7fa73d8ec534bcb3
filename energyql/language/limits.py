"""Sizes past which a model is refused before anything is allocated."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

SOURCE_CHARACTERS = 2_000_000
STATEMENTS = 5000
# After that many, the rest of the file is not read.
MISTAKES = 100
NESTING = 150
# In one statement, with opening brackets. A list of plain numbers counts for little.
OPERATORS = 10_000
AXES = 12
ELEMENTS = 2**31 - 1
CONSTANT_ELEMENTS = 20_000_000
# Over all the constants and indices that one model computes.
CONSTANT_WORK = 60_000_000

_left: ContextVar[int | None] = ContextVar("left", default=None)


@contextmanager
def constant_budget() -> Iterator[None]:
    token = _left.set(CONSTANT_WORK)
    try:
        yield
    finally:
        _left.reset(token)


def spend(elements: int) -> bool:
    """Whether that many more may be computed."""
    if (left := _left.get()) is not None and elements <= left:
        _left.set(left - elements)
    return left is None or elements <= left
