"""The `metrics` argument of `evaluate`: its validation, and the computation of a custom metric."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from udcsit_datasets.errors import UdcsitError, resolve_choice, validate_choice
from udcsit_datasets.format.encoding import Encoding
from udcsit_datasets.image.visualization import to_rgb
from udcsit_datasets.scoring.backend import Array
from udcsit_datasets.scoring.pair import METRIC_NAMES, REGION_TITLES

from .eval_mode import get_module, use_eval_mode

type Measure = Callable[[Tensor, Tensor], Any]
type CustomMetrics = Mapping[str, Metric | Measure]

_RESERVED_METRIC_NAMES = ("psnr", "ssim", *REGION_TITLES)


@dataclass(frozen=True)
class Metric:
    """A custom metric for the `metrics` argument of `evaluate`. A plain function there is computed on the planes.

    Args:
        function: A function of the prediction and the GT, each (1, C, H, W) in 0..1, that returns a scalar. The
            arguments are on its device if it is a module, and otherwise on the model's.
        on: "planes" passes the frames in the model's format. "rgb" passes three channels of the same size, with the
            pair's white balance and gamma applied, as the built-in LPIPS receives them.
        better: Whether a "higher" or a "lower" value is better. The default follows the function's `higher_is_better`
            attribute, which torchmetrics sets. If neither is set, the table reports the fraction of pairs on which a
            model's value is higher.

    Raises:
        UdcsitError: If `on` or `better` is not one of those values.

    Example:
        >>> mae = Metric(torch.nn.functional.l1_loss, on="rgb", better="lower")
        >>> evaluate(None, "udcsit", metrics={"mae": mae}, progress=False).mean("mae") > 0
        True
    """

    function: Measure
    _: KW_ONLY
    on: Literal["planes", "rgb"] = "planes"
    better: Literal["higher", "lower"] | None = None

    def __post_init__(self) -> None:
        validate_choice("on", self.on, ("planes", "rgb"))
        validate_choice("better", self.better, ("higher", "lower", None))


def parse_metrics(metrics: Any) -> tuple[bool, dict[str, Metric]]:
    """Return whether the `metrics` argument requests the built-in LPIPS, and its custom metrics by name."""
    if metrics is None:
        return False, {}
    entries = metrics if isinstance(metrics, list | tuple) else [metrics]
    builtin_names = set()
    custom_metrics: dict[str, Metric] = {}
    for entry in entries:
        if isinstance(entry, str):
            builtin_names.add(resolve_choice("metrics", entry, METRIC_NAMES))
        elif hasattr(entry, "items"):  # torchmetrics' `MetricCollection` is not a `Mapping`.
            custom_metrics |= _normalize_metrics(entry)
        else:
            raise UdcsitError(
                '`metrics` must be a dict by name, such as {"l1": l1_loss}, or a list such as ["lpips"]; '
                f"got type {type(entry).__name__}"
            )
    if "lpips" in builtin_names & custom_metrics.keys():
        raise UdcsitError('`metrics` has both the built-in "lpips" and a custom metric of that name; rename the latter')
    return "lpips" in builtin_names, custom_metrics


def _normalize_metrics(metrics: CustomMetrics) -> dict[str, Metric]:
    """Validate `metrics`, and return each as a `Metric` whose `better` defaults to its `higher_is_better`."""
    normalized_metrics = {}
    for name, value in metrics.items():
        metric = value if isinstance(value, Metric) else Metric(value)
        if not name or name in _RESERVED_METRIC_NAMES:
            raise UdcsitError(f"metrics[{name!r}] has an empty name or that of a built-in metric; rename it")
        if isinstance(metric.function, type):
            raise UdcsitError(f"metrics[{name!r}] must be an instance, such as {metric.function.__name__}()")
        if not callable(metric.function):
            raise UdcsitError(f"metrics[{name!r}] must be a function; got type {type(metric.function).__name__}")
        higher_is_better = getattr(metric.function, "higher_is_better", None)
        if metric.better is None and higher_is_better is not None:
            metric = replace(metric, better="higher" if higher_is_better else "lower")
        normalized_metrics[name] = metric
    return normalized_metrics


def compute_metric(name: str, metric: Metric, prediction: Array, gt: Array, encoding: Encoding) -> float:
    """Compute a custom metric for one pair, on the metric's own device if it has one and otherwise on the frames'."""
    device = prediction.device
    module = get_module(metric.function)
    if module is not None:
        parameter = next(module.parameters(), None)
        device = getattr(module, "device", device) if parameter is None else parameter.device
    frames = [torch.as_tensor(frame, device=device)[None].clamp(0, 1) for frame in (prediction, gt)]
    if metric.on == "rgb":
        frames = [to_rgb(frame, encoding.white_balance, encoding.gamma) for frame in frames]
    with use_eval_mode(metric.function):
        value = metric.function(*frames)
    if not isinstance(value, Tensor):
        value = torch.as_tensor(value, dtype=torch.float64, device="cpu")
    if value.numel() != 1:
        raise UdcsitError(f"metrics[{name!r}] must return a scalar; got the shape {tuple(value.shape)}")
    return float(value.item())
