"""Tests of the aligner's accuracy, warnings and failures, and of cropping and warping."""

import itertools
from collections import Counter

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from hard_trials import (
    DEGRADATIONS,
    REAL_PAIR_TOLERANCE,
    add_moving_center,
    add_object_on_blurred_background,
    classify_alignment,
    compose_real_pairs,
    generate_drawn_scene,
    generate_trial,
)
from support.pairs import generate_scene, make_pair, make_source
from trials import CAPTURE_SHAPE, crop_with_shift, sample_homography, simulate_displaced_capture
from udcsit_builder import align, build
from udcsit_builder.alignment.crop import compute_crop_size, crop_center, warp_gt_to_crop
from udcsit_builder.alignment.result import make_rigid_homography
from udcsit_builder.commands.report import render_report
from udcsit_datasets import UdcsitError, load_dataset
from udcsit_datasets.image.bayer import UDCSIT_CELL, pack
from udcsit_datasets.io.revisions import locate_revision

SHIFTS = st.tuples(st.integers(-25, 25), st.integers(-25, 25))
CHANNEL_SELECTIONS = [[0], [1, 0, 2], [0, 1, 2, 3]]


@pytest.fixture(scope="module", params=["synthetic", "real"])
def aligned_pairs(request):
    """50 aligned (gt, lq) pairs with the size of the previews."""
    if request.param == "real":
        return [(gt, lq) for _, gt, lq in request.getfixturevalue("previews")]
    channel_gains = np.array([1, 0.5, 0.6, 1])[:, None, None]
    pairs = []
    for seed in range(50):
        gt = generate_drawn_scene(seed, (446, 319)) * channel_gains
        lq = 0.7 * ndimage.gaussian_filter(gt, (0, 0.7, 0.7)) + 20
        pairs.append((gt.astype(np.uint16), lq.astype(np.uint16)))
    return pairs


@pytest.fixture(scope="module")
def degradation_trials():
    """(alignment, classification, has_enough_detail) of ten synthetic pairs for each degradation."""
    rng = np.random.default_rng(7)
    shapes = [(1300, 1000), *[(640, 900)] * 9]
    trials = []
    for index, (degradation, shape) in enumerate(itertools.product(DEGRADATIONS, shapes)):
        background = generate_drawn_scene(100 + index, shape)
        foreground = generate_drawn_scene(200 + index, shape)
        gt, lq, shift, has_enough_detail = generate_trial(background, foreground, degradation, rng)
        alignment = align(gt, lq)
        trials.append((alignment, classify_alignment(alignment, shift), has_enough_detail))
    return trials


def test_accepted_alignment_has_a_warning_if_and_only_if_confidence_is_low(degradation_trials):
    for alignment, _, _ in degradation_trials:
        if alignment.ok:
            assert (alignment.confidence < 0.8) == bool(alignment.doubt)


def test_incorrect_alignments_are_rare_and_always_have_a_warning(degradation_trials):
    counts = Counter(classification for _, classification, _ in degradation_trials)
    assert counts["wrong without a warning"] == 0
    assert counts["wrong with a warning"] <= 0.02 * len(degradation_trials)


def test_most_degraded_pairs_with_enough_detail_are_aligned_correctly(degradation_trials):
    is_correct = [
        classification == "right" for _, classification, has_enough_detail in degradation_trials if has_enough_detail
    ]
    assert np.mean(is_correct) >= 0.8


def test_align_selects_blurred_background_over_sharp_moving_object():
    background = generate_drawn_scene(74, (640, 900))
    foreground = generate_drawn_scene(1074, (640, 900))
    gt, lq, shift, _ = generate_trial(
        background, foreground, add_object_on_blurred_background, np.random.default_rng(74)
    )
    assert classify_alignment(align(gt, lq), shift) == "right"


def align_real_composite(previews, seed, background_index, foreground_index):
    """Align a full-size pair whose central quarter is another real scene that moves by 4 px; classify the result."""
    background = [frame[0] for frame in previews[background_index][1:]]
    foreground = [frame[0] for frame in previews[foreground_index][1:]]
    gt, lq, shift = compose_real_pairs(background, foreground, CAPTURE_SHAPE, np.random.default_rng(seed))
    return classify_alignment(align(gt, lq), shift, REAL_PAIR_TOLERANCE)


@pytest.mark.parametrize(("seed", "background_index", "foreground_index"), [(63, 27, 33), (190, 31, 47)])
def test_align_selects_real_background_over_moving_center(previews, seed, background_index, foreground_index):
    assert align_real_composite(previews, seed, background_index, foreground_index) == "right"


