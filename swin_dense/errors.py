"""The exception for errors that a user can fix, and helpers for its messages."""

import difflib
from collections.abc import Iterable, Sequence


class InputError(ValueError):
    """A file, argument or config is unusable. The message gives the cause and the fix."""


def format_error(error: BaseException) -> str:
    """Return `error` as one line, without the traceback that a DataLoader worker adds."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, InputError):
        return str(error).rpartition("InputError: ")[2].strip().removesuffix(".")
    text = f"{type(error).__name__}: {error}".strip()
    text = text.rpartition("\n")[2] if "Original Traceback" in text else text
    return " ".join(text.split())[:400].removesuffix(".")


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Return a sentence with the choice closest to a misspelled `word`, or with all choices."""
    choices = sorted(choices)
    if matches := difflib.get_close_matches(word, choices, n=1):
        return f"Did you mean {matches[0]!r}?"
    return f"Choose from: {', '.join(choices)}."


def format_truncated_list(items: Sequence[object], max_count: int = 3) -> str:
    """Return the first `max_count` items, and the number of remaining ones."""
    shown = ", ".join(str(item) for item in items[:max_count])
    return shown if len(items) <= max_count else f"{shown} and {len(items) - max_count} more"
