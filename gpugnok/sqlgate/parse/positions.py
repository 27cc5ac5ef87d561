"""Errors that point at their place in a script."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

from gpugnok.errors import InputError

# Characters of a long line to show on each side of the place.
_EXCERPT_REACH = 60


class StatementError(InputError):
    """An `InputError` whose place is known, as an offset in characters into the script."""

    def __init__(self, cause: str, offset: int) -> None:
        super().__init__(cause)
        self.offset = offset


@contextmanager
def placed(offset: int) -> Iterator[None]:
    """Give this place to any `InputError` that has none."""
    try:
        yield
    except StatementError:
        raise
    except InputError as error:
        raise StatementError(str(error), offset) from None


def locate(error: InputError, script: str, fallback_offset: int) -> InputError:
    """The error as the user sees it: line, column, cause, and the line with a mark below."""
    offset = error.offset if isinstance(error, StatementError) else fallback_offset
    lines = re.split(r"\r\n|\r|\n", script[:offset])
    before = lines[-1]
    after = re.split(r"[\r\n]", script[offset : offset + _EXCERPT_REACH])[0]
    shown = before if len(before) <= _EXCERPT_REACH else "…" + before[-_EXCERPT_REACH:]
    excerpt = "".join(char if char.isprintable() else " " for char in shown + after)
    return InputError(
        f"line {len(lines)}, column {len(before) + 1}: {error}\n"
        f"    {excerpt}\n"
        f"    {' ' * len(shown)}^"
    )


def suggestion(typed: str, known: Iterable[str]) -> str:
    """A clause to append to a message, or nothing when no known word is close."""
    close = get_close_matches(typed, list(known), n=1)
    return f" (did you mean {close[0]!r}?)" if close else ""
