"""Why a file could not be written, in a user's terms."""

from __future__ import annotations

import errno
from typing import TypeGuard

from onnxdbg.errors import OnnxdbgError, ResourceError


def is_full(error: BaseException) -> TypeGuard[OSError]:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def write_refusal(error: OSError, what: str) -> OnnxdbgError:
    reason = f"Cannot write {what}: {error.strerror or error}."
    if is_full(error):
        return ResourceError(f"{reason} The disk is full: free some space, or write to another one.")
    return OnnxdbgError(f"{reason} Choose a place that you can write to.")
