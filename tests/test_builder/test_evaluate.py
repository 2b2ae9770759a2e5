"""Scoring of prediction files: protocols, output formats, file formats and invalid predictions."""

import csv
import io
import json

import cv2
import numpy as np
import pytest
import tifffile
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from support.pairs import generate_scene, make_deterministic_pair, make_source, save_frame
from udcsit_builder import build
from udcsit_builder.commands.evaluate import score_predictions
from udcsit_datasets import UdcsitError, load_dataset
from udcsit_datasets.io.revisions import locate_revision

VALIDATION_IDS = [str(number) for number in range(41, 47)]

# The (PSNR, SSIM) that the authors' own functions return for `make_deterministic_pair`: those of
# github.com/mcrl/UDC-SIT, mcrl/SFIM and jnjaby/AlignFormer. ECFNet, SRGAN and SFIM call torchmetrics, here 1.2.0,
# which SFIM pins.
REFERENCE_SCORES = {
    **dict.fromkeys(("discnet", "udc-unet"), (23.011367, 0.9469205)),
    "uformer": (23.011368, 0.9470628),
    **dict.fromkeys(("ecfnet", "srgan"), (20.358986, 0.9459617)),
    "sfim": (23.025440, 0.9470124),
    "alignformer": (27.974426, 0.9636891),
}


@pytest.fixture(scope="module")
def revision(small_dataset):
    return locate_revision(small_dataset.directory)


@pytest.fixture(scope="module")
def predictions(small_dataset):
    """A noisy prediction for each validation id, with some values outside 0..1."""
    frames = {}
    for pair_id in VALIDATION_IDS:
        gt = small_dataset.pairs[pair_id][0]
        noise = np.random.default_rng(int(pair_id)).normal(0, 0.02, gt.shape)
        frames[pair_id] = (1.3 * gt / 1023 - 0.1 + noise).astype(np.float32)
    return frames


def write_predictions(directory, predictions, transform=lambda frame: frame):
    directory.mkdir()
    for pair_id, frame in predictions.items():
        np.save(directory / pair_id, transform(frame))
    return directory


