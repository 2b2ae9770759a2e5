"""Simulated inputs: the optics, twins, the demo dataset, and the profile that `udcsit compare` measures."""

import shutil

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

from support.pairs import make_source, read_directory, save_frame
from udcsit_builder import build, simulate
from udcsit_builder.commands.compare import profile_dataset
from udcsit_builder.commands.demo import build_demo
from udcsit_builder.simulation.display import Display
from udcsit_builder.simulation.optics import compute_psf, draw_flare_layers
from udcsit_datasets import Encoding, UdcsitError, load_dataset
from udcsit_datasets.image.filters import Convolver
from udcsit_datasets.io.revisions import locate_revision

ARRAY_SIZES = st.tuples(st.integers(1, 24), st.integers(1, 24))
FLARE_TYPES = ("glare", "shimmer", "streak")


@pytest.fixture(scope="module")
def twin_directory(small_dataset, tmp_path_factory):
    """The twin of `small_dataset` with default options. Tests only read it."""
    return simulate(small_dataset.directory, tmp_path_factory.mktemp("twin") / "twin").output


@given(frame_size=ARRAY_SIZES, kernel_size=ARRAY_SIZES)
def test_convolver_matches_linear_convolution_with_a_centered_kernel(frame_size, kernel_size):
    rng = np.random.default_rng(0)
    frame = rng.random((1, *frame_size), np.float32)
    kernel = rng.random((1, *kernel_size), np.float32)
    height, width = frame_size
    top = kernel_size[0] // 2
    left = kernel_size[1] // 2
    expected = signal.convolve2d(frame[0], kernel[0])[top : top + height, left : left + width]
    np.testing.assert_allclose(Convolver(kernel, frame_size)(frame)[0], expected, atol=1e-4, rtol=1e-5)


def test_psf_of_a_binary_grating_matches_diffraction_theory():
    grating = np.array([[1, 0]], np.float32).repeat(96, axis=1).repeat(192, axis=0)
    psf = compute_psf(grating, 2000)
    assert psf.sum(axis=(1, 2)) == pytest.approx(1, abs=1e-3)

    horizontal_profile = psf.sum(axis=1)
    zeroth_order = horizontal_profile[:, 996:1005]
    assert zeroth_order.sum(axis=1) == pytest.approx([0.5] * 3, abs=0.03)

    first_order = horizontal_profile[:, 1006:1020]
    first_order_energy = first_order.sum(axis=1)
    assert first_order_energy == pytest.approx([2 / np.pi**2] * 3, abs=0.02)
    first_order_centroid = first_order @ np.arange(6, 20) / first_order_energy
    wavelengths_nm = np.array([617, 537, 460])
    assert first_order_centroid == pytest.approx(12 * wavelengths_nm / 540, abs=0.3)


def test_twin_keeps_ids_gt_labels_and_bayer_cell(small_dataset, twin_directory):
    original = load_dataset(small_dataset.directory)
    twin = load_dataset(twin_directory)
    for split in original:
        for column in ("id", "gt", "streak", "time_of_day", "bayer_cell"):
            np.testing.assert_array_equal(twin[split][column][:], original[split][column][:])


def test_twin_does_not_depend_on_the_worker_count(small_dataset, twin_directory, tmp_path):
    simulate(small_dataset.directory, tmp_path / "twin", workers=1)
    assert read_directory(tmp_path / "twin") == read_directory(twin_directory)


def test_another_seed_replaces_the_inputs_of_an_existing_twin(small_dataset, twin_directory, tmp_path):
    directory = shutil.copytree(twin_directory, tmp_path / "twin", symlinks=True)
    simulate(small_dataset.directory, directory, seed=1)
    original_lq = load_dataset(twin_directory)["test"][0]["lq"]
    reseeded_lq = load_dataset(directory)["test"][0]["lq"]
    assert (reseeded_lq != original_lq).any()


def test_twin_card_declares_simulated_data(twin_directory):
    assert "Simulated data" in (twin_directory / "README.md").read_text()


