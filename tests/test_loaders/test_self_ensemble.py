"""The self-ensemble, and the invertible symmetries that it uses."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from udcsit_datasets import UdcsitError
from udcsit_datasets.image import bayer
from udcsit_loaders import Predictor, evaluate, transforms
from udcsit_loaders.kernels import InvertibleDihedral
from udcsit_loaders.symmetry import SYMMETRIES

TRANSPOSED_CELLS = [(a, c, b, d) for a, b, c, d in bayer.SENSOR_CELLS.values()]
CELLS = [*bayer.SENSOR_CELLS.values(), *TRANSPOSED_CELLS]
LENGTHS = st.integers(1, 20)


def generate_frames(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def transform_mosaic(mosaic, transpose, vertical, horizontal):
    mosaic = mosaic.T if transpose else mosaic
    mosaic = np.flipud(mosaic) if vertical else mosaic
    return np.fliplr(mosaic) if horizontal else mosaic


@pytest.mark.parametrize("cell", CELLS)
def test_transformed_planes_are_the_reflection_padded_mosaic_with_the_same_colors(cell):
    planes = generate_frames(4, 5, 7)
    mosaic = bayer.unpack(planes.numpy(), cell)
    colors = np.tile(np.reshape(list(bayer.format_pattern(cell)), (2, 2)), (5, 7))
    for symmetry in SYMMETRIES:
        actual = bayer.unpack(InvertibleDihedral(cell, *symmetry).apply(planes).numpy(), cell)
        transformed_colors = transform_mosaic(colors, *symmetry)
        row_shift, column_shift = abs(np.argwhere(transformed_colors == "R")[0] - np.argwhere(colors == "R")[0])
        padding = [(row_shift, row_shift), (column_shift, column_shift)]
        np.testing.assert_array_equal(actual, np.pad(transform_mosaic(mosaic, *symmetry), padding, "reflect"))


@given(st.sampled_from([(), *bayer.BAYER_CELLS]), st.sampled_from(SYMMETRIES), LENGTHS, LENGTHS)
def test_invert_restores_the_frames_exactly(cell, symmetry, height, width):
    frames = generate_frames(2, 4 if cell else 3, height, width)
    transform = InvertibleDihedral(cell, *symmetry)
    assert torch.equal(transform.invert(transform.apply(frames)), frames)


@given(st.sampled_from([(), *CELLS]), st.sampled_from([(), *CELLS]), LENGTHS, LENGTHS, st.sampled_from([None, 12]))
def test_ensemble_of_the_identity_returns_the_input_exactly(frame_cell, model_cell, height, width, tile):
    frames = generate_frames(2, 4 if frame_cell else 3, height, width)
    predictor = Predictor(lambda lq: lq, tile=tile, bayer_cell=frame_cell and model_cell, self_ensemble=True)
    assert torch.equal(predictor(frames, bayer_cell=frame_cell), frames)


@pytest.mark.parametrize("frame_cell", CELLS)
@pytest.mark.parametrize("model_cell", [bayer.UDCSIT_CELL, bayer.SENSOR_CELLS["RGGB"]])
def test_model_receives_eight_different_views_in_its_own_bayer_cell(frame_cell, model_cell):
    """The mosaic's value encodes its color and its position, so both can be read from the model's input."""
    rows, columns = np.mgrid[:12, :16]
    colors = bayer.unpack(np.broadcast_to(np.reshape(bayer.PLANE_CHANNELS, (4, 1, 1)), (4, 6, 8)), frame_cell)
    planes = torch.tensor(bayer.pack(10_000 * colors + 100 * rows + columns, frame_cell)).float()
    steps = set()

    def record_view(lq):
        assert (lq[0] // 10_000 == torch.tensor(bayer.PLANE_CHANNELS).view(4, 1, 1)).all()
        positions = bayer.unpack(lq[0], model_cell)[2:-2, 2:-2] % 10_000  # Two paddings may apply.
        (row_step,), (column_step,) = (positions.diff(dim=axis).unique().tolist() for axis in (0, 1))
        steps.add((row_step, column_step))
        return lq

    predictor = Predictor(record_view, multiple=1, bayer_cell=model_cell, self_ensemble=True)
    predictor(transforms.bayer_image(planes, frame_cell))
    assert len(steps) == 8


def test_rgb_ensemble_is_the_mean_over_rotations_and_flips():
    frames = generate_frames(1, 3, 9, 14)
    weight = generate_frames(3, 3, 3, 3)

    def model(lq):
        return torch.nn.functional.conv2d(lq, weight, padding=1)

    def predict_rotations(lq):
        return sum(model(lq.rot90(count, (2, 3))).rot90(-count, (2, 3)) for count in range(4))

    expected = (predict_rotations(frames) + predict_rotations(frames.flip(3)).flip(3)) / 8
    torch.testing.assert_close(Predictor(model, multiple=1, self_ensemble=True)(frames), expected)


def test_model_may_modify_its_input_in_place():
    frame = generate_frames(3, 32, 32)
    prediction = Predictor(lambda lq: lq.mul_(2), self_ensemble=True)(frame)
    assert torch.equal(prediction, 2 * generate_frames(3, 32, 32))


def test_conditioned_model_gets_the_labels_of_each_frame_for_every_tile():
    def model(lq, labels):
        return lq * labels["streak"].view(-1, 1, 1, 1)

    model.conditioned = True
    frames = generate_frames(2, 4, 20, 13)
    predictor = Predictor(model, tile=8, tiles_at_once=3, self_ensemble=True)
    prediction = predictor(frames, labels={"streak": torch.tensor([0, 1])}, bayer_cell=bayer.UDCSIT_CELL)
    assert torch.equal(prediction, torch.stack([0 * frames[0], frames[1]]))


def test_planes_without_a_bayer_cell_are_rejected():
    with pytest.raises(UdcsitError, match="pass bayer_cell"):
        Predictor(lambda lq: lq, self_ensemble=True)(generate_frames(4, 8, 8))


def test_evaluate_applies_the_ensemble_to_every_model_and_reports_it(small_dataset):
    call_shapes = []

    def identity(lq):
        call_shapes.append(lq.shape)
        return lq

    models = {"input": None, "function": identity, "predictor": Predictor(identity)}
    scores = evaluate(models, small_dataset.directory, split="test", self_ensemble=True, progress=False)
    assert len(call_shapes) == 2 * 8 * len(scores.ids)
    for name in ("function", "predictor"):
        np.testing.assert_array_equal(scores.per_pair[name]["psnr"], scores.per_pair["input"]["psnr"])
    assert json.loads(scores.to_json())["self_ensemble"] is True
    assert "Self-ensemble of eight symmetries: function, predictor." in str(scores)
