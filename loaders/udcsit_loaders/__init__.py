"""Patch loaders, samplers, transforms, losses, checkpoints, tiled inference, evaluation and a baseline model."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError("udcsit_loaders requires torch; install udcsit-datasets[torch]", name="torch")

from udcsit_datasets import Scores

from . import checkpoints, losses, transforms
from .baseline import Restorer
from .batching.dataset import PatchDataset
from .custom_metrics import Metric
from .evaluation import evaluate
from .loader import PatchLoader, patch_loader
from .predicting import Predictor, predict_tiled
from .prediction_files import prepare_output_directory
from .sampling.patch import Patch
from .sampling.samplers import GridPatchSampler, RandomPatchSampler

__all__ = [
    "GridPatchSampler",
    "Metric",
    "Patch",
    "PatchDataset",
    "PatchLoader",
    "Predictor",
    "RandomPatchSampler",
    "Restorer",
    "Scores",
    "checkpoints",
    "evaluate",
    "losses",
    "patch_loader",
    "predict_tiled",
    "prepare_output_directory",
    "transforms",
]
