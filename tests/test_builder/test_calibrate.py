"""`udcsit calibrate` recovers a known display from simulated pairs, and `simulate --display` uses it."""

import json
import shutil

import cv2
import numpy as np
import pytest
import torch
from scipy import signal

from bench_calibrate import compute_ring_energies
from support.displays import make_display, make_psf, make_shading, simulate_known_pair
from support.pairs import make_source
from udcsit_builder import build, calibrate, simulate
from udcsit_builder.calibration.noise import estimate_noise, measure_blocks
from udcsit_builder.calibration.operators import convolve_images
from udcsit_builder.calibration.samples import RawPair, find_clip_levels
from udcsit_datasets import DisplayModel, Encoding, UdcsitError, comparison_splits, load_dataset

FRAME_SIZE = (96, 80)
PSF = make_psf(48)


@pytest.fixture(scope="module")
def known_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("known")
    make_source(directory / "source", {str(seed): simulate_known_pair(seed, FRAME_SIZE, PSF) for seed in range(20)})
    return build(directory / "source", directory / "built", align="none").output


@pytest.fixture(scope="module")
def calibration(known_dataset):
    return calibrate(known_dataset, known_dataset.parent / "display.npz", steps=200, device="cpu")


def test_psf_has_the_known_energy_in_each_ring(calibration):
    edges = (0, 1, 4, 16, 48)
    expected = compute_ring_energies(np.stack([PSF] * 3), edges)
    np.testing.assert_allclose(compute_ring_energies(calibration.display.psf, edges), expected, rtol=0.1)


def test_psf_has_the_known_streak(calibration):
    streak = calibration.display.psf_parts["streak"][1]
    center = len(streak) // 2
    assert streak[center - 4 : center + 5].sum() > 0.8 * streak.sum() > 0.02


def test_shading_matches_the_known_surface(calibration):
    ratios = calibration.display.render_shading(*FRAME_SIZE) / make_shading(FRAME_SIZE)
    assert np.abs(ratios / ratios.mean() - 1).mean() < 0.02


def test_gain_and_lamp_energy_match_the_known_ranges(calibration):
    assert np.exp(calibration.display.exposure_mean[1]) == pytest.approx(0.7, rel=0.1)
    assert calibration.display.typical_lamp_energy == pytest.approx(29, rel=0.25)


def test_saved_display_predicts_held_out_inputs(calibration):
    assert len(calibration.held_out_ids) == 4
    assert not set(calibration.held_out_ids) & set(calibration.fitted_ids)
    assert calibration.psnr["fitted_lamps"] > calibration.psnr["calibrated"] > calibration.psnr["gt"] + 8
    gt, lq = (frame / 1023 for frame in simulate_known_pair(99, FRAME_SIZE, PSF))
    predicted = DisplayModel.from_file(calibration.output).simulate_input(gt)
    assert np.corrcoef(predicted.ravel(), lq.ravel())[0, 1] > 0.98


def simulate_pair_with_lit_wall(seed):
    """Return 10-bit (gt, lq) with a lamp, and with a wall that barely clips. Also return the wall's index."""
    rng = np.random.default_rng(seed)
    y, x = np.indices(FRAME_SIZE)
    lamp_x, wall_x = rng.permutation([18, 58])
    lamp_y, wall_y = rng.integers(15, 80, 2)
    scene = 0.15 + 1.1 * np.exp(-((y - wall_y) ** 2 + (x - wall_x) ** 2) / 300)
    scene = scene * np.array([1, 0.8, 0.85, 1])[:, None, None]
    surround = np.pad(scene, [(0, 0), (48, 48), (48, 48)], "symmetric")
    scene[:, lamp_y - 4 : lamp_y + 4, lamp_x - 4 : lamp_x + 4] = 20
    surround[:, 48:-48, 48:-48] = scene
    lq = 0.6 * signal.fftconvolve(surround, PSF[None], "valid", axes=(1, 2))
    return *(np.rint(frame * 1023).clip(0, 1023).astype(np.uint16) for frame in (scene, lq)), (0, wall_y, wall_x)


