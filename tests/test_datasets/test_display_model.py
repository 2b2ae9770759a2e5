"""`DisplayModel`: its optics, its parts and its file. All scenes here are simulated."""

from dataclasses import fields

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

from support.displays import make_display, make_psf
from udcsit_datasets import DisplayModel, UdcsitError
from udcsit_datasets.image.psf import convert_to_directions, convert_to_positions, rescale_kernel, split_psf


def draw_lamp(value, top=78, left=62, plane_count=3, size=(160, 128)):
    scene = np.zeros((plane_count, *size), np.float32)
    scene[:, top : top + 4, left : left + 4] = value
    return scene


@pytest.mark.parametrize("plane_count", [1, 3, 4])
def test_hdr_scene_is_convolved_with_the_psf(plane_count):
    scene = np.zeros((plane_count, 160, 128), np.float32)
    scene[:, 8:-8, 8:-8] = np.random.default_rng(0).uniform(0, 5, (plane_count, 144, 112))
    expected = signal.fftconvolve(scene, make_psf(80)[None], "same", axes=(1, 2))
    np.testing.assert_allclose(make_display().simulate_input(scene, is_clipped=False), expected, atol=1e-3)


def test_scene_is_mirrored_outside_the_frame():
    y, x = np.indices((160, 128))
    scene = np.stack([0.5 + 0.4 * np.cos(np.pi * (y + 0.5) / 40) * np.cos(np.pi * (x + 0.5) / 64)] * 3)
    surround = np.pad(scene, [(0, 0), (80, 80), (80, 80)], "symmetric")
    expected = signal.fftconvolve(surround, make_psf(80)[None], "valid", axes=(1, 2))
    lq = make_display(outside_brightness=1).simulate_input(scene, is_clipped=False)
    np.testing.assert_allclose(lq, expected, atol=2e-3)


def test_clipped_lamp_gets_its_lost_energy_back():
    expected = signal.fftconvolve(draw_lamp(11), make_psf(80)[None], "same", axes=(1, 2)).clip(0, 1)
    np.testing.assert_allclose(make_display().simulate_input(draw_lamp(1)), expected, atol=1e-3)


def test_uniform_scene_with_equal_surroundings_shows_only_gain_and_shading():
    shading = np.broadcast_to(np.array([[1, 1], [0.5, 0.5]], np.float32), (3, 2, 2))
    exposure_mean = np.log([0.5, 0.8, 0.6, 1, 1])
    display = make_display(shading=shading, exposure_mean=exposure_mean, outside_brightness=1, curvature=1.2)
    lq = display.simulate_input(np.full((4, 160, 128), 0.5))
    expected = 0.5 * np.outer([0.8, 0.5, 0.6, 0.8], np.linspace(1, 0.5, 160))
    np.testing.assert_allclose(lq, expected[..., None].repeat(128, axis=-1), atol=1e-3)


def test_streak_follows_the_cone_of_conical_diffraction():
    curvature = 1.5
    lq = make_display(curvature=curvature).simulate_input(draw_lamp(100, top=24), is_clipped=False)
    lamp_y = (25.5 - 79.5) / 160
    x = (120 - 63.5) / 160
    expected_row = 79.5 + 160 * lamp_y * np.sqrt(1 + curvature * x**2)
    assert expected_row < 22
    assert lq[1, :, 120].argmax() == pytest.approx(expected_row, abs=1)


def test_larger_frame_gets_proportionally_larger_flare():
    display = make_display()
    small = display.simulate_input(draw_lamp(50), is_clipped=False)
    large = display.simulate_input(draw_lamp(50).repeat(2, axis=1).repeat(2, axis=2), is_clipped=False)
    binned = large.reshape(3, 160, 2, 128, 2).mean(axis=(2, 4))
    np.testing.assert_allclose(binned[:, :60], small[:, :60], atol=2e-4, rtol=0.05)
    assert binned.sum() == pytest.approx(small.sum(), rel=0.01)


def test_full_auto_exposure_offsets_the_light_that_shading_removes():
    display = make_display(shading=np.full((3, 2, 2), 0.5, np.float32), outside_brightness=1, auto_exposure=1)
    np.testing.assert_allclose(display.simulate_input(np.full((3, 160, 128), 0.4)), 0.4, atol=1e-3)