def test_simulate_does_not_overwrite_a_real_dataset(small_dataset, twin_directory):
    for source in (small_dataset.directory, twin_directory):
        with pytest.raises(UdcsitError, match="would replace"):
            simulate(source, small_dataset.directory)


def test_demo_does_not_overwrite_a_real_dataset(small_dataset):
    with pytest.raises(UdcsitError, match="would replace"):
        build_demo(small_dataset.directory)


def simulate_with_shift_psf(dataset, directory, **options):
    """Simulate with a PSF that shifts a frame right by 1 px, and return the input of pair 47."""
    psf = np.zeros((1, 5, 5))
    psf[0, 2, 3] = 1
    save_frame(directory / "psf.npy", psf)
    summary = simulate(dataset.directory, directory / "twin", psf=directory / "psf.npy", **options)
    return load_dataset(summary.output)["test"][0]["lq"]


def shift_right(frame):
    return np.pad(frame, ((0, 0), (0, 0), (1, 0)))[..., :-1]


def test_feng_model_convolves_the_gt_with_the_psf(small_dataset, tmp_path):
    gt, _ = small_dataset.pairs["47"]
    lq = simulate_with_shift_psf(small_dataset, tmp_path, model="feng")
    np.testing.assert_array_equal(lq, shift_right(gt))


def test_default_model_applies_clarity_transmittance_and_read_noise(small_dataset, tmp_path):
    gt = small_dataset.pairs["47"][0].astype(float)
    gray_response = np.array([1, 1 / 1.9, 1 / 1.9, 1])[:, None, None]
    haze = gray_response * (gt / gray_response).mean()
    expected = 0.5 * (0.7 * shift_right(gt) + 0.3 * haze)
    options = {"clarity": 0.7, "transmittance": 0.5, "shading": 0, "shot_noise": 0}

    noiseless_lq = simulate_with_shift_psf(small_dataset, tmp_path, read_noise=0, **options)
    np.testing.assert_allclose(noiseless_lq, expected, atol=1.5)
    noisy_lq = simulate_with_shift_psf(small_dataset, tmp_path, read_noise=0.01, **options)
    assert (noisy_lq - expected).std() == pytest.approx(10.23, rel=0.05)


def test_default_display_loses_a_third_of_its_gain_in_the_corners():
    light = np.full((4, 120, 90), 0.5, np.float32)
    display = Display(flares=(), shot_noise=0, read_noise=0)
    lq = display.degrade_light(light, Encoding.create_default(4), np.random.default_rng(0))[0]
    assert lq[[0, 0, -1, -1], [0, -1, 0, -1]] / lq.max() == pytest.approx(0.65, abs=0.01)


def test_real_window_leaves_no_vertical_seam(previews):
    encoding = Encoding.create_default(4)
    gt, lq = next((encoding.to_linear(gt), encoding.to_linear(lq)) for pair_id, gt, lq in previews if pair_id == "114")
    simulated = Display(shot_noise=0, read_noise=0).simulate_input(gt, encoding, np.random.default_rng(0))

    def measure_steepest_step(frame):
        profile = np.log(frame[0, 260:420, 20:200].mean(axis=0))
        return np.abs(profile[6:] - profile[:-6]).max()

    assert measure_steepest_step(simulated) < 1.5 * measure_steepest_step(lq)


def test_drawn_streaks_are_mostly_axial():
    is_saturated = np.zeros((201, 201), bool)
    is_saturated[98:103, 98:103] = True
    streaks = sum(draw_flare_layers(is_saturated, np.random.default_rng(seed))["streak"] for seed in range(30))
    distances = np.abs(np.indices(streaks.shape) - 100)
    assert 0.7 < streaks[distances.min(axis=0) <= 8].sum() / streaks.sum() < 0.99


