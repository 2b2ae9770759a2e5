"""Formatting of `Scores` as plain text, Markdown, LaTeX, JSON and CSV."""

import csv
import io
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..errors import format_truncated_list
from ..io.markup import (
    collapse_whitespace,
    escape_latex,
    escape_markdown,
    escape_spreadsheet_text,
    format_text_table,
    to_strict_json,
)
from ..labels import LABELS, get_label_value
from .bootstrap import Estimate
from .pair import METRIC_NAMES, REGION_TITLES

if TYPE_CHECKING:
    from .scores import Scores

ALL_GROUP = "All"
UNKNOWN_SOURCE = "unknown"
"""The revision and the split of scores whose pairs are not exactly one unchanged split."""

type _Table = list[list[str]]


class _RowSpec(NamedTuple):
    """One row of the tables. `metrics` has the metric of each column, or "" to leave that column empty."""

    title: str
    group: str
    metrics: list[str]
    pair_count: int


def format_text(scores: "Scores") -> str:
    """Return the tables and their caption as aligned plain text."""
    tables = map(format_text_table, _create_tables(scores))
    return "\n\n".join([*tables, _format_caption(scores)])


def format_markdown(scores: "Scores") -> str:
    """Return the tables and their caption as Markdown."""
    tables = map(_format_markdown_table, _create_tables(scores))
    return "\n\n".join([*tables, _format_caption(scores, escape_markdown)])


def format_latex(scores: "Scores") -> str:
    """Return the caption as a LaTeX comment, followed by a `tabular` for each table."""
    caption = collapse_whitespace(_format_caption(scores))
    tables = map(_format_latex_table, _create_tables(scores))
    return f"% {caption}\n" + "\n\n".join(tables)


def format_json(scores: "Scores") -> str:
    """Return `scores.summary` and its metadata as JSON."""
    content: dict[str, Any] = {"revision": scores.revision, "split": scores.split, "protocol": scores.protocol}
    content["maps_version"] = scores.maps_version
    content["self_ensemble"] = bool(scores.self_ensemble_models)
    if scores.self_ensemble_models:
        content["self_ensemble_models"] = list(scores.self_ensemble_models)
    if scores.lpips_network:
        content["lpips_network"] = scores.lpips_network
    if scores.subsets:
        content["subsets"] = [str(subset) for subset in scores.subsets]
    if scores.exact_pairs:
        content["exact_pairs"] = scores.exact_pairs
    content["simulated"] = scores.is_simulated
    content["frame_shape"] = scores.frame_shape
    content["content_digest"] = scores.content_digest
    content["scores"] = scores.summary
    content["pairs"] = _serialize_pairs(scores)
    return to_strict_json(content)


def _serialize_pairs(scores: "Scores") -> dict[str, Any]:
    """Return the `pairs` item of the scores JSON, which `runs.PairScores` reads."""
    return {
        "ids": scores.ids,
        "scenes": list(scores.scenes),
        "groups": {group: np.flatnonzero(mask).tolist() for group, mask in scores.group_masks.items()},
        "scores": {
            model: {metric: values.tolist() for metric, values in model_scores.items()}
            for model, model_scores in scores.per_pair.items()
        },
        "lower_is_better": dict(scores.lower_is_better),
    }


def format_csv(scores: "Scores") -> str:
    """Return one CSV line for each model and pair, with its labels, scores and metadata."""
    metadata = {"split": scores.split, "protocol": scores.protocol, "revision": scores.revision}
    if scores.subsets:
        metadata["subset"] = " ".join(map(str, scores.subsets))
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    metric_names = map(escape_spreadsheet_text, scores.metrics)
    writer.writerow(["predictions", "id", *LABELS, *metric_names, *metadata, "scene", "maps_version", "self_ensemble"])
    for model, model_scores in scores.per_pair.items():
        settings = [scores.maps_version, model in scores.self_ensemble_models]
        for row, pair_id in enumerate(scores.ids):
            names = [escape_spreadsheet_text(model), escape_spreadsheet_text(pair_id)]
            labels = [get_label_value(label, scores.labels[label][row]) for label in LABELS]
            numbers = ["" if math.isnan(values[row]) else f"{values[row]:.6f}" for values in model_scores.values()]
            scene = escape_spreadsheet_text(scores.scenes[row] or "")
            writer.writerow([*names, *labels, *numbers, *metadata.values(), scene, *settings])
    return output.getvalue()


