"""The numbers in a table of methods: means over seeds, paired differences, published scores and the best of each."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..errors import UdcsitError, format_truncated_list, validate_choice
from . import published as paper
from .differences import estimate_difference
from .pair import PROTOCOLS, REGION_TITLES
from .reports import UNKNOWN_SOURCE, format_metric_title, format_source, get_decimal_count
from .runs import EvaluationKey, Run
from .score_table import ScoreTable, TableEntry, format_maps_version
from .scores import Scores
from .table_columns import Quantity, assign_dataset_titles, get_maps_version, select_quantities

type RunsByName = Mapping[str, Sequence[Run]]


def create_table(
    runs_by_method: RunsByName,
    *,
    metrics: Sequence[str] | None,
    groups: Sequence[str],
    baseline: str | None,
    published: bool,
    runs_by_dataset: RunsByName,
    transpose: bool,
) -> ScoreTable:
    """Return the table of `runs_by_method`. `udcsit_builder.table` documents the arguments and the errors."""
    if baseline is not None:
        validate_choice("baseline", baseline, runs_by_method)
    runs = [run for method_runs in runs_by_method.values() for run in method_runs]
    if not runs:
        if not published:
            raise UdcsitError("no runs were given; pass scores JSON files, as in ours='runs/ours-*.json'")
        return _create_paper_table(metrics, groups, transpose)
    if published:
        for run in runs:
            paper.validate_official_test_split(run)

    available = [Quantity(group, metric) for run in runs for group, means in run.means.items() for metric in means]
    quantities = select_quantities(available, groups, metrics)
    titles = assign_dataset_titles((run.key for run in runs), runs_by_dataset)
    blocks = [_Block(key, title, runs_by_method, baseline) for key, title in titles.items()]
    entries = []
    for block in blocks:
        for quantity in quantities:
            published_entries = list(_generate_published_entries(blocks, block, quantity)) if published else []
            for column in block.compute_columns(quantity):
                entries += block.mark_best(column + published_entries)
    if not entries:
        raise UdcsitError("no pair is in the selected groups; pass other groups")

    notes = [note for block in blocks for note in block.generate_notes(entries)]
    notes += _generate_method_notes(runs_by_method, entries, baseline)
    if published:
        notes.append(_format_published_note(entries) + " Those of another protocol than the runs' are not ranked.")
    is_matrix = len(runs_by_dataset) > 1 and set(runs_by_method) <= set(runs_by_dataset)
    return ScoreTable(entries, notes, list(runs_by_method), "Trained on" if is_matrix else "Method", transpose)


class _Block:
    """The runs that have one `EvaluationKey`, and so may share columns."""

    def __init__(self, key: EvaluationKey, title: str, runs_by_method: RunsByName, baseline: str | None) -> None:
        self.key = key
        self.title = title
        self._baseline = baseline
        self._runs_by_method = {
            method: _remove_duplicates([run for run in runs if run.key == key])
            for method, runs in runs_by_method.items()
        }
        self._runs = [run for runs in self._runs_by_method.values() for run in runs]
        self._duplicate_counts = {
            method: sum(run.key == key for run in runs) - len(self._runs_by_method[method])
            for method, runs in runs_by_method.items()
        }
        runs_without_pairs = [run for run in self._runs if run.file.pairs is None]
        if runs_without_pairs and baseline is not None:
            raise UdcsitError(
                f"{runs_without_pairs[0].source} has no per-pair scores, because an earlier version wrote it; "
                "score the run again, or omit --baseline"
            )
        self._pairs = None if runs_without_pairs else self._runs[0].file.pairs
        self._validate_same_pairs()
        self._omission_masks = self._compute_omission_masks()

    def compute_columns(self, quantity: Quantity) -> Iterator[list[TableEntry]]:
        """Yield the entries of `quantity`, as one list for each version of the maps that it depends on."""
        if quantity.metric == "lpips":
            self._validate_same_lpips_network()
        runs_by_version: dict[int | None, dict[str, list[Run]]] = defaultdict(lambda: defaultdict(list))
        for method, runs in self._runs_by_method.items():
            for run in runs:
                saved_mean = run.means.get(quantity.group, {}).get(quantity.metric)
                if saved_mean and saved_mean.count:
                    runs_by_version[get_maps_version(run, quantity.metric)][method].append(run)
        for runs_by_method in runs_by_version.values():
            if self._pairs:
                yield list(self._compute_entries(quantity, runs_by_method))
            else:
                yield list(self._read_entries(quantity, runs_by_method))

    def mark_best(self, column: list[TableEntry]) -> list[TableEntry]:
        """Set `is_best` on the entries whose printed mean is the best, if there are at least two to rank."""
        ranked_entries = [entry for entry in column if _is_same_protocol(entry.protocol, self.key.protocol)]
        if len(ranked_entries) < 2:
            return column
        metric = column[0].metric
        directions = {run.get_lower_is_better(metric) for run in self._runs} - {None}
        if len(directions) != 1:
            return column
        means = {entry: round(entry.mean, get_decimal_count(metric)) for entry in ranked_entries}
        best_mean = min(means.values()) if directions == {True} else max(means.values())
        return [replace(entry, is_best=means.get(entry) == best_mean) for entry in column]

    def generate_notes(self, entries: Sequence[TableEntry]) -> Iterator[str]:
        """Yield the sentences that state what was scored, and what the block's means omit."""
        pair_set = self.key.pair_set
        source = format_source(pair_set.revision, pair_set.split)
        sentences = [f"{source}, {pair_set.pair_count} pairs, protocol {self.key.protocol}."]
        if pair_set.revision == UNKNOWN_SOURCE and len(self._runs) > 1 and not self._runs[0].file.content_digest:
            sentences.append("The runs have the same ids, but no digest shows that they have the same pixels.")
        sentences += self._runs[0].file.subsets
        own_entries = [entry for entry in entries if entry.dataset == self.title and entry.run_count]
        if versions := dict.fromkeys(entry.maps_version for entry in own_entries if entry.metric in REGION_TITLES):
            sentences.append(f"Regions are from {' and '.join(map(format_maps_version, versions))}.")
        if omitted_ids := self._find_omitted_ids({entry.metric for entry in own_entries}):
            sentences.append(f"Means omit {format_truncated_list(omitted_ids)} where any run's score is infinite.")
        if self._baseline is not None and not self._runs_by_method[self._baseline]:
            sentences.append(f"{self._baseline} was not scored here, so there are no differences.")
        for method, duplicate_count in self._duplicate_counts.items():
            if duplicate_count:
                sentences.append(f"Runs of {method} with identical scores count once.")
        partial_counts = {
            f"{format_metric_title(entry.metric)} of {entry.method} is from {entry.run_count} of {run_count} runs."
            for entry in own_entries
            if entry.run_count != (run_count := len(self._runs_by_method[entry.method]))
        }
        prefix = f"{self.title}: " if self.title else ""
        yield prefix + " ".join([*sentences, *sorted(partial_counts)])

    def _validate_same_pairs(self) -> None:
        """Raise UdcsitError if the runs have one revision and split, but their means would be over different pairs."""
        first_run, *other_runs = self._runs
        for run in other_runs:
            if self._pairs and run.file.pairs and run.file.pairs.sorted_ids != self._pairs.sorted_ids:
                raise UdcsitError(
                    f"{first_run.source} and {run.source} name the same revision and split, but have different ids; "
                    "score them again"
                )

    def _validate_same_lpips_network(self) -> None:
        """Raise UdcsitError if the runs' "lpips" is not one metric, as when only some have the built-in one."""
        run_by_network = {run.file.lpips_network: run for run in self._runs if "lpips" in run.metrics}
        if len(run_by_network) > 1:
            sources = [f"{run.source} ({network or 'a custom metric'})" for network, run in run_by_network.items()]
            raise UdcsitError(
                f"{' and '.join(sources)} compute LPIPS differently; score them with the same metric, "
                "or pass --metric psnr,ssim"
            )

    def _compute_omission_masks(self) -> dict[str, np.ndarray]:
        """Return `Scores.omission_masks` as if one call had scored all the runs, so that they omit the same pairs."""
        if not self._pairs:
            return {}
        missing_values = np.full(len(self._pairs.ids), math.nan)
        defaults = {metric: missing_values for run in self._runs for metric in run.metrics}
        per_pair = {str(index): defaults | run.pair_values for index, run in enumerate(self._runs)}
        return Scores(self._pairs.sorted_ids, {}, (), per_pair, self.key.protocol).omission_masks

    def _find_omitted_ids(self, metrics: set[str]) -> list[str]:
        if not self._pairs:
            return self._runs[0].file.exact_pairs if "psnr" in metrics else []
        is_omitted = np.any([self._omission_masks[metric] for metric in metrics], axis=0)
        return [self._pairs.sorted_ids[row] for row in np.flatnonzero(is_omitted)]

    def _compute_entries(self, quantity: Quantity, runs_by_method: RunsByName) -> Iterator[TableEntry]:
        """Yield each method's entry, over the pairs of the group for which every run has a value."""
        assert self._pairs
        values_by_method = {
            method: np.stack([run.pair_values[quantity.metric] for run in runs])
            for method, runs in runs_by_method.items()
        }
        is_selected = self._pairs.compute_group_mask(quantity.group) & ~self._omission_masks[quantity.metric]
        is_selected &= ~np.isnan(np.vstack(list(values_by_method.values()))).any(axis=0)
        if not is_selected.any():
            return
        values_by_method = {method: values[:, is_selected] for method, values in values_by_method.items()}
        finite_methods = {method for method, values in values_by_method.items() if np.isfinite(values).all()}
        for method, values in values_by_method.items():
            run = runs_by_method[method][0]
            entry = self._create_entry(method, quantity, run, values.mean(axis=1), values.shape[1])
            if self._baseline in finite_methods and method in finite_methods and method != self._baseline:
                baseline_values = values_by_method[self._baseline]
                difference = estimate_difference(values, baseline_values, self._pairs.scene_indices[is_selected])
                entry = replace(entry, difference=difference.mean, interval=difference.interval)
            yield entry

    def _read_entries(self, quantity: Quantity, runs_by_method: RunsByName) -> Iterator[TableEntry]:
        """Yield each method's entry from the saved means, which is all that a file without per-pair scores has."""
        first_run = next(iter(runs_by_method.values()))[0]
        pair_count = first_run.means[quantity.group][quantity.metric].count
        for method, runs in runs_by_method.items():
            saved_means = [run.means[quantity.group][quantity.metric] for run in runs]
            for run, saved_mean in zip(runs, saved_means, strict=True):
                omits_other_pairs = quantity.metric == "psnr" and run.file.exact_pairs != first_run.file.exact_pairs
                if saved_mean.count != pair_count or omits_other_pairs:
                    raise UdcsitError(
                        f"{first_run.source} and {run.source} have their mean {quantity.metric} over different pairs, "
                        "and a file of an earlier version has no per-pair scores; score the runs again"
                    )
            run_means = np.array([saved_mean.mean for saved_mean in saved_means])
            yield self._create_entry(method, quantity, runs[0], run_means, pair_count)

    def _create_entry(
        self, method: str, quantity: Quantity, run: Run, run_means: np.ndarray, pair_count: int
    ) -> TableEntry:
        has_deviation = len(run_means) > 1 and np.isfinite(run_means).all()
        return TableEntry(
            method=method,
            dataset=self.title,
            group=quantity.group,
            metric=quantity.metric,
            mean=float(run_means.mean()),
            std=float(run_means.std(ddof=1)) if has_deviation else None,
            run_count=len(run_means),
            pair_count=pair_count,
            revision=run.file.revision,
            split=run.file.split,
            protocol=run.file.protocol,
            maps_version=get_maps_version(run, quantity.metric),
            self_ensemble=run.is_self_ensemble,
        )


