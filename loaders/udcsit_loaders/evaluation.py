"""Evaluation of models on full frames, with built-in and custom metrics."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from udcsit_datasets.errors import UdcsitError, validate_choice
from udcsit_datasets.format.ids import get_file_stem, normalize_filename
from udcsit_datasets.io.files import expand_path
from udcsit_datasets.io.progress import iterate_with_progress
from udcsit_datasets.io.revisions import StorageOptions
from udcsit_datasets.scoring import Protocol, Scores, get_scoring_rules, validate_has_gt
from udcsit_datasets.scoring.lpips import disable_blas_threading
from udcsit_datasets.scoring.records import PredictionFlags

from .batching.device import Device, resolve_device
from .custom_metrics import CustomMetrics, parse_metrics
from .distributed import has_process_group, resolve_rank_and_world_size
from .pair_evaluator import PairEvaluator, PairResult
from .pairs import Data, MixedPairs, RemoteOptions, open_pairs
from .predicting import Adapter, Model, Predictor
from .prediction_files import SaveFormat, prepare_output_directory, validate_save_format


def evaluate(
    model: Model | Mapping[str, Model | None] | None,
    ds: Data,
    *,
    split: str | None = None,
    revision: str | None = None,
    storage_options: StorageOptions = None,
    cache_dir: str | Path | None = None,
    protocol: Protocol = "default",
    metrics: Sequence[str | CustomMetrics] | CustomMetrics | None = None,
    save_to: str | os.PathLike[str] | None = None,
    save_format: SaveFormat = "normalized",
    name: str | None = None,
    self_ensemble: bool = False,
    multiple: int = 32,
    square: bool = False,
    tile: int | None = None,
    adapter: Adapter | None = None,
    autocast: bool | torch.dtype = False,
    device: Device = None,
    progress: bool = True,
) -> Scores:
    """Score one or several models on full frames, grouped by annotation as in the paper's Tables 4 and C.1.

    Each prediction is scored on its model's device.

    Under `torch.distributed`, call this on every rank. Each pair is scored once, and every rank gets all scores.

    Args:
        model: A module or a function, which receives one (1, C, H, W) frame in 0..1 per call. None scores the inputs.
            A dict of these by name compares each with the first. A `Predictor` uses its own options instead of the
            arguments from `multiple` to `device`.
        ds: A split from `load_dataset`, a directory, a URL or a Hub repo. A remote split is downloaded.
        split: The split of a directory or repo. The default is "validation".
        revision: The tag of a directory or repo.
        storage_options: The arguments of the URL's fsspec file system, such as its credentials and endpoint.
        cache_dir: The directory for downloads.
        protocol: The published model whose scoring code is reproduced.
        metrics: Metrics besides PSNR and SSIM. `["lpips"]` adds LPIPS, whose first use downloads 553 MB. A dict has
            custom metrics by name, as functions of (prediction, gt) or as `Metric`s. The list may contain such a dict.
        save_to: A directory for the predictions, which are saved as `<id>.npy`. With a dict of models, each has a
            subdirectory. Only unmodified predictions that `evaluate` saved for the same pairs are overwritten. With
            `save_to`, the pairs need no GT.
        save_format: "normalized" saves (C, H, W) in 0..1. "official" saves (H, W, C) in the dataset's raw values, which
            for UDC-SIT are 0..1023. Those are not rounded, and are clamped if `protocol` clamps.
        name: The name of a single model in the table.
        self_ensemble: Whether to average each model's predictions for the eight flips and rotations of a frame. True
            also applies to a `Predictor`.
        multiple: Pad the height and width to a multiple of this, and crop the output.
        square: Whether to also pad to a square.
        tile: Run the model on overlapping tiles of this side length.
        adapter: A function that is called as `adapter(model, lq)` instead of `model(lq)`.
        autocast: Whether to run in mixed precision. True selects the device's default dtype, or pass a dtype.
        device: The device that the frames are moved to and scored on. The default is the device of the model's
            parameters, or else the CPU. For None among several models, it is that of the first model that has one.
        progress: Whether to show a progress bar on stderr.

    Returns:
        The scores, which print as a table.

    Raises:
        UdcsitError: If the pairs have no GT and `save_to` is None, `save_to` contains other files with the same
            names, the frames differ from those that were built, a prediction has the wrong shape or scale, or NaN,
            or the weights for LPIPS cannot be downloaded.

    Example:
        >>> scores = evaluate({"input": None, "restorer": Restorer()}, "udcsit", progress=False)
        >>> scores.summary["restorer"]["All"]["psnr"]["difference"]["mean"]
        0.0
    """
    if isinstance(model, str | os.PathLike) or isinstance(ds, torch.nn.Module):
        raise UdcsitError(
            f"the arguments must be a loaded model and then the dataset; got {type(model).__name__} and "
            f"{type(ds).__name__}. To score saved predictions, run `udcsit evaluate --predictions`"
        )
    remote_options = RemoteOptions(streaming=False, storage_options=storage_options, cache_dir=cache_dir)
    pairs = open_pairs(ds, split, revision, "validation", remote_options)
    rules = get_scoring_rules(protocol)
    if isinstance(pairs, MixedPairs):
        raise UdcsitError("ds is a dict of datasets, which `evaluate` does not accept; call it once per dataset")
    if save_to is None:
        validate_has_gt(pairs)
    validate_save_format(save_format, pairs)
    validate_choice("self_ensemble", self_ensemble, (True, False))
    uses_lpips, custom_metrics = parse_metrics(metrics)
    uses_lpips = uses_lpips and pairs.has_column("gt")
    create_predictor = partial(
        Predictor, multiple=multiple, square=square, tile=tile, adapter=adapter, autocast=autocast, device=device
    )
    predictors = _create_predictors(model, name, create_predictor, self_ensemble)
    self_ensemble_models = [key for key, predictor in predictors.items() if predictor and predictor.self_ensemble]
    devices = _choose_devices(predictors, device)
    rank, world_size = resolve_rank_and_world_size() if has_process_group() else (0, 1)

    output_directories = {}
    if save_to is not None:
        output_directories = _get_output_directories(expand_path(save_to), list(predictors), isinstance(model, Mapping))
        for directory in output_directories.values():
            prepare_output_directory(directory, pairs)
        if world_size > 1:
            # Without the barrier, a file that one rank is saving would appear modified to another.
            torch.distributed.barrier()

    file_flags = {key: PredictionFlags(save_format == "official", key in self_ensemble_models) for key in predictors}
    evaluator = PairEvaluator(
        pairs, rules, predictors, devices, uses_lpips, custom_metrics, output_directories, file_flags
    )
    rows = range(rank, len(pairs), world_size)
    with disable_blas_threading() if uses_lpips else nullcontext():
        lazy_results = evaluator.evaluate_rows(rows)
        results = list(iterate_with_progress(lazy_results, "Scoring", len(rows), progress and rank == 0))
    if world_size > 1:
        results = _gather_results(results, world_size)

    scores_by_pair = [result.scores_by_model for result in results]
    split_name = pairs.find_identical_split() if all(result.is_verified for result in results) else None
    lower_is_better = {
        metric_name: None if metric.better is None else metric.better == "lower"
        for metric_name, metric in custom_metrics.items()
    }
    return Scores.from_rows(
        pairs,
        scores_by_pair,
        protocol,
        pairs.provenances,
        split_name,
        lower_is_better,
        self_ensemble_models,
        uses_lpips,
    )


def _create_predictors(
    model: Any, name: str | None, create_predictor: Callable[[Model], Predictor], self_ensemble: bool
) -> dict[str, Predictor | None]:
    """Return a predictor for each model name. None represents the unprocessed input."""
    default_name = "input" if model is None else "model"
    models = model if isinstance(model, Mapping) else {name or default_name: model}
    if not models or isinstance(model, list | tuple):
        raise UdcsitError(
            'model must be one model or a non-empty dict by name, such as {"baseline": a, "proposed": b}; '
            f"got a {type(model).__name__} of length {len(model)}"
        )
    predictors = {}
    for model_name, value in models.items():
        predictor = value if value is None or isinstance(value, Predictor) else create_predictor(value)
        if predictor is not None and self_ensemble:
            predictor = replace(predictor, self_ensemble=True)
        predictors[str(model_name)] = predictor
    return predictors


def _choose_devices(predictors: Mapping[str, Predictor | None], input_device: Device) -> dict[str, torch.device]:
    """Return the device on which each model is scored. Raise UdcsitError if one is not valid or not available."""
    model_devices = {name: predictor.device for name, predictor in predictors.items() if predictor is not None}
    if input_device is None:
        input_device = next((device for device in model_devices.values() if device is not None), None)
    devices = {name: model_devices.get(name, input_device) for name in predictors}
    return {name: resolve_device("cpu" if device is None else device) for name, device in devices.items()}


def _get_output_directories(root: Path, model_names: list[str], use_subdirectories: bool) -> dict[str, Path]:
    """Return the directory for each model's predictions."""
    distinct_names = {normalize_filename(name) for name in model_names} - {""}
    if len(distinct_names) < len(model_names):
        raise UdcsitError(
            f"with save_to, model names must be non-empty and differ in more than case; got {model_names}"
        )
    return {name: root / get_file_stem(name) if use_subdirectories else root for name in model_names}


def _gather_results(local_results: list[PairResult], world_size: int) -> list[PairResult]:
    """Return the results of all ranks in row order."""
    results_by_rank: list[Any] = [None] * world_size
    torch.distributed.all_gather_object(results_by_rank, local_results)
    return sorted(chain.from_iterable(results_by_rank), key=lambda result: result.row)
