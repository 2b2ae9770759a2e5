"""`udcsit audit`: the alignment of a dataset's pairs, by the paper's percentage of correct keypoints (PCK)."""

import math
from dataclasses import dataclass

import numpy as np

from udcsit_datasets.errors import validate_choice
from udcsit_datasets.image.filters import bin_pixels, compute_bin_factor, disable_opencv_threading
from udcsit_datasets.io.pair_table import PairTable
from udcsit_datasets.io.progress import track_progress

from ..analysis.keypoints import PCK_ALPHAS, PCK_REFERENCE_LENGTH, compute_pck, load_loftr_matcher, match_sift_keypoints
from ..concurrency import map_on_threads
from ..storage.pixel_reader import SelectedRows

_MIN_MATCH_COUNT = 10


@dataclass(frozen=True)
class PairAudit:
    """The alignment of one pair. The field names are the keys of `udcsit audit --json`.

    Attributes:
        id: The pair's id.
        split: The pair's split.
        matches: The number of matched keypoints.
        pck: The PCK in percent for each threshold α, or None if there are too few matches.
    """

    id: str
    split: str
    matches: int
    pck: dict[float, float] | None


def audit_pairs(rows: SelectedRows, matcher: str = "sift", progress: bool = False) -> list[PairAudit]:
    """Measure each pair's PCK. The results are sorted from worst to best, followed by those without a PCK."""
    validate_choice("matcher", matcher, ("sift", "loftr"))
    match_keypoints = match_sift_keypoints if matcher == "sift" else load_loftr_matcher()
    worker_count = None if matcher == "sift" else 1

    def audit_row(selection: tuple[str, PairTable, int]) -> PairAudit:
        split, pairs, row = selection
        bin_factor = compute_bin_factor(pairs.shapes[row], PCK_REFERENCE_LENGTH)
        gt = _read_grayscale(pairs, "gt", row, bin_factor)
        lq = _read_grayscale(pairs, "lq", row, bin_factor)
        gt_points, lq_points = match_keypoints(gt, lq)
        distances = bin_factor * np.hypot(*(gt_points - lq_points).T)
        percentages = compute_pck(distances) if len(distances) >= _MIN_MATCH_COUNT else None
        advance(1)
        return PairAudit(pairs.ids[row], split, len(distances), percentages)

    with disable_opencv_threading(), track_progress("Matching", len(rows), progress) as advance:
        audits = list(map_on_threads(audit_row, rows, workers=worker_count))
    return sorted(audits, key=lambda result: sum(result.pck.values()) if result.pck else math.inf)


def compute_mean_pck(audits: list[PairAudit]) -> dict[float, float] | None:
    """Return the mean PCK for each α over the pairs that have enough matches, or None if no pair has."""
    percentages = [result.pck for result in audits if result.pck]
    if not percentages:
        return None
    return {alpha: float(np.mean([values[alpha] for values in percentages])) for alpha in PCK_ALPHAS}


def _read_grayscale(pairs: PairTable, column: str, row: int, bin_factor: int) -> np.ndarray:
    """Return a frame as one binned, square-root-encoded plane in 0..1."""
    planes = np.stack([bin_pixels(plane, bin_factor) for plane in pairs.read_frame(column, row)])
    return np.sqrt(pairs.encodings[row].normalize(planes).mean(axis=0))
