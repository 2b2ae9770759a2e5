"""The pipeline of `evaluate`, which overlaps reading, prediction, scoring and saving."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from udcsit_datasets.io.integrity import read_verified_frames
from udcsit_datasets.io.resources import allocate_pooled_array, count_usable_cores
from udcsit_datasets.scoring import Reference, score_pair
from udcsit_datasets.scoring.backend import NUMPY_BACKEND, Array, ArrayBackend
from udcsit_datasets.scoring.lpips import Lpips
from udcsit_datasets.scoring.pair import ScoringRules, validate_prediction
from udcsit_datasets.scoring.records import PredictionFlags

from .custom_metrics import Metric, compute_metric
from .device_scoring import DeviceReference, TorchBackend
from .pairs import DatasetPairs
from .predicting import Predictor
from .prediction_files import save_prediction

_NUMPY_DEVICE_TYPES = ("cpu",)
"""The device types whose predictions are scored with NumPy and OpenCV, which are faster there than torch."""
_MAX_DEVICE_READER_COUNT = 4
"""One thread verifies and stages pairs more slowly than a device scores them."""


class _PairInputs(NamedTuple):
    reference: Reference
    device_references: dict[torch.device, DeviceReference]
    lq_by_model: dict[str, np.ndarray]
    """The inputs of the models whose device is not in `device_references`."""


class _Prediction(NamedTuple):
    frame: np.ndarray | None
    """None if it was scored on a device and is not saved."""
    builtin_scores: dict[str, float] | None
    """None unless it was scored on a device."""
    custom_scores: dict[str, float]


class _PairPredictions(NamedTuple):
    reference: Reference
    predictions_by_model: dict[str, _Prediction]


class PairResult(NamedTuple):
    """The scores of one pair."""

    row: int
    is_verified: bool
    """Whether the scored frames are the stored ones, and match their hash."""
    scores_by_model: dict[str, dict[str, float]]


@dataclass(frozen=True)
class PairEvaluator:
    """The pipeline that reads a pair, runs every model on it, and scores and saves the predictions."""

    pairs: DatasetPairs
    rules: ScoringRules
    predictors: Mapping[str, Predictor | None]
    devices: Mapping[str, torch.device]
    uses_lpips: bool
    custom_metrics: Mapping[str, Metric]
    output_directories: Mapping[str, Path]
    file_flags: Mapping[str, PredictionFlags]
    _lpips_by_backend: dict[ArrayBackend, Lpips] = field(default_factory=dict)

    @cached_property
    def _torch_backends(self) -> dict[torch.device, TorchBackend]:
        """The backend of each device on which torch computes the scores."""
        devices = self.devices.values()
        return {device: TorchBackend(device) for device in devices if device.type not in _NUMPY_DEVICE_TYPES}

    def evaluate_rows(self, rows: Iterable[int]) -> Iterator[PairResult]:
        """Yield the result of each row.

        The calling thread runs the models and queues all work on a device, so that work uses its current stream. Other
        threads read the pairs, score with NumPy and save the predictions.
        """
        if self.uses_lpips:
            backends = {self._torch_backends.get(device, NUMPY_BACKEND) for device in self.devices.values()}
            self._lpips_by_backend.update({backend: Lpips(backend) for backend in backends})
        core_count = count_usable_cores()
        reader_count = min(core_count, _MAX_DEVICE_READER_COUNT) if self._torch_backends else 1
        inputs = _map_prefetched(self._read_inputs, rows, reader_count)
        predictions = map(self._run_models, inputs)
        return _map_prefetched(self._complete_pair, predictions, core_count)

    def _read_inputs(self, row: int) -> _PairInputs:
        stored_frames = read_verified_frames(self.pairs, row)
        reference = Reference(self.pairs, row, None if self.pairs.as_planes else stored_frames)
        device_references = {
            device: DeviceReference.from_reference(reference, backend)
            for device, backend in self._torch_backends.items()
        }
        # Each model gets a separate array, since it may modify its input in place.
        lq_by_model = {
            model_name: reference.read_normalized("lq")
            for model_name, device in self.devices.items()
            if device not in device_references
        }
        return _PairInputs(reference, device_references, lq_by_model)

    def _run_models(self, inputs: _PairInputs) -> _PairPredictions:
        predictions = {}
        for model_name, device in self.devices.items():
            if device in inputs.device_references:
                predictions[model_name] = self._run_on_device(model_name, inputs.device_references[device])
            else:
                predictions[model_name] = self._run_on_cpu(model_name, inputs.reference, inputs.lq_by_model[model_name])
        return _PairPredictions(inputs.reference, predictions)

    def _run_on_device(self, model_name: str, reference: DeviceReference) -> _Prediction:
        """Run a model, and compute all metrics on its device."""
        # Clone the output, since a custom metric that runs the model may reuse its memory.
        frame = self._predict_frame(model_name, reference, reference.read_normalized("lq")).clone()
        builtin_scores = self._compute_builtin_scores(model_name, reference, frame)
        custom_scores = self._compute_custom_scores(reference, frame)
        return _Prediction(_copy_to_array(frame) if self.output_directories else None, builtin_scores, custom_scores)

    def _run_on_cpu(self, model_name: str, reference: Reference, lq: np.ndarray) -> _Prediction:
        """Run a model and the custom metrics. `_complete_pair` computes the built-in metrics in another thread."""
        frame = lq
        if self.predictors[model_name] is not None:
            # Copy the output, since the model may reuse its memory before it is scored.
            frame = _copy_to_array(self._predict_frame(model_name, reference, torch.from_numpy(lq)))
        if self.custom_metrics and self.pairs.has_column("gt"):
            validate_prediction(frame, reference.gt, _describe_prediction(model_name, reference))
        return _Prediction(frame, None, self._compute_custom_scores(reference, frame))

    def _predict_frame(self, model_name: str, reference: Reference, lq: Tensor) -> Tensor:
        """Return a model's float32 prediction, on the device of `lq`."""
        predictor = self.predictors[model_name]
        if predictor is None:
            return lq
        row = reference.row
        labels = {
            name: torch.tensor(indices[row : row + 1], device="cpu") for name, indices in self.pairs.labels.items()
        }
        return predictor(lq, labels=labels, bayer_cell=self.pairs.encodings[row].bayer_cell).detach().float()

    def _compute_builtin_scores(self, model_name: str, reference: Reference, frame: Array) -> dict[str, float]:
        """Validate a prediction, and score it if the pair has a GT."""
        description = _describe_prediction(model_name, reference)
        if self.pairs.has_column("gt"):
            return score_pair(reference, frame, self.rules, description, self._lpips_by_backend.get(reference.backend))
        validate_prediction(frame, reference.read_normalized("lq"), description, backend=reference.backend)
        return {}

    def _compute_custom_scores(self, reference: Reference, frame: Array) -> dict[str, float]:
        if not self.pairs.has_column("gt"):
            return {}
        encoding = self.pairs.encodings[reference.row]
        return {
            name: compute_metric(name, metric, frame, reference.gt, encoding)
            for name, metric in self.custom_metrics.items()
        }

    def _complete_pair(self, predictions: _PairPredictions) -> PairResult:
        """Score the predictions that no device has scored, and save all if there is an output directory."""
        reference = predictions.reference
        scores_by_model = {}
        for model_name, (frame, builtin_scores, custom_scores) in predictions.predictions_by_model.items():
            if builtin_scores is None:
                builtin_scores = self._compute_builtin_scores(model_name, reference, frame)
            scores_by_model[model_name] = builtin_scores | custom_scores
            if self.output_directories:
                assert frame is not None
                directory = self.output_directories[model_name]
                save_prediction(directory, reference, frame, self.file_flags[model_name], self.rules.clamps_prediction)
        return PairResult(reference.row, reference.stored_frames is not None, scores_by_model)


def _copy_to_array(frame: Tensor) -> np.ndarray:
    array = allocate_pooled_array(tuple(frame.shape), np.float32)
    array[...] = frame.numpy(force=True)
    return array


def _describe_prediction(model_name: str, reference: Reference) -> str:
    return f"the output of {model_name!r} for pair {reference.id}"


def _map_prefetched[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int
) -> Iterator[Result]:
    """Map `function` over `items` in threads, like `Executor.map(buffersize=thread_count)`, which Python 3.12 lacks."""
    futures: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(thread_count) as executor:
        for item in items:
            futures.append(executor.submit(function, item))
            if len(futures) > thread_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
