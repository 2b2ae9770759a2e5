"""The columns of a table of methods: which runs may share one, and their titles."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from ..errors import UdcsitError, resolve_choice
from ..labels import LABEL_GROUPS
from .pair import METRIC_NAMES, REGION_METRICS, REGION_TITLES
from .reports import ALL_GROUP, UNKNOWN_SOURCE
from .runs import EvaluationKey, PairSet, Run

_DIGEST_DISPLAY_LENGTH = 8
_EVERY_LABEL_GROUP = "labels"


class Quantity(NamedTuple):
    """One metric over one group of pairs."""

    group: str
    metric: str


def select_quantities(
    available: Collection[Quantity], groups: Sequence[str], metrics: Sequence[str] | None
) -> list[Quantity]:
    """Return each of `metrics` for each of `groups`, or raise UdcsitError if a name is not in `available`.

    A region's title, such as "Inside flare", is a group that selects only that region's PSNR.
    """
    available_metrics = list(dict.fromkeys(quantity.metric for quantity in available))
    if metrics is None:
        metrics = [metric for metric in METRIC_NAMES if metric in available_metrics]
    metrics = [resolve_choice("metric", metric, available_metrics) for metric in metrics]
    available_groups = list(dict.fromkeys(quantity.group for quantity in available))
    label_groups = [group for group in LABEL_GROUPS if group in available_groups]
    choices = available_groups + [title for title, metric in REGION_METRICS.items() if metric in available_metrics]
    if label_groups:
        choices.append(_EVERY_LABEL_GROUP)

    quantities = []
    for name in groups:
        group = resolve_choice("group", name, choices)
        if group in REGION_METRICS:
            quantities.append(Quantity(ALL_GROUP, REGION_METRICS[group]))
        else:
            expanded_groups = label_groups if group == _EVERY_LABEL_GROUP else [group]
            quantities += [Quantity(expanded_group, metric) for expanded_group in expanded_groups for metric in metrics]
    if not quantities:
        raise UdcsitError("`groups` or `metrics` is empty; pass at least one name, or omit the argument")
    return list(dict.fromkeys(quantities))


def get_maps_version(run: Run, metric: str) -> int | None:
    """Return the version of the maps that `metric` of `run` depends on, or None if it depends on no map."""
    return run.file.maps_version if metric in REGION_TITLES else None


def assign_dataset_titles(
    keys: Iterable[EvaluationKey], runs_by_name: Mapping[str, Sequence[Run]]
) -> dict[EvaluationKey, str]:
    """Return a distinct title for each key, in the order of the columns. A single key without a name gets "".

    `runs_by_name` maps a dataset's name to some runs on it. These datasets come first.
    """
    keys = list(dict.fromkeys(keys))
    pair_sets = list(dict.fromkeys(key.pair_set for key in keys))
    names = _name_pair_sets(pair_sets, runs_by_name)
    for index, pair_set in enumerate(pair_sets, 1):
        name = _format_pair_set(pair_set) if len(pair_sets) > 1 else ""
        names.setdefault(pair_set, f"{name} ({index})" if name in names.values() else name)
    has_several_protocols = len({key.protocol for key in keys}) > 1

    titles = {}
    for key in sorted(keys, key=lambda key: list(names).index(key.pair_set)):
        parts = [names[key.pair_set], f"protocol {key.protocol}" if has_several_protocols else ""]
        titles[key] = ", ".join(filter(None, parts))
    return titles


def _name_pair_sets(pair_sets: Sequence[PairSet], runs_by_name: Mapping[str, Sequence[Run]]) -> dict[PairSet, str]:
    names: dict[PairSet, str] = {}
    for name, (run, *other_runs) in runs_by_name.items():
        pair_set = run.key.pair_set
        for other_run in other_runs:
            if other_run.key.pair_set != pair_set:
                raise UdcsitError(
                    f"the dataset {name!r} has runs on different pairs: {run.source} and {other_run.source}; "
                    "give each dataset its own name"
                )
        if pair_set not in pair_sets:
            raise UdcsitError(f"no method was scored on the pairs of {run.source}; remove the dataset {name!r}")
        if pair_set in names:
            raise UdcsitError(f"the datasets {names[pair_set]!r} and {name!r} have the same pairs; remove one")
        names[pair_set] = name
    return names


def _format_pair_set(pair_set: PairSet) -> str:
    if pair_set.revision == UNKNOWN_SOURCE:
        return f"{pair_set.pair_count} pairs {pair_set.digest[:_DIGEST_DISPLAY_LENGTH]}"
    return f"{pair_set.split}@{pair_set.revision[:_DIGEST_DISPLAY_LENGTH]}"