@pytest.mark.parametrize(("seed", "background_index", "foreground_index"), [(14, 29, 31), (73, 47, 3), (192, 35, 1)])
def test_moving_center_on_low_contrast_background_causes_no_silent_misalignment(
    previews, seed, background_index, foreground_index
):
    assert align_real_composite(previews, seed, background_index, foreground_index) != "wrong without a warning"


def test_two_motions_warning_is_stored_and_reported(tmp_path):
    background = generate_drawn_scene(1, (800, 700))
    foreground = generate_drawn_scene(2, (800, 700))
    gt, lq, shift, _ = generate_trial(background, foreground, add_moving_center, np.random.default_rng(0))
    make_source(tmp_path / "source", {"hall": (gt, lq)})
    summary = build(tmp_path / "source", tmp_path / "out")
    row = load_dataset(summary.output)["train"][0]
    assert row["shift"] == pytest.approx(shift, abs=0.5)
    assert row["doubt"].startswith("two motions, ")
    assert any(f"hall ({row['doubt']})" in remark for remark in summary.remarks)
    assert row["doubt"] in render_report(locate_revision(summary.output))


@given(SHIFTS, st.sampled_from(CHANNEL_SELECTIONS), st.integers(0, 99), st.sampled_from(["u2", "f4", "f8", "i4"]))
def test_align_recovers_integer_shift(shift, channels, seed, dtype):
    gt, lq = make_pair(seed, (256, 256), shift)
    alignment = align(gt[channels].astype(dtype), lq[channels].astype(dtype))
    assert alignment.ok
    assert alignment.residual < 0.2
    assert alignment.shift == pytest.approx(shift, abs=0.1)


@pytest.mark.parametrize("channels", CHANNEL_SELECTIONS)
@pytest.mark.parametrize("size", [(256, 300), (1300, 1200)])
def test_fixed_pattern_noise_does_not_bias_subpixel_shift_toward_zero(channels, size):
    rng = np.random.default_rng(0)
    scene = 0.1 * generate_scene(0, size)[channels]
    shifted_scene = ndimage.shift(scene, (0, 1.4, -2.7), order=1, mode="mirror")
    fixed_pattern_noise = 6 * rng.standard_normal(scene.shape) + 900 * (rng.random(scene.shape) < 1e-3)
    alignment = align(scene + fixed_pattern_noise + 30, shifted_scene + fixed_pattern_noise + 30)
    assert alignment.ok
    assert alignment.shift == pytest.approx((1.4, -2.7), abs=0.25)


def test_offset_between_green_planes_does_not_bias_shift():
    mosaic = generate_scene(1, (600, 600))[0]
    gt = pack(mosaic[20:-20, 20:-20], UDCSIT_CELL)
    lq = pack(mosaic[14:-26, 30:-10], UDCSIT_CELL)
    assert align(gt, lq).shift == pytest.approx((3, -5), abs=0.05)


def test_shift_has_subpixel_accuracy_at_full_size(aligned_pairs):
    rng = np.random.default_rng(1)
    errors = []
    for gt, lq in aligned_pairs[::7]:
        homography = sample_homography(rng)
        alignment = align(*simulate_displaced_capture(gt, lq, homography, rng))
        assert alignment.ok
        expected_shift = homography[1::-1, 2]
        errors.append(np.hypot(*(alignment.shift - expected_shift)))
    assert max(errors) < 0.5
    assert np.median(errors) < 0.1


def test_align_recovers_rotation_and_tilt_at_full_size(aligned_pairs):
    rng = np.random.default_rng(2)
    crop_corners = np.array([[[116, 112], [1395, 112], [116, 1903], [1395, 1903]]], float)
    for gt, lq in aligned_pairs[3::16]:
        homography = sample_homography(rng, max_rotation=0.5)
        alignment = align(*simulate_displaced_capture(gt, lq, homography, rng), thorough=True)
        expected_corners = cv2.perspectiveTransform(crop_corners, homography)
        actual_corners = cv2.perspectiveTransform(crop_corners, alignment.homography)
        assert np.linalg.norm(expected_corners - actual_corners, axis=-1).max() < 0.5