@pytest.mark.parametrize("protocol", REFERENCE_SCORES)
def test_protocol_matches_reference_implementation(tmp_path, protocol):
    channel_count, white_level = (3, 255) if protocol == "alignformer" else (4, 1023)
    gt, prediction = make_deterministic_pair(channel_count, white_level)
    make_source(tmp_path / "source", {"1": (gt, gt // 2)})
    options = {"align": "none", "white_level": white_level, "black_level": 0, "planes": "GRBG", "check_roles": False}
    revision = locate_revision(build(tmp_path / "source", tmp_path / "out", **options).output)
    save_frame(tmp_path / "model/1.npy", prediction)
    scores = score_predictions(revision, "train", [tmp_path / "model"], protocol=protocol)
    assert (scores.psnr, scores.ssim) == pytest.approx(REFERENCE_SCORES[protocol], abs=1e-5)


@pytest.fixture(scope="module")
def default_scores(revision, predictions, tmp_path_factory):
    directory = write_predictions(tmp_path_factory.mktemp("predictions") / "model", predictions)
    return score_predictions(revision, "validation", [directory])


@pytest.fixture(scope="module")
def skimage_scores(small_dataset, predictions):
    """An array with a row of (PSNR, SSIM) for each validation pair."""
    ssim_options = {"data_range": 1, "channel_axis": 0, "gaussian_weights": True, "use_sample_covariance": False}
    rows = []
    for pair_id, prediction in predictions.items():
        gt = small_dataset.pairs[pair_id][0] / 1023
        clipped = prediction.clip(0, 1).astype(float)
        rows.append((peak_signal_noise_ratio(gt, clipped), structural_similarity(gt, clipped, **ssim_options)))
    return np.array(rows)


def test_default_protocol_matches_skimage(default_scores, skimage_scores):
    assert (default_scores.psnr, default_scores.ssim) == pytest.approx(skimage_scores.mean(axis=0), abs=1e-4)


def test_group_summary_has_count_mean_and_interval(default_scores, skimage_scores):
    night_summary = default_scores.summary["model"]["Night"]["psnr"]
    expected_psnrs = skimage_scores[[0, 3], 0]
    assert night_summary["count"] == 2
    assert night_summary["mean"] == pytest.approx(expected_psnrs.mean(), abs=1e-4)
    assert night_summary["interval"] == pytest.approx(sorted(expected_psnrs), abs=1e-4)


def test_inputs_are_scored_inside_and_outside_flare(small_dataset, revision):
    scores = score_predictions(revision, "validation")
    gt, lq = (frame / 1023 for frame in small_dataset.pairs["42"])
    flare_map = load_dataset(small_dataset.directory)["validation"][1]["flare_map"]
    flare_mask = np.kron(flare_map >= 128, np.ones((4, 4), bool))
    for metric, mask in (("psnr_in_flare", flare_mask), ("psnr_outside_flare", ~flare_mask)):
        expected_psnr = -10 * np.log10(((gt - lq) ** 2)[:, mask].mean())
        assert scores.per_pair["input"][metric][1] == pytest.approx(expected_psnr, abs=1e-4)
    assert scores.summary["input"]["All"]["psnr_in_flare"]["count"] == 2


@pytest.fixture(scope="module")
def two_model_scores(revision, predictions, tmp_path_factory):
    """Scores of the same predictions twice: under a name that needs escaping, and with the channel axis last."""
    root = tmp_path_factory.mktemp("two_models")
    directories = [
        write_predictions(root / "=a_b|c", predictions),
        write_predictions(root / "last", predictions, lambda frame: frame.transpose(1, 2, 0)),
    ]
    return score_predictions(revision, "validation", directories)


@pytest.mark.parametrize("method", ["__str__", "to_markdown", "to_latex"])
def test_table_shows_both_models_revision_and_protocol(two_model_scores, revision, method):
    table = getattr(two_model_scores, method)()
    assert table.count(f"{two_model_scores.psnr:.2f} (") >= 2
    assert revision.manifest.revision in table
    assert "protocol default" in table


def test_markdown_and_latex_escape_model_name(two_model_scores):
    assert r"=a\_b\|c PSNR" in two_model_scores.to_markdown()
    assert r"=a\_b\textbar{}c PSNR" in two_model_scores.to_latex()


def test_csv_has_labelled_row_per_model_and_pair(two_model_scores):
    rows = list(csv.DictReader(io.StringIO(two_model_scores.to_csv())))
    assert [row["predictions"] for row in rows] == ["'=a_b|c"] * 6 + ["last"] * 6
    assert rows[0]["time_of_day"] == "night"


def test_json_is_standard_and_has_mean_psnr(two_model_scores):
    document = json.loads(two_model_scores.to_json(), parse_constant=pytest.fail)
    assert document["scores"]["last"]["All"]["psnr"]["mean"] == two_model_scores.psnr


@pytest.mark.parametrize(
    ("transform", "scale", "message"),
    [
        (lambda frame: frame[:, 1:], "unit", "its shape is"),
        (lambda frame: frame * np.nan, "unit", "NaN"),
        (lambda frame: frame * 1023, "unit", "wrong scale"),
        (lambda frame: (frame * 255).astype(np.uint8), "unit", "wrong scale"),
        (lambda frame: frame / 1023, "unit", "wrong scale"),
        (lambda frame: frame, "codes", "wrong scale"),
        (lambda frame: 2 * frame - 1, "unit", "in -1..1"),
    ],
)
def test_invalid_prediction_is_rejected(revision, predictions, tmp_path, transform, scale, message):
    directory = write_predictions(tmp_path / "model", predictions, transform)
    with pytest.raises(UdcsitError, match=rf"41\.npy: .*{message}"):
        score_predictions(revision, "validation", [directory], scale=scale)


@pytest.mark.parametrize("protocol", ["default", "ecfnet"])
def test_raw_values_score_same_as_normalized_values(revision, predictions, tmp_path, protocol):
    normalized_directory = write_predictions(tmp_path / "normalized", predictions)
    raw_directory = write_predictions(tmp_path / "raw", predictions, lambda frame: frame * 1023)
    expected = score_predictions(revision, "validation", [normalized_directory], protocol=protocol)
    actual = score_predictions(revision, "validation", [raw_directory], scale="codes", protocol=protocol)
    assert actual.psnr == pytest.approx(expected.psnr)


def test_missing_prediction_is_reported(revision, predictions, tmp_path):
    # The values have the wrong scale too, but the missing file is reported first.
    directory = write_predictions(tmp_path / "model", predictions, lambda frame: frame * 1023)
    (directory / "43.npy").unlink()
    with pytest.raises(UdcsitError, match=r"1 of 6 predictions are missing: 43\.npy"):
        score_predictions(revision, "validation", [directory])


def to_mosaic(planes):
    """Interleave (4, 96, 80) planes into a (192, 160) Bayer mosaic."""
    tiles = np.block([[planes[0], planes[1]], [planes[2], planes[3]]])
    return tiles.reshape(2, 96, 2, 80).transpose(1, 0, 3, 2).reshape(192, 160)


def to_uint16(planes, white_level=65535):
    return np.rint(planes.clip(0, 1) * white_level).astype(np.uint16)


# Each key is a description followed by the file extension.
IMAGE_WRITERS = {
    "float.tif": lambda path, planes: tifffile.imwrite(path, planes, photometric="minisblack"),
    "last.TIFF": lambda path, planes: tifffile.imwrite(path, to_uint16(planes).transpose(1, 2, 0), photometric="rgb"),
    "lzw-mosaic.tif": lambda path, planes: cv2.imwrite(path, to_mosaic(to_uint16(planes))),
    "mosaic.png": lambda path, planes: cv2.imwrite(path, to_mosaic(to_uint16(planes))),
    "planes.png": lambda path, planes: cv2.imwrite(path, to_uint16(planes)[[2, 1, 0, 3]].transpose(1, 2, 0)),
}
# Each key is a part of the expected error message.
INVALID_IMAGE_WRITERS = {
    "channels are swapped": lambda path, planes: cv2.imwrite(path, to_uint16(planes).transpose(1, 2, 0)),
    "--scale codes": lambda path, planes: cv2.imwrite(path, to_mosaic(to_uint16(planes, 1023))),
    "colour image": lambda path, planes: cv2.imwrite(path, to_uint16(planes)[:3].transpose(1, 2, 0)),
    "cannot be read": lambda path, planes: path.write_bytes(b"text"),
}


@pytest.mark.parametrize("image_format", IMAGE_WRITERS)
def test_images_score_same_as_arrays(revision, predictions, tmp_path, image_format):
    array_directory = write_predictions(tmp_path / "arrays", predictions)
    image_directory = tmp_path / "images"
    image_directory.mkdir()
    extension = image_format.partition(".")[2]
    for pair_id, prediction in predictions.items():
        IMAGE_WRITERS[image_format](image_directory / f"{pair_id}.{extension}", prediction)
    scores = score_predictions(revision, "validation", [array_directory, image_directory])
    assert scores.per_pair["images"]["psnr"] == pytest.approx(scores.per_pair["arrays"]["psnr"], abs=1e-3)


@pytest.mark.parametrize("message", INVALID_IMAGE_WRITERS)
def test_invalid_image_is_rejected(revision, predictions, tmp_path, message):
    for pair_id, prediction in predictions.items():
        INVALID_IMAGE_WRITERS[message](tmp_path / f"{pair_id}.png", prediction)
    with pytest.raises(UdcsitError, match=rf"41\.png: .*{message}"):
        score_predictions(revision, "validation", [tmp_path])


@pytest.fixture(scope="module")
def colorful_gt():
    """A frame whose red, green and blue planes are different scenes."""
    return np.rint([generate_scene(seed)[0] for seed in (0, 1, 2, 0)]).astype(np.uint16)


@pytest.fixture(scope="module")
def colorful_revision(colorful_gt, tmp_path_factory):
    directory = tmp_path_factory.mktemp("colorful")
    make_source(directory / "source/val", {"1": (colorful_gt, colorful_gt // 2)})
    return locate_revision(build(directory / "source", directory / "out", align="none").output)


def test_mosaic_with_color_cast_is_accepted(colorful_gt, colorful_revision, tmp_path):
    gains = np.array([1, 0.6, 1.1, 1])[:, None, None]
    cv2.imwrite(tmp_path / "1.png", to_mosaic(to_uint16(colorful_gt / 1023 * gains)))
    assert score_predictions(colorful_revision, "validation", [tmp_path]).psnr > 15


def test_mosaic_with_wrong_bayer_pattern_is_rejected(colorful_gt, colorful_revision, tmp_path):
    cv2.imwrite(tmp_path / "1.png", to_mosaic(to_uint16(colorful_gt[[0, 2, 1, 3]] / 1023)))
    with pytest.raises(UdcsitError, match="red and blue are swapped"):
        score_predictions(colorful_revision, "validation", [tmp_path])