def test_noise_has_the_stated_variance():
    display = make_display(outside_brightness=1, shot_noise=1e-3, read_noise=0.01)
    lq = display.simulate_input(np.full((4, 160, 128), 0.3), np.random.default_rng(0))
    assert lq.var() == pytest.approx(0.3e-3 + 1e-4, rel=0.03)


def test_frames_of_another_camera_are_not_clipped_at_the_calibrated_levels():
    display = make_display(clip_levels=np.array([0.5, 1, 0.5], np.float32), outside_brightness=1)
    np.testing.assert_allclose(display.simulate_input(np.full((3, 160, 128), 0.8)), 0.8, atol=1e-3)


@given(x=st.floats(-0.5, 0.5), y=st.floats(-0.5, 0.5), curvature=st.floats(0, 2.5))
def test_directions_convert_back_to_positions(x, y, curvature):
    directions = convert_to_directions(np.array(x), np.array(y), curvature)
    np.testing.assert_allclose(convert_to_positions(*directions, curvature), (x, y), atol=1e-9)


@given(radius=st.integers(1, 9), scale=st.floats(0.2, 5))
def test_rescaled_kernel_keeps_its_sum_and_its_symmetry(radius, scale):
    kernel = np.random.default_rng(radius).random((1, 2 * radius + 1, 2 * radius + 1), np.float32)
    kernel += kernel[:, ::-1, ::-1]
    rescaled = rescale_kernel(kernel, scale)
    assert rescaled.shape[-1] % 2 == 1
    assert rescaled.sum() == pytest.approx(kernel.sum(), rel=1e-4)
    np.testing.assert_allclose(rescaled, rescaled[:, ::-1, ::-1], atol=1e-4)


def test_psf_splits_into_its_halo_its_short_rays_and_its_streak():
    y, x = np.indices((161, 161)) - 80
    rays = 0.02 * (np.abs(y) == np.abs(x)) * (np.abs(x) > 1) * (np.abs(x) < 8) / 24
    psf = np.stack([make_psf(80) + rays] * 3).astype(np.float32)
    parts = split_psf(psf)
    np.testing.assert_allclose(sum(parts.values()), psf, atol=1e-7)
    assert parts["streak"][1].sum() == pytest.approx(0.06, rel=0.25)
    assert parts["shimmer"][1][rays > 0].sum() == pytest.approx(0.02, rel=0.25)


def test_saved_display_loads_without_pickle(tmp_path):
    display = make_display(is_tone_mapped=True)
    display.save(tmp_path / "display.npz")
    assert dict(np.load(tmp_path / "display.npz", allow_pickle=False))["core"].shape == (3, 9, 9)
    loaded = DisplayModel.from_file(tmp_path / "display.npz")
    for field in fields(display):
        np.testing.assert_allclose(getattr(loaded, field.name), getattr(display, field.name), rtol=1e-6)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"core": np.ones((3, 4, 4))}, "'core' cannot have the shape"),
        ({"veil": np.full(3, np.nan)}, "'veil' has values that are not finite"),
        ({"tail_step": np.array(0)}, "'tail_step' must be from"),
        ({"frame_shape": np.array([0, 0])}, "'frame_shape' must be from"),
        ({"shading": np.array([{}])}, "allow_pickle"),
        ({"udcsit_display_version": np.array(2)}, "upgrade"),
    ],
)
def test_invalid_array_error_names_the_file_and_the_cause(tmp_path, changes, cause):
    path = tmp_path / "display.npz"
    make_display().save(path)
    np.savez(path, **(dict(np.load(path)) | changes))
    with pytest.raises(UdcsitError, match=f"display.npz.*{cause}"):
        DisplayModel.from_file(path)


@pytest.mark.parametrize("length", [0, 100, -30])
def test_truncated_file_is_rejected(tmp_path, length):
    path = tmp_path / "display.npz"
    make_display().save(path)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(UdcsitError, match=r"display\.npz: it is not a valid display"):
        DisplayModel.from_file(path)