def _format_markdown_table(table: _Table) -> str:
    header, *rows = table
    alignments = ["---", *("---:" for _ in header[1:])]
    lines = [list(map(escape_markdown, header)), alignments, *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _format_latex_table(table: _Table) -> str:
    alignments = "l" + "r" * (len(table[0]) - 1)
    header, *rows = [" & ".join(map(escape_latex, line)) + r" \\" for line in table]
    begin = r"\begin{tabular}{" + alignments + "}"
    return "\n".join([begin, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}"])


def _create_tables(scores: "Scores") -> list[_Table]:
    """Return the table of means, and then a table of differences for each model but the first."""
    if not scores.metrics:
        return []
    metrics = [metric for metric in scores.metrics if metric not in REGION_TITLES]
    row_specs = _list_row_specs(scores, metrics)
    tables = [_create_mean_table(scores, metrics, row_specs)]
    for model in list(scores.per_pair)[1:]:
        tables.append(_create_difference_table(scores, model, metrics, row_specs))
    return tables


def _list_row_specs(scores: "Scores", metrics: list[str]) -> list[_RowSpec]:
    """Return a row for each group, and then one for each region that is not empty, which fills only the PSNR column."""
    first_summary = next(iter(scores.summary.values()))
    row_specs = []
    for group, estimates in first_summary.items():
        pair_count = max(estimates[metric]["count"] for metric in metrics)
        row_specs.append(_RowSpec(group, group, metrics, pair_count))
    empty_columns = [""] * (len(metrics) - 1)
    for region_metric, title in REGION_TITLES.items():
        estimate = first_summary[ALL_GROUP].get(region_metric)
        if estimate and estimate["count"]:
            row_specs.append(_RowSpec(title, ALL_GROUP, [region_metric, *empty_columns], estimate["count"]))
    return row_specs


def _create_mean_table(scores: "Scores", metrics: list[str], row_specs: list[_RowSpec]) -> _Table:
    column_titles = [f"{model} {format_metric_title(metric)}" for model in scores.summary for metric in metrics]
    table = [["", "Pairs", *column_titles]]
    for spec in row_specs:
        row = [spec.title, str(spec.pair_count)]
        for model_summary in scores.summary.values():
            estimates = model_summary[spec.group]
            row += [_format_estimate(estimates.get(metric, {}), metric) for metric in spec.metrics]
        table.append(row)
    return table


def _create_difference_table(scores: "Scores", model: str, metrics: list[str], row_specs: list[_RowSpec]) -> _Table:
    first_model = next(iter(scores.per_pair))
    header = [f"{model} minus {first_model}", "Pairs"]
    for metric in metrics:
        has_direction = scores.lower_is_better.get(metric, False) is not None
        header += [format_metric_title(metric), "won" if has_direction else "higher"]
    table = [header]
    for spec in row_specs:
        row = [spec.title, str(spec.pair_count)]
        estimates = scores.summary[model][spec.group]
        for metric in spec.metrics:
            row += _format_difference(estimates.get(metric, {}), metric)
        table.append(row)
    return table


def get_decimal_count(metric: str) -> int:
    """Return the number of decimals with which `metric` is printed and ranked."""
    return 2 if metric == "psnr" or metric in REGION_TITLES else 4


def format_metric_title(metric: str) -> str:
    """Return the name of `metric` for a header or a note."""
    if metric in REGION_TITLES:
        return f"PSNR {REGION_TITLES[metric].lower()}"
    return metric.upper() if metric in METRIC_NAMES else metric


def format_source(revision: str, split: str) -> str:
    """Return the start of the sentence that states which pairs were scored."""
    if revision == UNKNOWN_SOURCE:
        return "Not a complete, unchanged split of a known revision"
    return f"Revision {revision}, split {split}"


def _format_difference(estimate: Estimate, metric: str) -> list[str]:
    """Return the signed difference from the first model, and the percentage of pairs won or else higher."""
    difference = estimate.get("difference")
    if not difference or not difference["count"]:
        return ["", ""]
    fraction = difference["higher"] if difference["won"] is None else difference["won"]
    return [_format_estimate(difference, metric, sign="+"), f"{fraction:.0%}"]


def _format_estimate(estimate: Estimate, metric: str, sign: str = "") -> str:
    """Return "mean (low, high)", only the mean if there is no interval, or "" if there are no pairs."""
    if not estimate.get("count"):
        return ""
    format_spec = f"{sign}z.{get_decimal_count(metric)}f"
    mean = format(estimate["mean"], format_spec)
    if not estimate["interval"]:
        return mean
    low, high = estimate["interval"]
    return f"{mean} ({low:{format_spec}}, {high:{format_spec}})"


def _format_caption(scores: "Scores", escape: Callable[[str], str] = str) -> str:
    """Return the sentences that state what was scored and how. `escape` is applied to user-provided text."""
    if not scores.metrics:
        return f"These {len(scores.ids)} pairs have no GT, so their predictions were saved and not scored."
    sentences = [f"{format_source(scores.revision, scores.split)}, protocol {scores.protocol}."]
    sentences += [escape(collapse_whitespace(str(subset))) for subset in scores.subsets]
    if REGION_TITLES.keys() & scores.metrics:
        sentences.append(_describe_maps_versions(scores.maps_versions))
    if scores.self_ensemble_models:
        sentences.append(f"Self-ensemble of eight symmetries: {escape(', '.join(scores.self_ensemble_models))}.")
    if scores.lpips_network:
        sentences.append(f"LPIPS uses {scores.lpips_network}, and lower is better.")

    resampling_unit = "scenes" if any(scores.scenes) else "pairs"
    pairing = ", paired for the differences" if len(scores.per_pair) > 1 else ""
    sentences.append(f"Means over pairs, with 95 percent bootstrap intervals over {resampling_unit}{pairing}.")

    if exact_ids := scores.exact_pairs:
        sentences.append(
            f"PSNR omits {escape(format_truncated_list(exact_ids))}, where it is infinite: a frame equals its GT."
        )
    if region_ids := _find_pairs_with_exact_regions(scores):
        sentences.append(f"Some regions omit {escape(format_truncated_list(region_ids))}, where PSNR is infinite.")
    return " ".join(sentences)


def _describe_maps_versions(versions: Sequence[int]) -> str:
    if not versions:
        return "Flare maps of an unknown version."
    if len(versions) == 1:
        return f"Flare maps version {versions[0]}."
    return f"Flare maps of mixed versions ({format_truncated_list(versions)}), so the regions are not comparable."


def _find_pairs_with_exact_regions(scores: "Scores") -> list[str]:
    """Return the ids that the mean of some region omits, apart from `scores.exact_pairs`."""
    is_omitted = np.zeros(len(scores.ids), bool)
    for metric, mask in scores.omission_masks.items():
        if metric in REGION_TITLES:
            is_omitted |= mask
    exact_ids = set(scores.exact_pairs)
    return [scores.ids[row] for row in np.flatnonzero(is_omitted) if scores.ids[row] not in exact_ids]
