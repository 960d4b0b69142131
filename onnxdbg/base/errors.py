"""Refusals. A fault of the target is never one of these: it is a finding."""

import errno
from numbers import Real
from typing import Any, TypeGuard


class OnnxdbgError(Exception):
    """A bad model, bad inputs, a missing converter or an exhausted machine. The message gives the remedy."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(_harmless(each) if isinstance(each, str) else each for each in arguments))

    def _render_traceback_(self) -> list[str]:
        # IPython calls this; the message is all that a user needs.
        return [f"{type(self).__name__}: {self}"]


class NotFoundError(OnnxdbgError, KeyError):
    """A report has no step or tensor of that name."""

    __str__ = Exception.__str__


class ResourceError(OnnxdbgError):
    """The machine ran out of memory or disk, which says nothing about any node."""


def checked_amount(name: str, value: Any, *, positive: bool = False) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not float(value) >= 0 or (positive and not value):
        raise OnnxdbgError(
            f"{name} must be a number {'above' if positive else 'of at least'} 0, not {value!r}."
        )
    return float(value)


def is_full(error: BaseException) -> TypeGuard[OSError]:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def write_refusal(error: OSError, what: str) -> OnnxdbgError:
    reason = f"Cannot write {what}: {error.strerror or error}."
    if is_full(error):
        return ResourceError(f"{reason} The disk is full: free some space, or write to another one.")
    return OnnxdbgError(f"{reason} Choose a place that you can write to.")


def _harmless(message: str) -> str:
    """A message quotes names from the model, whose escape codes must not steer the terminal."""
    return "".join(
        c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in message.replace("\r\n", "\n")
    )