@pytest.fixture(scope="module")
def unalignable_pairs():
    """(gt, lq) pairs that the aligner must reject, by case name."""
    gt, lq = make_pair(1, (256, 256))
    stripes = np.broadcast_to(500 + 300 * (np.indices((256, 256)).sum(0) // 6 % 2), gt.shape)
    return {
        "different scenes": (gt, make_pair(2, (256, 256))[1]),
        "large shift": make_pair(1, (256, 256), (3, -38)),
        "black input": (gt, np.zeros_like(lq)),
        "white frames": (np.full_like(gt, 1023), np.full_like(lq, 1023)),
        "noise": tuple(np.random.default_rng(0).normal(100, 5, (2, *gt.shape))),
        "periodic stripes": (stripes, stripes),
        "NaN input": (gt, lq * np.nan),
        "eight rows": (gt[:, :8], lq[:, :8]),
    }


@pytest.mark.parametrize(
    ("case_name", "expected_reason"),
    [
        ("different scenes", "no reliable match"),
        ("large shift", "beyond the range"),
        ("black input", "blank"),
        ("white frames", "saturated"),
        ("noise", "no reliable match"),
        ("periodic stripes", "no reliable match"),
        ("NaN input", "NaN"),
        ("eight rows", "too small"),
    ],
)
def test_alignment_failure_gives_its_reason(unalignable_pairs, case_name, expected_reason):
    gt, lq = unalignable_pairs[case_name]
    assert expected_reason in (align(gt, lq).reason or "accepted")


def test_align_rejects_channels_last_arrays():
    gt, lq = make_pair(1, (256, 256))
    with pytest.raises(UdcsitError, match=r"\(C, H, W\)"):
        align(gt.T, lq.T)


def test_matching_pairs_are_accepted_without_warning(aligned_pairs):
    for gt, lq in aligned_pairs:
        alignment = align(gt, lq)
        assert alignment.ok
        assert not alignment.doubt


@pytest.mark.parametrize("index_offset", [3, 11, 24])
def test_frames_of_different_scenes_are_rejected(aligned_pairs, index_offset):
    for index, (_, lq) in enumerate(aligned_pairs):
        unrelated_gt, _ = aligned_pairs[index - index_offset]
        assert not align(unrelated_gt, lq).ok


def add_moving_foliage(gt, lq, rng):
    for top, left, size in ((200, 0, 110), (320, 10, 60), (310, 90, 60), (200, 130, 60)):
        texture = generate_scene(rng.integers(99), (size + 20, size + 20))
        dy, dx = rng.integers(0, 20, 2)
        region = np.s_[:, top : top + size, left : left + size]
        gt[region] = texture[:, :size, :size]
        lq[region] = 0.7 * texture[:, dy : dy + size, dx : dx + size]


def add_flicker(gt, lq, rng):
    for frame in (gt, lq):
        frame *= 1 + 0.25 * np.sin(np.arange(frame.shape[1])[:, None] / 7 + rng.uniform(0, 6))


def add_flare(gt, lq, rng):
    y, x = np.indices(lq.shape[1:])
    lq += 1500 * np.exp(-((y - 80) ** 2 + (x - 150) ** 2) / 4000)


@pytest.mark.parametrize(
    ("degradations", "min_correct_count"),
    [
        ([add_moving_foliage], 47),
        ([add_flicker], 50),
        ([add_flare], 50),
        ([add_moving_foliage, add_flicker, add_flare], 37),
    ],
)
def test_align_is_robust_to_foliage_flicker_and_flare(aligned_pairs, degradations, min_correct_count):
    """If the degradations occlude nearly all detail, an incorrect result must be a failure or have a warning."""
    rng = np.random.default_rng(3)
    shift = (7, -12)
    correct_count = 0
    for pair in aligned_pairs:
        gt, lq = (frame.astype(np.float32) for frame in crop_with_shift(*pair, shift, 25))
        for add_degradation in degradations:
            add_degradation(gt, lq, rng)
        alignment = align(gt.clip(0, 1023), lq.clip(0, 1023))
        if alignment.ok and alignment.shift == pytest.approx(shift, abs=0.7):
            correct_count += 1
        else:
            assert not alignment.ok or alignment.doubt
    assert correct_count >= min_correct_count


def render_rgb(frame):
    """Return a 10-bit Bayer frame as a gamma-encoded (3, 512, 512) RGB array in 0..1."""
    rgb = (frame[[1, 0, 2]] / 1023) ** 0.45
    return np.stack([cv2.resize(plane, (512, 512)) for plane in rgb])


def test_align_accepts_gt_from_simulated_second_camera(aligned_pairs):
    """The second camera has a different tone curve, a different scale and a few pixels of parallax."""
    rng = np.random.default_rng(4)
    grid = np.indices((512, 512))
    for pair in aligned_pairs[::3]:
        gt, lq = map(render_rgb, pair)
        parallax = [ndimage.zoom(rng.normal(0, 2, (4, 4)), 128) for _ in range(2)]
        coordinates = grid + 0.015 * (grid - 256) + parallax
        warped_gt = np.stack([ndimage.map_coordinates(plane, coordinates, order=1, mode="mirror") for plane in gt])
        alignment = align((warped_gt**0.7 * 255).astype(np.uint8), (lq * 255).astype(np.uint8))
        assert alignment.ok
        assert np.hypot(*alignment.shift) < 8
        assert alignment.residual > 0.6


def rotate_and_shift_frame(frame, degrees, shift):
    """Rotate a (C, H, W) frame about its center, then translate it by `shift`, which is (dy, dx)."""
    _, height, width = frame.shape
    matrix = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), -degrees, 1)
    matrix[:, 2] += shift[::-1]
    return np.stack([cv2.warpAffine(plane, matrix, (width, height), borderMode=cv2.BORDER_REFLECT) for plane in frame])