def _remove_duplicates(runs: Sequence[Run]) -> list[Run]:
    """Return the distinct runs. A copy, even with more metrics, is not another seed and would narrow the intervals."""
    distinct_runs: list[Run] = []
    for run in sorted(runs, key=lambda run: len(run.metrics), reverse=True):
        if not any(_is_copy(run, other_run) for other_run in distinct_runs):
            distinct_runs.append(run)
    return distinct_runs


def _is_copy(run: Run, original: Run) -> bool:
    """Return whether `original` has each of the means of `run`."""
    return run.file.maps_version == original.file.maps_version and all(
        not mean.count or mean == original.means.get(group, {}).get(metric)
        for group, means in run.means.items()
        for metric, mean in means.items()
    )


def _is_same_protocol(protocol: str, other_protocol: str) -> bool:
    """Return whether two names stand for the same rules, as "discnet" and "udc-unet" do."""
    return PROTOCOLS.get(protocol, protocol) == PROTOCOLS.get(other_protocol, other_protocol)


def _generate_method_notes(
    runs_by_method: RunsByName, entries: Sequence[TableEntry], baseline: str | None
) -> Iterator[str]:
    """Yield the sentences that explain the notation. Raise UdcsitError if only some runs of a method are ensembles."""
    ensemble_methods = []
    for method, runs in runs_by_method.items():
        run_by_setting = {run.is_self_ensemble: run for run in runs}
        if len(run_by_setting) > 1:
            raise UdcsitError(
                f"the method {method!r} has runs with self-ensemble ({run_by_setting[True].source}) and without "
                f"({run_by_setting[False].source}), which are not seeds of one method; give them separate names"
            )
        if True in run_by_setting:
            ensemble_methods.append(method)
    if ensemble_methods:
        yield f"With self-ensemble: {', '.join(ensemble_methods)}."
    if any(entry.std is not None for entry in entries):
        yield "Mean ± standard deviation over runs."
    compared_methods = {entry.method for entry in entries if entry.difference is not None}
    if compared_methods:
        yield f"Δ is the paired difference from {baseline}, with a 95% interval over scenes and seeds."
        compared_entries = [entry for entry in entries if entry.method in {baseline, *compared_methods}]
        if methods := dict.fromkeys(entry.method for entry in compared_entries if entry.run_count == 1):
            yield f"One run gives no variation over seeds, so the intervals omit that of {', '.join(methods)}."


