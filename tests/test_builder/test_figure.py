"""The comparison figure: panels, scores, inset and output files."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from support.dng import write_dng
from support.pairs import generate_scene, make_source
from udcsit_builder import build, figure
from udcsit_loaders import evaluate

MODEL_NAME = "$model_"  # Both `$` and `_` are special characters in Matplotlib's mathtext.


@pytest.fixture(scope="module")
def evaluation(small_dataset, tmp_path_factory):
    """The scores of a model and of the inputs, and the directory of the model's predictions."""
    directory = tmp_path_factory.mktemp("evaluation") / "results"
    scores = evaluate({MODEL_NAME: lambda x: 1.5 * x, "input": None}, small_dataset.directory, save_to=directory)
    return SimpleNamespace(scores=scores, prediction_directory=directory / MODEL_NAME)


@pytest.fixture(scope="module")
def panels(small_dataset, evaluation):
    """The axes of the figure for pair 42, which has index 1 in the validation split."""
    return figure(small_dataset.directory, "42.npy", str(evaluation.prediction_directory)).axes


@pytest.fixture
def figure_command(small_dataset, evaluation):
    return ["figure", small_dataset.directory, "--id", 42, "--id", 43, "--predictions", evaluation.prediction_directory]


def test_panel_titles_are_input_model_and_gt(panels):
    assert [axes.get_title() for axes in panels] == ["Input", MODEL_NAME, "GT"]


def test_dict_keys_are_the_titles_of_the_predictions(small_dataset, evaluation):
    predictions = dict.fromkeys(("Ours", "Theirs"), evaluation.prediction_directory)
    titles = [axes.get_title() for axes in figure(small_dataset.directory, 42, predictions).axes]
    assert titles == ["Input", "Ours", "Theirs", "GT"]


def test_panel_labels_show_psnr_and_ssim(panels, evaluation):
    for axes, name in zip(panels, ("input", MODEL_NAME), strict=False):
        pair_scores = evaluation.scores.per_pair[name]
        assert axes.get_xlabel() == f"{pair_scores['psnr'][1]:.2f} dB / {pair_scores['ssim'][1]:.4f}"


def test_zoom_box_is_centered_on_flare(panels):
    assert panels[0].patches[0].get_center() == pytest.approx((55, 25), abs=3)


def test_zoom_box_ignores_a_bright_wall_under_shading(tmp_path):
    y, x = np.indices((128, 128)) - 64
    gt = np.stack([np.where(np.hypot(y, x) < 25, 850.0, 200.0)] * 4)
    shading = 0.9 * np.exp(-(y**2 + x**2) / 12000)
    flare = 100 * np.exp(-((y + 40) ** 2 + (x - 40) ** 2) / 100)
    make_source(tmp_path / "source", {"1": (gt, np.rint(shading * gt + flare))})
    directory = build(tmp_path / "source", tmp_path / "out", align="none").output
    assert figure(directory, "1").axes[0].patches[0].get_center() == pytest.approx((104, 24), abs=4)


def test_inset_shows_zoom_box(panels):
    box = panels[0].patches[0]
    full_image, inset = (image.get_array() for image in panels[1].images)
    left, top, side = (2 * int(length) for length in (*box.get_xy(), box.get_width()))
    np.testing.assert_array_equal(inset, full_image[top : top + side, left : left + side])


def test_command_writes_pdf_without_type3_fonts(figure_command, run_udcsit):
    assert run_udcsit(*figure_command, "--zoom", "5,6,20", "-o", "a.pdf")[0] == 0
    assert b"Type3" not in Path("a.pdf").read_bytes()


def test_command_writes_png_by_default(figure_command, run_udcsit):
    assert run_udcsit(*figure_command, "--zoom", "None")[0] == 0
    with Image.open("figure.png") as image:
        assert image.width == 3 * 660


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--zoom", "70,6,20"], "outside"), (["--id", "99"], "no pair has"), (["--id", "1"], "1.npy")],
)
def test_command_rejects_invalid_zoom_or_id(figure_command, run_udcsit, arguments, message):
    assert message in run_udcsit(*figure_command, *arguments)[0]


def test_rotated_frame_is_drawn_upright(tmp_path):
    mosaic = np.kron(generate_scene(1, (100, 150))[0], np.ones((2, 2))) + 64
    y, x = np.indices(mosaic.shape)
    flare = 2000 * np.exp(-((y - 40) ** 2 + (x - 60) ** 2) / 300)
    write_dng(tmp_path / "source/GT/1.dng", mosaic, orientation=6)
    write_dng(tmp_path / "source/input/1.dng", 0.7 * (mosaic - 64) + 64 + flare, orientation=6)
    dataset_directory = build(tmp_path / "source", tmp_path / "out", align="none").output

    axes = figure(dataset_directory, 1).axes[0]
    image = axes.images[0].get_array()
    assert image.shape == (300, 200, 3)
    assert image[60, 160].mean() > image.mean() + 60
    assert axes.patches[0].get_center() == pytest.approx((80, 30), abs=3)