def test_align_reports_signed_rotation_and_its_residual():
    gt = generate_scene(5, (400, 300))
    alignment = align(gt, rotate_and_shift_frame(gt, 0.5, (4, -9)))
    assert alignment.rotation == pytest.approx(0.5, abs=0.02)
    assert alignment.scale == pytest.approx(1, abs=1e-3)
    rms_radius = np.sqrt((400**2 + 300**2) / 12)
    assert alignment.residual == pytest.approx(np.radians(0.5) * rms_radius, rel=0.1)


@pytest.mark.parametrize("warp", ["rigid", "homography"])
def test_warp_resamples_only_the_gt(tmp_path, warp):
    gt = np.rint(generate_scene(6, (400, 300)))
    lq = np.rint(rotate_and_shift_frame(gt, 0.5, (4.3, -9.2)))
    make_source(tmp_path / "source", {"1": (gt, lq)})
    summary = build(tmp_path / "source", tmp_path / "out", warp=warp)
    row = load_dataset(summary.output)["train"][0]
    np.testing.assert_array_equal(row["lq"], lq[:, 44:364, 29:253])
    warped_error = np.abs(row["gt"] - row["lq"].astype(float)).mean()
    unwarped_error = np.abs(crop_center(gt, (320, 224)) - row["lq"]).mean()
    assert warped_error < 0.3 * unwarped_error
    assert row["residual"] < 0.1


def test_each_plane_is_warped_at_its_bayer_offset():
    """The mosaic is a linear ramp, rotated by 90° so that an offset error of a quarter pixel is measurable."""
    y, x = np.indices((200, 200)) / 2 - 0.25
    ramp = pack((10 * y + 3 * x + 9).astype("f4"), UDCSIT_CELL)
    rotated_ramp = pack(10 * (99 - x) + 3 * y + 9, UDCSIT_CELL)
    alignment = align(*make_pair(0, (100, 100)))
    object.__setattr__(alignment, "homography", make_rigid_homography((100, 100), (0, 0), 90))
    warped = warp_gt_to_crop(ramp, (40, 40), alignment, "homography", UDCSIT_CELL, 9999)
    np.testing.assert_allclose(warped, crop_center(rotated_ramp, (40, 40)), atol=0.3)


@pytest.mark.parametrize(
    ("frame_size", "expected_size"),
    [((2016, 1512), (1792, 1280)), ((446, 319), (384, 256)), ((860, 1156), (768, 1024))],
)
def test_default_crop_size_follows_from_frame_size(frame_size, expected_size):
    assert compute_crop_size(frame_size, 25) == expected_size


def test_default_crop_rejects_frame_too_small_for_max_shift():
    with pytest.raises(UdcsitError, match="--max-shift"):
        compute_crop_size((64, 64), 25)


@given(st.sampled_from([1, 31, 32, 33, 50, 65, 129, 300]), st.sampled_from([32, 47, 64, 100, 700, 2500]), st.booleans())
def test_unrelated_frames_of_any_shape_are_rejected_and_not_modified(height, width, is_transposed):
    size = (width, height) if is_transposed else (height, width)
    gt = generate_scene(1, size).astype(np.float32)
    lq = generate_scene(2, size).astype(np.float32)
    original_gt = gt.copy()
    assert not align(gt, lq, thorough=True).ok
    assert np.array_equal(gt, original_gt)
