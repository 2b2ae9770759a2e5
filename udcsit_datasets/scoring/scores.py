"""Per-pair scores, their means by label, and the differences between models."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ..errors import UdcsitError, resolve_choice, validate_choice
from ..format.manifest import Subset
from ..format.provenance import Provenance, collect_credits, collect_subsets, compute_split_digest
from ..io.pair_table import PairTable
from ..labels import LABEL_GROUPS, LabelIndices, match_labels
from . import reports
from .bootstrap import Estimate, assign_scene_indices, estimate_means
from .lpips import NETWORK_NAME
from .pair import REGION_METRICS, REGION_TITLES
from .reports import ALL_GROUP, UNKNOWN_SOURCE

_SEEN_GROUP = "Seen scenes"
_UNSEEN_GROUP = "Unseen scenes"


@dataclass(frozen=True, repr=False)
class Scores:
    """The result of `evaluate`. Printing it shows the table of means.

    Attributes:
        ids: The ids of the scored pairs.
        labels: For each label, the pairs' label indices.
        scenes: Each pair's scene, or None if it is unknown.
        per_pair: `per_pair[model][metric]` has a value for each of `ids`. It is NaN if the pair's region is empty.
        protocol: The name of the scoring protocol.
        revision: The dataset's revision, or "unknown" unless the pairs were exactly one unchanged split of it.
        split: The name of that split, or "unknown" likewise.
        subsets: If the dataset is a subset of another, the records of that selection.
        unseen_scenes: The scenes that are not in the training split, or None if that is unknown.
        lower_is_better: For LPIPS and each custom metric, whether lower values are better, or None if that is unknown.
        maps_versions: The distinct versions of the pairs' flare maps. It is empty if they are unknown.
        self_ensemble_models: The names of the models whose predictions are self-ensembles.
        lpips_network: The network of the built-in "lpips", or None if that metric is absent or is a custom one.
        is_simulated: Whether any pair's credit says that its input is simulated, or None if that is unknown.
        frame_shape: The (C, H, W) shape of the frames, or None if it is unknown or they differ in it.
        content_digest: A digest of the pairs' ids, pixels, levels and labels, or "" if they are unknown.

    Example:
        >>> scores = evaluate(Restorer(), "udcsit", split="validation", progress=False)
        >>> scores.mean("psnr", "All") == scores.psnr
        True
    """

    ids: list[str]
    labels: LabelIndices
    scenes: Sequence[str | None]
    per_pair: dict[str, dict[str, np.ndarray]]
    protocol: str
    revision: str = UNKNOWN_SOURCE
    split: str = UNKNOWN_SOURCE
    subsets: Sequence[Subset] = ()
    unseen_scenes: Sequence[str] | None = None
    lower_is_better: Mapping[str, bool | None] = field(default_factory=dict)
    maps_versions: Sequence[int] = ()
    self_ensemble_models: Sequence[str] = ()
    lpips_network: str | None = None
    is_simulated: bool | None = None
    frame_shape: tuple[int, ...] | None = None
    content_digest: str = ""

    @classmethod
    def from_rows(
        cls,
        pairs: PairTable,
        rows: Sequence[Mapping[str, Mapping[str, float]]],
        protocol: str,
        sources: Sequence[Provenance],
        split: str | None,
        lower_is_better: Mapping[str, bool | None] | None = None,
        self_ensemble_models: Sequence[str] = (),
        has_builtin_lpips: bool = False,
    ) -> "Scores":
        """Create scores from `rows[row][model][metric]`. `split` is None unless `pairs` is exactly that split."""
        per_pair = {}
        for model, metrics in rows[0].items():
            per_pair[model] = {metric: np.array([row[model][metric] for row in rows]) for metric in metrics}
        has_one_revision = len({source.revision for source in sources}) == 1
        builtin_directions = {"lpips": True} if has_builtin_lpips else {}
        return cls(
            ids=pairs.ids,
            labels=pairs.labels,
            scenes=pairs.scenes,
            per_pair=per_pair,
            protocol=protocol,
            revision=sources[0].revision if split else UNKNOWN_SOURCE,
            split=split or UNKNOWN_SOURCE,
            subsets=collect_subsets(sources),
            unseen_scenes=sources[0].unseen_scenes if has_one_revision else None,
            lower_is_better={**builtin_directions, **(lower_is_better or {})},
            maps_versions=sorted({source.maps_version for source in sources}),
            self_ensemble_models=self_ensemble_models,
            lpips_network=NETWORK_NAME if has_builtin_lpips else None,
            is_simulated=any(credit.simulated for credit in collect_credits(sources)) if sources else None,
            frame_shape=pairs.shapes[0] if len(set(pairs.shapes)) == 1 else None,
            content_digest=compute_split_digest(pairs.table),
        )

    @property
    def maps_version(self) -> int | None:
        """The version of the flare maps that define the regions, or None if it is unknown or the pairs differ in it."""
        return self.maps_versions[0] if len(self.maps_versions) == 1 else None

    @property
    def psnr(self) -> float:
        """The first model's mean PSNR over all pairs, in dB."""
        return self.mean("psnr")

    @property
    def ssim(self) -> float:
        """The first model's mean SSIM over all pairs."""
        return self.mean("ssim")

    def mean(self, metric: str = "psnr", group: str = ALL_GROUP, column: str | None = None) -> float:
        """Return the mean of one metric over one group of pairs.

        Args:
            metric: "psnr", "ssim", "lpips", a custom metric, or a region's, such as "psnr_in_flare".
            group: The title of a row of the table, such as "Night", "Unseen scenes" or "Inside flare". Case is
                ignored.
            column: The model's name. The default is the first model.

        Returns:
            The mean, or NaN if the group has no pairs.

        Raises:
            UdcsitError: If an argument is not valid, or the pairs have no GT.
        """
        if not self.metrics:
            raise UdcsitError("these pairs have no GT, so they have no scores")
        model = column or self._first_model
        validate_choice("column", model, self.per_pair)
        metric = resolve_choice("metric", metric, self.metrics)
        regions = [title for title, region_metric in REGION_METRICS.items() if region_metric in self.metrics]
        group = resolve_choice("group", group, [ALL_GROUP, *LABEL_GROUPS, _SEEN_GROUP, _UNSEEN_GROUP, *regions])
        if group in regions:
            if metric != "psnr":
                raise UdcsitError(f"metric={metric!r} is not valid for group={group!r}; a region has only psnr")
            return self.mean(REGION_METRICS[group], ALL_GROUP, model)
        if group not in self.summary[model]:
            return math.nan
        return self.summary[model][group][metric]["mean"]

    @property
    def metrics(self) -> list[str]:
        """The names of all metrics. The list is empty if the pairs have no GT."""
        return list(self.per_pair[self._first_model])

    @cached_property
    def summary(self) -> dict[str, dict[str, dict[str, Estimate]]]:
        """By model, group and metric: the `count` of pairs, their `mean`, and its 95% `interval`.

        Each model but the first also has its `difference` from the first. That has the same three keys, and the
        fractions of pairs on which the model is `higher`, is `lower`, and has `won`.
        """
        summary: dict[str, dict[str, dict[str, Estimate]]] = {model: {} for model in self.per_pair}
        if not self.metrics:
            return summary
        series = self._collect_series()
        scene_indices = assign_scene_indices(self.scenes, self.ids)
        for group, is_member in self.group_masks.items():
            group_series = {key: values[is_member] for key, values in series.items()}
            for key, estimate in estimate_means(group_series, scene_indices[is_member]).items():
                model, metric, is_difference = key
                estimates = summary[model].setdefault(group, {})
                if is_difference:
                    estimates[metric]["difference"] = estimate | self._compute_win_fractions(metric, group_series[key])
                else:
                    estimates[metric] = estimate
        return summary

    @property
    def exact_pairs(self) -> list[str]:
        """The ids that the PSNR means omit, because a prediction equals the GT and so has an infinite PSNR."""
        return [self.ids[row] for row in np.flatnonzero(self.omission_masks.get("psnr", False))]

    @cached_property
    def omission_masks(self) -> dict[str, np.ndarray]:
        """By metric, the mask of the pairs that every model's mean omits because one model's score is infinite.

        A model that is exact on every pair causes no omission, so its mean is infinite.
        """
        masks = {metric: np.zeros(len(self.ids), bool) for metric in self.metrics}
        for model_scores in self.per_pair.values():
            for metric, values in model_scores.items():
                full_frame_values = model_scores["psnr"] if metric in REGION_TITLES else values
                if np.isfinite(full_frame_values).any():
                    masks[metric] |= np.isinf(values)
        return masks

    def to_json(self) -> str:
        """Return the `summary` and each pair's scores as JSON, with what was scored and how."""
        return reports.format_json(self)

    def to_csv(self) -> str:
        """Return the labels and scores as CSV, with one line for each model and pair."""
        return reports.format_csv(self)

    def to_markdown(self) -> str:
        """Return the table of means as Markdown."""
        return reports.format_markdown(self)

    def to_latex(self) -> str:
        """Return the table of means as a LaTeX `tabular`."""
        return reports.format_latex(self)

    def __repr__(self) -> str:
        return reports.format_text(self)

    @property
    def _first_model(self) -> str:
        return next(iter(self.per_pair))

    def _collect_series(self) -> dict[tuple[str, str, bool], np.ndarray]:
        """Return per-pair values by (model, metric, is_difference): the scores, then the differences from the first."""
        scores = {}
        for model, model_scores in self.per_pair.items():
            for metric, values in model_scores.items():
                scores[model, metric, False] = np.where(self.omission_masks[metric], math.nan, values)
        differences = {}
        with np.errstate(invalid="ignore"):
            for (model, metric, _), values in scores.items():
                if model != self._first_model:
                    differences[model, metric, True] = values - scores[self._first_model, metric, False]
        return scores | differences

    @cached_property
    def group_masks(self) -> dict[str, np.ndarray]:
        """The mask of the pairs in each group that is not empty."""
        conditions = {ALL_GROUP: {}, **LABEL_GROUPS}
        masks = {group: match_labels(self.labels, where) for group, where in conditions.items()}
        if self.unseen_scenes is not None:
            unseen_scenes = set(self.unseen_scenes)
            masks[_SEEN_GROUP] = np.array([scene is not None and scene not in unseen_scenes for scene in self.scenes])
            masks[_UNSEEN_GROUP] = np.array([scene in unseen_scenes for scene in self.scenes])
        return {group: mask for group, mask in masks.items() if mask.any()}

    def _compute_win_fractions(self, metric: str, differences: np.ndarray) -> dict[str, float | None]:
        """Return the fractions `higher`, `lower` and `won`. The last is None if `metric` has no better direction."""
        pair_count = np.count_nonzero(~np.isnan(differences))
        higher = lower = math.nan
        if pair_count:
            higher = float(np.count_nonzero(differences > 0) / pair_count)
            lower = float(np.count_nonzero(differences < 0) / pair_count)
        lower_is_better = self.lower_is_better.get(metric, False)
        won = None
        if lower_is_better is not None:
            won = lower if lower_is_better else higher
        return {"higher": higher, "lower": lower, "won": won}