def test_lit_wall_does_not_get_the_energy_of_a_lamp(tmp_path):
    make_source(tmp_path / "source", {str(seed): simulate_pair_with_lit_wall(seed)[:2] for seed in range(10)})
    dataset = build(tmp_path / "source", tmp_path / "built", align="none").output
    display = calibrate(dataset, tmp_path / "display.npz", steps=120, device="cpu").display
    gt, lq, wall_index = simulate_pair_with_lit_wall(99)
    assert gt[wall_index] == 1023
    assert display.simulate_input(gt / 1023)[wall_index] == pytest.approx(lq[wall_index] / 1023, rel=0.15)


def test_figure_is_written_beside_the_display(calibration):
    assert calibration.figure == calibration.output.with_suffix(".png")
    assert cv2.imread(str(calibration.figure)).std() > 10


def test_core_is_fitted_at_full_resolution_for_large_frames(tmp_path):
    psf = np.zeros((5, 5), np.float32)
    psf[2, 2:4] = 0.6, 0.4
    make_source(tmp_path / "source", {str(seed): simulate_known_pair(seed, (64, 520), psf) for seed in range(3)})
    build(tmp_path / "source", tmp_path / "built", align="none")
    core = calibrate(tmp_path / "built", tmp_path / "display.npz", steps=60).display.core[1]
    center = len(core) // 2
    np.testing.assert_allclose(core[center, center - 1 : center + 2], [0, 0.6, 0.4], atol=0.1)


def test_command_says_that_noiseless_inputs_have_no_noise(known_dataset, run_udcsit):
    status, output = run_udcsit("calibrate", known_dataset, "--steps", 1, "--limit", 4)
    assert status == 0
    assert "noise: the inputs show none to measure" in output


def test_only_the_requested_split_is_read(small_dataset, tmp_path, run_udcsit):
    directory = shutil.copytree(small_dataset.directory, tmp_path / "copy")
    shards = [path for path in directory.rglob("*.arrow") if "train" not in str(path.relative_to(directory))]
    assert shards
    for path in shards:
        path.unlink()
    _, output = run_udcsit("calibrate", directory, "--steps", 1, "--limit", 6, "--json")
    summary = json.loads(output)
    assert all(int(pair_id) <= 40 for pair_id in summary["fitted_ids"] + summary["held_out_ids"])


def test_held_out_pairs_share_no_scene_with_fitted_pairs(known_dataset, tmp_path):
    (tmp_path / "scenes.csv").write_text("Filename,Scene\n" + "".join(f"{row},s{row % 4}\n" for row in range(20)))
    build(known_dataset, tmp_path / "built", annotations=tmp_path / "scenes.csv")
    result = calibrate(tmp_path / "built", tmp_path / "display.npz", steps=1)
    assert len(result.held_out_ids) == 5
    assert len({int(pair_id) % 4 for pair_id in result.held_out_ids}) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output": "display.png"}, "must end in .npz"),
        ({"split": "test"}, "test"),
        ({"limit": 1}, "limit"),
        ({"limit": 5000}, "at most 1000"),
        ({"device": "gpu"}, "device='gpu'"),
    ],
)
def test_invalid_option_is_named(known_dataset, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UdcsitError, match=message):
        calibrate(known_dataset, **options)


def test_convolution_gradients_match_finite_differences():
    generator = torch.Generator().manual_seed(0)
    images = torch.rand(2, 2, 7, 6, dtype=torch.float64, generator=generator, requires_grad=True)
    kernel = torch.rand(2, 3, 3, dtype=torch.float64, generator=generator, requires_grad=True)
    assert torch.autograd.gradcheck(lambda *inputs: convolve_images(*inputs, margin=1), (images, kernel))


