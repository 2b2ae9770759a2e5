"""Workaround for Lightning, which does not pass a sampler its resume position, so that is read from the stack."""

from typing import NamedTuple

from .call_stack import find_calling_frame

_PACKAGES = ("lightning", "pytorch_lightning")


class LightningProgress(NamedTuple):
    """The position at which Lightning's trainer starts or resumes."""

    epoch: int
    completed_batches: int


def find_lightning_progress() -> LightningProgress | None:
    """Return the trainer's progress if Lightning is creating a loader's first iterator, or else None.

    Lightning calls `set_epoch` only afterwards, when batches may already have been prefetched.
    """
    frame = find_calling_frame(_PACKAGES, "_FitLoop.setup_data")
    if frame is None:
        return None
    fit_loop = frame.f_locals["self"]
    epoch_progress = fit_loop.epoch_progress.current
    batch_progress = fit_loop.epoch_loop.batch_progress
    if epoch_progress.started == epoch_progress.processed:
        return LightningProgress(epoch_progress.processed, 0)
    if batch_progress.is_last_batch:
        return LightningProgress(epoch_progress.processed + 1, 0)
    return LightningProgress(epoch_progress.processed, batch_progress.current.processed)


def is_lightning_fitting() -> bool:
    """Return whether Lightning's fit loop is on the call stack."""
    return find_calling_frame(_PACKAGES, "_FitLoop.") is not None