def test_clipped_highlight_flares_only_with_nonzero_lamp_energy(tmp_path):
    gt = np.full((4, 200, 200), 100)
    gt[:, 96:104, 96:104] = 1023
    make_source(tmp_path / "source", {"1": (gt, gt)})
    build(tmp_path / "source", tmp_path / "real", align="none")

    def simulate_mean_flare(**options):
        summary = simulate(tmp_path / "real", tmp_path / "twin", **options)
        return load_dataset(summary.output)["train"][0]["flare_map"].mean()

    assert simulate_mean_flare() > 3
    assert simulate_mean_flare(lamp_energy=0) < 0.1


def test_feng_model_simulates_pairs_from_real_hdr_images(samples_directory, tmp_path):
    summary = simulate(samples_directory / "hdr", tmp_path / "out", model="feng")
    ds = load_dataset(summary.output)["train"]
    assert len(ds) == 6
    assert ds["flare_map"][:].any(axis=(1, 2)).all()
    bgr_image = cv2.imread(str(samples_directory / "hdr" / "esplanade.hdr"), cv2.IMREAD_UNCHANGED)
    np.testing.assert_array_equal(ds[0]["gt"][0], bgr_image[..., 2].clip(0, 500))


def test_profile_recovers_known_transmittance_noise_and_color(tmp_path):
    rng = np.random.default_rng(0)
    gt_levels = np.array([400, 400 / 1.9, 200 / 1.9, 400])[:, None, None]
    lq_levels = np.array([200, 200 / 1.9, 200 / 1.9, 200])[:, None, None]
    gt = np.rint(gt_levels * np.ones((128, 128)))
    lq = np.rint(lq_levels + rng.normal(0, 4, gt.shape))
    make_source(tmp_path / "source", {"1": (gt, lq)})
    directory = build(tmp_path / "source", tmp_path / "out", align="none").output

    profile = profile_dataset(locate_revision(directory))
    assert profile.summary["transmittance"] == pytest.approx(lq.mean() / gt.mean(), abs=0.01)
    assert profile.summary["input_noise"] == pytest.approx(4 / 1023, rel=0.05)
    assert profile.summary["gt_noise"] == pytest.approx(0, rel=0.05)
    assert profile.summary["saturation_shift"] == pytest.approx(0.5 ** (1 / 2.2) - 1, abs=0.03)
    assert np.argmax(profile.histograms["hue"]["gt"]) == 6


@pytest.mark.parametrize("flare_type", FLARE_TYPES)
def test_demo_labels_agree_with_its_flare_maps(demo_directory, flare_type):
    ds = load_dataset(demo_directory)["train"]
    coverages = ds[f"{flare_type}_map"][:].mean(axis=(1, 2))
    has_flare = ds[flare_type][:]
    assert np.median(coverages[has_flare]) > 5 * np.median(coverages[~has_flare])


def test_demo_pairs_are_shifted_and_all_aligned(demo_directory):
    ds = load_dataset(demo_directory)["train"]
    assert np.abs(ds["shift"][:]).max() > 15
    assert ds["residual"][:].max() < 0.3
    assert not locate_revision(demo_directory).manifest.left_out


def test_demo_card_declares_simulated_data(demo_directory):
    assert "Simulated data" in (demo_directory / "README.md").read_text()


def test_flares_option_selects_the_simulated_flare_types(demo_directory, run_udcsit):
    status, _ = run_udcsit("simulate", demo_directory, "--flares", "streak, Glare")
    assert status == 0
    ds = load_dataset("udcsit-twin")["test"]
    coverage = {flare_type: ds[f"{flare_type}_map"][:].mean() for flare_type in FLARE_TYPES}
    assert min(coverage["glare"], coverage["streak"]) > 10 * coverage["shimmer"]
    assert simulate(demo_directory, flares=["streak", "glare"]).shards_written == 0


def test_unknown_flare_type_error_lists_the_valid_types(demo_directory, run_udcsit):
    message, _ = run_udcsit("simulate", demo_directory, "--flares", "halo")
    assert "glare, shimmer, streak" in message