@pytest.mark.parametrize(("shot", "read"), [(1e-4, 1e-3), (6e-4, 4e-3)])
def test_noise_is_recovered_from_partly_textured_inputs(shot, read):
    rng = np.random.default_rng(0)
    measurements = []
    for _ in range(8):
        light = np.geomspace(0.003, 1.1, 400)[:, None] * np.ones((4, 400, 400))
        light[..., :200] *= rng.uniform(0.5, 1.5, (4, 80, 40)).repeat(5, axis=1).repeat(5, axis=2)
        noisy = rng.poisson(light / shot) * shot + rng.normal(0, read, light.shape)
        lq = np.rint(noisy * 1023).clip(0, 1023).astype(np.uint16)
        measurements.append(measure_blocks(RawPair(lq, lq, Encoding.create_default(4))))
    assert estimate_noise(measurements) == pytest.approx((shot, read), rel=0.1)


def test_real_previews_show_no_noise(previews):
    encoding = Encoding.create_default(4)
    assert estimate_noise(measure_blocks(RawPair(gt, lq, encoding)) for _, gt, lq in previews) is None


@pytest.mark.parametrize(
    ("maxima", "expected"),
    [
        ([[0.5, 1, 0.5], [0.5, 1, 0.5], [0.2, 0.3, 0.2]], [0.5, 1, 0.5]),
        ([[0.7, 1, 0.5], [0.6, 1, 0.4]], [1, 1, 1]),
        ([[0.5, 0.5, 0.5], [0.5, 0.5, 0.5]], [1, 1, 1]),
    ],
)
def test_clip_level_is_a_maximum_that_frames_share(maxima, expected):
    np.testing.assert_array_equal(find_clip_levels(np.array(maxima), np.ones(3)), expected)


def test_calibrated_twin_resembles_the_inputs(known_dataset, calibration, tmp_path):
    summary = simulate(known_dataset, tmp_path / "twin", display=calibration.output)
    twin_lq, real_lq = (load_dataset(path)["train"]["lq"][:] for path in (summary.output, known_dataset))
    assert twin_lq.mean() == pytest.approx(real_lq.mean(), rel=0.08)
    assert summary.manifest.simulated


def test_twin_is_rebuilt_only_when_its_display_changes(known_dataset, tmp_path):
    path = tmp_path / "display.npz"
    make_display(FRAME_SIZE).save(path)
    simulate(known_dataset, tmp_path / "twin", display=path)
    assert simulate(known_dataset, tmp_path / "twin", display=path).shards_written == 0
    make_display(FRAME_SIZE, read_noise=0.01).save(path)
    assert simulate(known_dataset, tmp_path / "twin", display=path, replace=True).shards_written > 0


def test_display_excludes_the_other_display_options(known_dataset, calibration, tmp_path):
    with pytest.raises(UdcsitError, match="takes no clarity"):
        simulate(known_dataset, tmp_path / "twin", display=calibration.output, clarity=0.5)


def test_display_applies_to_real_hdr_scenes_named_pic(samples_directory, calibration, tmp_path):
    (tmp_path / "scenes").mkdir()
    shutil.copy(samples_directory / "hdr/night.hdr", tmp_path / "scenes/night.PIC")
    summary = simulate(tmp_path / "scenes", tmp_path / "twin", display=calibration.output)
    row = load_dataset(summary.output)["train"][0]
    assert row["lq"].max() > 1
    assert row["flare_map"].any()


@pytest.mark.parametrize("has_test_split", [True, False])
@pytest.mark.parametrize("protocol", ["matched", "paper"])
def test_comparison_splits_pair_a_dataset_with_its_twin(small_dataset, tmp_path, protocol, has_test_split):
    twin = load_dataset(simulate(small_dataset.directory, tmp_path / "twin").output)
    if not has_test_split:
        del twin["test"]
    splits = comparison_splits(small_dataset.directory, twin, protocol=protocol)
    assert list(splits["feng_s"]) == ["train", "validation", "test"][: 2 + has_test_split]
    for name, twin_split in splits["feng_s"].items():
        assert twin_split["id"][:].tolist() == splits["udcsit"][name]["id"][:].tolist()
        np.testing.assert_array_equal(twin_split[0]["gt"], splits["udcsit"][name][0]["gt"])
