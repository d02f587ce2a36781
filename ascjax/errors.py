"""The error for problems that the user can fix, and helpers that word its message."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake in the input. The message gives its cause and its fix."""


def listing(items: Iterable[object], limit: int = 20) -> str:
    """Joins items with commas, counting those past `limit`."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def suggestion(wrong: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or else lists them."""
    choices = list(choices)
    nearest = difflib.get_close_matches(wrong, choices, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {listing(choices, 40)}."
