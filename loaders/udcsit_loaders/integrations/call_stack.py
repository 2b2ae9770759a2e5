"""Lookup of a training framework's call on the current thread's stack."""

import inspect
from types import FrameType


def find_calling_frame(packages: str | tuple[str, ...], qualified_name_prefix: str) -> FrameType | None:
    """Return the innermost stack frame of `packages` whose function's qualified name has the given prefix."""
    frame = inspect.currentframe()
    while frame is not None:
        has_name = frame.f_code.co_qualname.startswith(qualified_name_prefix)
        if has_name and frame.f_globals["__name__"].startswith(packages):
            return frame
        frame = frame.f_back
    return None
