"""Models that take labels or depend on their training mode, in `Predictor` and `evaluate`."""

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from udcsit_datasets import UdcsitError
from udcsit_loaders import Predictor, evaluate, patch_loader


class StreakOffsetModel(nn.Module):
    """Adds 0.1 to each frame that has the streak label."""

    conditioned = True

    def forward(self, lq, labels=None):
        if not labels:
            return lq
        return lq + 0.1 * labels["streak"][:, None, None, None]


class MergingLayer(nn.Identity):
    """Changes its state in `train`, like a LoRA layer that merges its weights in eval mode."""

    is_merged = False

    def train(self, mode=True):
        self.is_merged = not mode
        return super().train(mode)


@pytest.mark.parametrize(
    "wrap_model",
    [
        AveragedModel,
        nn.DataParallel,
        lambda model: AveragedModel(torch.compile(model, backend="eager")),
        lambda model: model.forward,
    ],
    ids=["averaged", "data parallel", "averaged and compiled", "bound method"],
)
def test_wrapped_model_receives_labels(small_dataset, wrap_model):
    models = {"input": None, "unwrapped": StreakOffsetModel(), "wrapped": wrap_model(StreakOffsetModel())}
    scores = evaluate(models, small_dataset.directory)
    psnr_by_model = {name: scores.per_pair[name]["psnr"].tolist() for name in models}
    assert psnr_by_model["wrapped"] == psnr_by_model["unwrapped"]
    assert psnr_by_model["unwrapped"] != psnr_by_model["input"]


@pytest.mark.parametrize("options", [{}, {"tile": 32}, {"tile": 32, "tiles_at_once": 2}], ids=str)
def test_each_frame_and_tile_receives_labels_of_its_pair(train_split, options):
    batch = next(iter(patch_loader(train_split, size=None, batch_size=4, maps=True)))
    offsets = Predictor(StreakOffsetModel(), **options)(batch["lq"], labels=batch) - batch["lq"]
    torch.testing.assert_close(offsets, torch.tensor([0, 0, 0, 0.1])[:, None, None, None].expand_as(offsets))


def test_predictor_rejects_label_count_that_differs_from_frame_count():
    with pytest.raises(UdcsitError, match="3 values, but there are 2 frames"):
        Predictor(StreakOffsetModel())(torch.rand(2, 4, 8, 8), labels={"streak": torch.ones(3)})


@pytest.mark.parametrize(
    "wrap_model", [lambda model: model, lambda model: lambda lq: model(model[1](lq))], ids=["module", "closure"]
)
def test_predictor_restores_mode_of_each_layer_by_calling_train(wrap_model):
    model = nn.Sequential(MergingLayer(), MergingLayer().eval())
    Predictor(wrap_model(model))(torch.rand(4, 8, 8))
    assert [(layer.training, layer.is_merged) for layer in model] == [(True, False), (False, True)]