def _generate_published_entries(blocks: Sequence[_Block], block: _Block, quantity: Quantity) -> Iterator[TableEntry]:
    """Yield the published entries that belong in `block`: the first that has their protocol, or else the first."""
    for entry in _list_paper_entries(paper.UDC_SIT_SCORES, block.title, quantity):
        matching_blocks = (other for other in blocks if _is_same_protocol(other.key.protocol, entry.protocol))
        if next(matching_blocks, blocks[0]) is block:
            yield entry


def _list_paper_entries(scores: paper.PublishedScores, dataset: str, quantity: Quantity) -> list[TableEntry]:
    means = scores.get(quantity.group, {}).get(quantity.metric)
    if means is None:
        return []
    source = f"{paper.PAPER}, {paper.get_table_name(quantity.group)}"
    return [
        TableEntry(f"{method} (published)", dataset, *quantity, mean, split="test", protocol=protocol, source=source)
        for (method, protocol), mean in zip(paper.PUBLISHED_PROTOCOLS.items(), means, strict=True)
    ]


def _create_paper_table(metrics: Sequence[str] | None, groups: Sequence[str], transpose: bool) -> ScoreTable:
    """Return the published scores alone, which include those on Feng-S."""
    available = [Quantity(group, metric) for group, means in paper.UDC_SIT_SCORES.items() for metric in means]
    entries = []
    for dataset, scores in (("Feng-S", paper.FENG_S_SCORES), ("UDC-SIT", paper.UDC_SIT_SCORES)):
        for quantity in select_quantities(available, groups, metrics):
            entries += _list_paper_entries(scores, dataset, quantity)
    note = _format_published_note(entries) + " Their protocols differ, so they are not ranked."
    return ScoreTable(entries, [note], [], "Method", transpose)


def _format_published_note(entries: Sequence[TableEntry]) -> str:
    table_names = dict.fromkeys(paper.get_table_name(entry.group) for entry in entries if entry.source)
    if not table_names:
        raise UdcsitError(
            "the paper has no score for the selected columns; it reports psnr and ssim for the groups "
            f"{', '.join(paper.UDC_SIT_SCORES)}. Select one of them, or omit --published"
        )
    return f"Published rows are from {' and '.join(table_names)} of {paper.PAPER}."
