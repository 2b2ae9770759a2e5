"""The baseline network, tiled prediction, and the validation of model outputs."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from udcsit_datasets import UdcsitError, load_dataset
from udcsit_datasets.io.revisions import locate_revision
from udcsit_loaders import Restorer, evaluate, predict_tiled
from udcsit_loaders.baseline import FeatureFusion


@given(st.integers(1, 70), st.integers(1, 70), st.integers(4, 40), st.floats(0, 0.75), st.integers(1, 3))
def test_tiled_identity_returns_input(height, width, tile_size, overlap_fraction, batch_size):
    frames = torch.rand(2, 3, height, width, generator=torch.Generator().manual_seed(0))
    options = {"size": tile_size, "overlap": int(overlap_fraction * tile_size), "batch_size": batch_size}
    assert predict_tiled(lambda x: x, frames, **options).equal(frames)
    assert predict_tiled(lambda x: x[:, :1], frames[0], **options).equal(frames[0, :1])


def test_overlapping_tiles_are_blended_linearly():
    tile_offsets = iter((0, 1))
    blended = predict_tiled(lambda x: x + next(tile_offsets), torch.zeros(1, 1, 25), size=16, overlap=7)
    assert blended[0, 0].tolist() == pytest.approx([0] * 9 + [n / 8 for n in range(1, 8)] + [1] * 9)


@pytest.mark.parametrize("channel_count", [3, 4])
def test_untrained_restorer_is_identity(channel_count):
    torch.manual_seed(0)
    model = Restorer(channel_count, conditioned=True)
    lq = torch.rand(2, channel_count, 37, 50)
    assert model(lq).equal(lq)


@pytest.mark.parametrize("channel_count", [3, 4])
def test_conditioned_restorer_uses_only_known_labels(channel_count):
    torch.manual_seed(0)
    model = Restorer(channel_count, conditioned=True)
    lq = torch.rand(2, channel_count, 37, 50)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    unconditioned_output = model(lq)

    unknown_labels = dict.fromkeys(model.labels, torch.tensor([-1, -1]))
    assert model(lq, unknown_labels).equal(unconditioned_output)
    conditioned_output = model(lq, unknown_labels | {"streak": torch.tensor([1, -1])})
    is_frame_changed = (conditioned_output != unconditioned_output).flatten(1).any(1)
    assert is_frame_changed.tolist() == [True, False]


def test_feature_fusion_is_affine():
    fusion = FeatureFusion(2, 1)
    torch.nn.init.constant_(fusion.v[1].bias, 2)
    torch.nn.init.constant_(fusion.w[1].bias, 5)
    assert fusion(torch.tensor([[[[1.0, 2.0]]]]), torch.rand(1, 2, 1, 1)).flatten().tolist() == [8, 11]


@pytest.mark.parametrize("tile", [None, 40])
def test_evaluate_scores_module_in_eval_mode(small_dataset, tile):
    model = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Hardtanh(0, 0.2))
    scores = evaluate(model, load_dataset(small_dataset.directory, split="test"), tile=tile)
    pairs = [small_dataset.pairs["47"], small_dataset.pairs["48"]]
    mean_squared_errors = [np.mean(((lq / 1023).clip(0, 0.2) - gt / 1023) ** 2) for gt, lq in pairs]
    assert scores.psnr == pytest.approx(np.mean(-10 * np.log10(mean_squared_errors)), abs=1e-4)
    assert model.training
    assert scores.revision == locate_revision(small_dataset.directory).manifest.revision
    assert scores.split == "test"


@pytest.mark.parametrize(
    ("model", "message"),
    [(lambda x: x * 1023, "scale"), (lambda x: x[:, :3], "shape"), (lambda x: x / 0, "infinite")],
)
def test_evaluate_rejects_invalid_prediction(train_split, model, message):
    with pytest.raises(UdcsitError, match=f"pair 1: .*{message}"):
        evaluate(model, train_split)


def test_scale_error_from_evaluate_suggests_no_command_line_option(small_dataset):
    with pytest.raises(UdcsitError, match=r"Divide it by its white level$"):
        evaluate(lambda lq: 1023 * lq, small_dataset.directory)
