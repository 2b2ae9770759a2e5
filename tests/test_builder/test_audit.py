"""Tests of `udcsit audit`, which measures alignment by the percentage of correct keypoints (PCK)."""

import numpy as np
import pytest

from support.pairs import make_pair, make_source
from trials import crop_with_shift
from udcsit_builder import build
from udcsit_builder.analysis.keypoints import compute_pck, load_loftr_matcher
from udcsit_builder.commands.audit import audit_pairs, compute_mean_pck
from udcsit_builder.storage.pixel_reader import select_rows
from udcsit_datasets.io.revisions import locate_revision


@pytest.fixture(scope="module")
def pair_audits(previews, tmp_path_factory):
    """The audits of one real pair at four shifts (its id is the shift in px), a blank pair and an unrelated pair."""
    _, gt, lq = previews[2]
    pairs = {str(shift): crop_with_shift(gt, lq, (shift, 0), 40) for shift in (0, 6, 20, 40)}
    cropped_gt, _ = pairs["0"]
    blank_frame = np.full_like(cropped_gt, 90)
    pairs["blank"] = (blank_frame, blank_frame)
    _, unrelated_lq = crop_with_shift(*previews[9][1:], (0, 0), 40)
    pairs["unrelated"] = (cropped_gt, unrelated_lq)
    directory = tmp_path_factory.mktemp("audit")
    make_source(directory / "source", pairs)
    summary = build(directory / "source", directory / "out", align="none")
    return audit_pairs(select_rows(locate_revision(summary.output)))


def test_pck_thresholds_are_exclusive_fractions_of_1024():
    assert compute_pck(np.array([0, 2.048, 10.3, 31, 103])) == {0.002: 20, 0.01: 40, 0.03: 60, 0.1: 80}


def test_audits_are_sorted_by_descending_misalignment(pair_audits):
    assert [audit.id for audit in pair_audits] == ["40", "20", "6", "0", "blank", "unrelated"]


def test_pck_is_high_only_for_thresholds_above_the_shift(pair_audits):
    is_high = {audit.id: [percentage > 85 for percentage in audit.pck.values()] for audit in pair_audits[:4]}
    assert is_high == {
        "40": [False, False, False, True],
        "20": [False, False, True, True],
        "6": [False, True, True, True],
        "0": [True, True, True, True],
    }


def test_blank_and_unrelated_pairs_have_no_pck(pair_audits):
    blank_audit, unrelated_audit = pair_audits[4:]
    assert blank_audit.pck is None
    assert unrelated_audit.pck is None


def test_mean_pck_ignores_pairs_without_pck(pair_audits):
    assert compute_mean_pck(pair_audits)[0.01] == pytest.approx(50, abs=2)


def test_loftr_matcher_returns_matched_points(monkeypatch):
    """The weights are random, so this checks only that the matcher accepts images and returns matches."""
    import torch

    kornia = pytest.importorskip("kornia", reason="kornia has no build for Python 3.15")
    torch.manual_seed(0)
    untrained_model = kornia.feature.LoFTR(pretrained=None)
    untrained_model.coarse_matching.thr = 0
    monkeypatch.setattr(kornia.feature, "LoFTR", lambda pretrained: untrained_model)
    gt, _ = make_pair(0, (99, 85))
    image = gt[0] / np.float32(1023)
    match_keypoints = load_loftr_matcher()
    gt_points, lq_points = match_keypoints(image, image)
    assert len(gt_points) > 0
    assert np.median(np.hypot(*(gt_points - lq_points).T)) < 8
