"""The flare maps locate simulated flare, and agree with the authors' labels of real flare."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from flare_trials import SHADING_FAMILIES, compute_auc, generate_layer_combinations, make_shading, score_maps
from hard_trials import generate_drawn_scene
from support.pairs import generate_scene
from udcsit_builder.analysis.flare_maps import analyze_flare, make_thumbnail
from udcsit_builder.analysis.ridges import compute_ridge_response
from udcsit_builder.analysis.shading import estimate_shading
from udcsit_datasets.format.encoding import Encoding
from udcsit_datasets.format.schema import compute_map_shape

GLARE_CENTER = (0.2, 0.7)  # (y, x), as fractions of the frame size


def compute_maps(gt, lq):
    """Return the flare maps of two float frames by column name."""
    encoding = Encoding.create_default(4)
    thumbnails = [make_thumbnail(frame.clip(0, 1023).astype(np.uint16), encoding) for frame in (gt, lq)]
    return analyze_flare(*thumbnails, compute_map_shape(*gt.shape[1:])).maps


def compute_streak_offset(y, x):
    """Return the vertical offset from the simulated streak. All values are fractions of the frame size."""
    return y - 0.6 - 0.2 * x


@pytest.fixture(scope="module", params=[(256, 256), (446, 319), (700, 1000), (1792, 1280)], ids=str)
def simulated_flare(request):
    """The maps of a pair whose input has glare and a streak, and the glare layer itself."""
    size = request.param
    gt = ndimage.zoom(generate_scene(0, (64, 64)), (1, size[0] / 64, size[1] / 64), order=1) / 2
    y, x = np.indices(size) / np.array(size)[:, None, None]
    glare = 2500 * np.exp(-((y - GLARE_CENTER[0]) ** 2 + (x - GLARE_CENTER[1]) ** 2) / 0.004)
    streak = 25 * np.exp(-((compute_streak_offset(y, x) / 0.004) ** 2))
    return compute_maps(gt, 0.7 * gt + glare + streak), glare


@pytest.mark.parametrize("column", ["flare_map", "saturated_map"])
def test_map_is_centered_on_the_glare(simulated_flare, column):
    maps, _ = simulated_flare
    center = (np.array(ndimage.center_of_mass(maps[column])) + 0.5) / maps[column].shape
    assert center == pytest.approx(GLARE_CENTER, abs=0.01)


def test_flare_map_coverage_equals_the_glare_area(simulated_flare):
    maps, glare = simulated_flare
    assert maps["flare_map"].mean() / 255 == pytest.approx((glare > 102.3).mean(), rel=0.1)


def test_streak_map_follows_the_streak(simulated_flare):
    maps, _ = simulated_flare
    streak_map = maps["streak_map"]
    y, x = (np.indices(streak_map.shape) + 0.5) / np.array(streak_map.shape)[:, None, None]
    is_on_streak = np.abs(compute_streak_offset(y, x)) < 0.02
    assert streak_map[is_on_streak].sum() > 0.9 * streak_map.sum()
    assert (streak_map * is_on_streak).any(axis=0).mean() > 0.8


@pytest.mark.parametrize(("height", "width"), [(1, 1), (7, 300), (96, 80)])
def test_uniformly_dimmer_input_has_no_flare(height, width):
    gt = generate_scene(1, (96, 300))[:, :height, :width]
    maps = compute_maps(gt, gt / 2)
    for column in ("flare_map", "glare_map", "shimmer_map", "saturated_map"):
        assert not maps[column].any(), column
    assert maps["streak_map"].mean() < 0.1


def test_streak_map_predicts_the_authors_streak_label(real_split):
    scores = real_split["streak_map"][:].mean(axis=(1, 2))
    assert compute_auc(scores, real_split["streak"][:]) >= 0.95
    assert scores[list(real_split["id"]).index("1613")] > 0.5


def test_each_map_detects_its_flare_type_in_any_combination_of_layers():
    channel_gains = np.array([0.7, 0.4, 0.4, 0.7])[:, None, None]
    scenes = [generate_drawn_scene(seed, (300, 420)) * channel_gains for seed in range(10)]
    for auc, fraction_on_layer in score_maps(generate_layer_combinations(scenes, seed=5)).values():
        assert auc >= 0.97
        assert fraction_on_layer >= 0.8


@pytest.fixture(scope="module")
def bright_scene():
    """A (4, 448, 320) GT with a lamp above a bright wall."""
    gt = ndimage.zoom(generate_scene(2, (64, 64)), (1, 7, 5), order=1) / 2
    gt[:, 150:300, 80:240] += 350
    gt[:, 100:112, 150:162] = 1023
    return gt


@pytest.mark.parametrize("family", SHADING_FAMILIES)
def test_shading_alone_is_not_flare(bright_scene, family):
    shading = make_shading(bright_scene.shape[1:], family, np.random.default_rng(0))
    maps = compute_maps(bright_scene, bright_scene * shading)
    for column in ("flare_map", "glare_map", "shimmer_map", "streak_map"):
        assert maps[column].mean() / 255 < 0.001, column


def test_shading_is_recovered_despite_glare_and_haze(bright_scene):
    gt = bright_scene.mean(axis=0, dtype=np.float32)[::2, ::2] / 1023
    expected = 0.8 * make_shading(gt.shape, "cosine", np.random.default_rng(1))
    y, x = np.indices(gt.shape)
    glare = 0.5 * np.exp(-np.hypot(y - 53, x - 78) / 8)
    lq = (expected * (0.9 * gt + 0.1 * gt.mean() + glare)).astype(np.float32)
    gain = estimate_shading(gt, lq, gt > 0.97).gain
    assert np.quantile(np.abs(gain / expected - 1), 0.95) < 0.03


def test_contrast_does_not_depend_on_shading(bright_scene):
    gt = (bright_scene / 1023).astype(np.float32)
    shading = make_shading(gt.shape[1:], "cosine", np.random.default_rng(2))
    assert analyze_flare(gt, gt * shading, (112, 80)).contrast == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("has_ripples", [False, True])
def test_ripples_along_a_tube_are_shimmer(has_ripples):
    gt = np.full((4, 448, 320), 150.0)
    gt[:, 200:208, 40:280] = 1023
    distance = ndimage.distance_transform_edt(gt[0] < 1023)
    glare = 400 * np.exp(-distance / 20) * (1 + 0.1 * has_ripples * np.cos(2 * np.pi * distance / 10))
    beside_tube = compute_maps(gt, 0.7 * gt + glare)["shimmer_map"][44:48, 25:55]
    assert beside_tube.mean() / 255 == pytest.approx(float(has_ripples), abs=0.2)


@pytest.mark.parametrize("has_tail", [False, True])
def test_glow_is_glare_only_if_it_has_a_tail(has_tail):
    y, x = np.indices((448, 320))
    radius = np.hypot(y - 200, x - 160)
    gt = np.stack([np.where(radius < 6, 1023.0, 150.0)] * 4)
    glow = 300 * (np.exp(-radius / 25) if has_tail else radius < 30)
    beside_lamp = compute_maps(gt, 0.7 * gt + glow)["glare_map"][48:52, 43:46]
    assert beside_lamp.mean() / 255 == pytest.approx(float(has_tail), abs=0.1)


def test_band_as_wide_as_its_tube_is_a_streak():
    gt = np.full((4, 448, 320), 150.0)
    gt[:, 220:226, 146:174] = 1023
    band = np.zeros((448, 320))
    band[60:390, 146:174] = 40
    streak_map = compute_maps(gt, 0.7 * gt + ndimage.gaussian_filter(band, 3))["streak_map"]
    assert streak_map[25:45, 37:43].any(axis=1).all()
    assert streak_map[:, 35:45].sum() == streak_map.sum()


def test_streak_is_detected_across_a_white_surface():
    gt = np.full((4, 448, 320), 150.0)
    gt[:, 200:209, 150:159] = 1023
    gt[:, 170:240, 200:250] = gt[:, 170:240, 60:110] = 850
    lq = 0.7 * gt
    lq[:, 202:207, 50:260] += 80
    streak_map = compute_maps(gt, lq)["streak_map"]
    assert streak_map[50:52, 52:60].any(axis=0).all()


@pytest.mark.parametrize("angle_degrees", range(0, 180, 20))
def test_ridge_response_is_high_only_on_a_line(angle_degrees):
    y, x = np.indices((81, 61)) - np.array([40, 30])[:, None, None]
    angle = np.radians(angle_degrees)
    line_distance = np.abs(y * np.cos(angle) - x * np.sin(angle))
    response = compute_ridge_response(np.exp(-np.square(line_distance)), flank_distance=2)
    assert response[40, 30] > 0.3
    assert response[line_distance > 2].max() < 0.15


def test_edge_of_a_lamp_at_the_border_is_not_a_streak(real_split):
    streak_map = real_split["streak_map"][list(real_split["id"]).index("1374")]
    assert not streak_map[:10].any()
    assert streak_map[25:35].any()


def test_compact_star_has_glare(real_split):
    glare_map = real_split["glare_map"][list(real_split["id"]).index("1735")]
    assert glare_map[33:40, 40:48].mean() / 255 > 0.5


def test_door_edge_is_not_a_streak(real_split):
    assert not real_split["streak_map"][list(real_split["id"]).index("1081")].any()


@pytest.mark.parametrize("pair_id", ["1186", "1273"])
def test_bright_wall_is_not_glare(real_split, pair_id):
    glare_map = real_split["glare_map"][list(real_split["id"]).index(pair_id)]
    assert glare_map[:25].any()
    assert not glare_map[45:].any()


@pytest.mark.filterwarnings("error::RuntimeWarning")
@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    shape=st.tuples(st.sampled_from([1, 3, 4]), st.integers(1, 70), st.integers(1, 70)),
    gains=st.tuples(*[st.sampled_from([0, 1e-3, 1, 3, 1e6])] * 2),
    seed=st.integers(0, 100),
)
def test_unrelated_frames_give_finite_and_repeatable_results(shape, gains, seed):
    rng = np.random.default_rng(seed)
    gt, lq = ((gain * rng.random(shape, np.float32) ** 4).clip(0, 1) for gain in gains)
    first, second = (analyze_flare(gt, lq, compute_map_shape(*shape[1:])) for _ in range(2))
    assert np.isfinite(first.contrast)
    np.testing.assert_equal(vars(first), vars(second))
