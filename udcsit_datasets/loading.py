"""Loading of a dataset as `datasets` objects, and selection of its pairs by label."""

from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from .errors import UdcsitError, validate_choice
from .format.manifest import CONFIGS, PAIRS_CONFIG, SPLITS
from .huggingface.shadowing import validate_upstream_datasets
from .io.files import expand_path
from .io.revisions import StorageOptions, open_revision
from .io.urls import redact_url
from .labels import UNKNOWN_INDEX, match_labels, parse_label_filter, read_label_indices

if TYPE_CHECKING:
    import datasets

Config = Literal["default", "annotations", "preview"]
type Splits = datasets.DatasetDict | datasets.Dataset | datasets.IterableDatasetDict | datasets.IterableDataset
type Loaded = Splits | list[datasets.Dataset] | list[datasets.IterableDataset]
LabelValues = str | bool | Collection[str | bool | None] | None


@overload
def load_dataset(
    path: str | Path = ...,
    name: Config | None = ...,
    *,
    split: None = ...,
    revision: str | None = ...,
    streaming: Literal[False] = ...,
    cache_dir: str | Path | None = ...,
    storage_options: StorageOptions = ...,
) -> "datasets.DatasetDict": ...


@overload
def load_dataset(
    path: str | Path = ...,
    name: Config | None = ...,
    *,
    split: str,
    revision: str | None = ...,
    streaming: Literal[False] = ...,
    cache_dir: str | Path | None = ...,
    storage_options: StorageOptions = ...,
) -> "datasets.Dataset": ...


@overload
def load_dataset(
    path: str | Path = ...,
    name: Config | None = ...,
    *,
    split: list[str],
    revision: str | None = ...,
    streaming: Literal[False] = ...,
    cache_dir: str | Path | None = ...,
    storage_options: StorageOptions = ...,
) -> "list[datasets.Dataset]": ...


@overload
def load_dataset(
    path: str | Path = ...,
    name: Config | None = ...,
    *,
    split: None = ...,
    revision: str | None = ...,
    streaming: Literal[True],
    cache_dir: str | Path | None = ...,
    storage_options: StorageOptions = ...,
) -> "datasets.IterableDatasetDict": ...


@overload
def load_dataset(
    path: str | Path = ...,
    name: Config | None = ...,
    *,
    split: str,
    revision: str | None = ...,
    streaming: Literal[True],
    cache_dir: str | Path | None = ...,
    storage_options: StorageOptions = ...,
) -> "datasets.IterableDataset": ...


@overload
def load_dataset(
    path: str | Path = ...,
    name: Config | None = ...,
    *,
    split: str | Sequence[str] | None = ...,
    revision: str | None = ...,
    streaming: bool,
    cache_dir: str | Path | None = ...,
    storage_options: StorageOptions = ...,
) -> "Loaded": ...
def load_dataset(
    path: str | Path = "udcsit",
    name: Config | None = None,
    *,
    split: str | Sequence[str] | None = None,
    revision: str | None = None,
    streaming: bool = False,
    cache_dir: str | Path | None = None,
    storage_options: StorageOptions = None,
) -> Loaded:
    """Open a dataset as ordinary `datasets` objects that memory-map its shards, without a copy.

    Args:
        path: A built or published directory, its URL (such as `s3://bucket/udcsit`), or a Hub repository
            (`owner/name`). It may end in `@tag`.
        name: The config. "annotations" and "preview" have no frames.
        split: An expression such as "train", "train[:10%]" or "train+validation", or a list of them. Only the splits
            that it names are downloaded.
        revision: A published tag. No other revision is ever substituted for it. The default is the latest.
        streaming: Whether to read the rows on demand.
        cache_dir: The directory for downloads, and for the results of `shuffle`, `filter` and `map`.
        storage_options: The arguments of the URL's fsspec file system, such as its credentials and endpoint.

    Returns:
        A `DatasetDict`, or a `Dataset` for each `split`; with `streaming`, their iterable counterparts. A row's `lq`
        and `gt` are (C, H, W) arrays in the stored dtype, and an unknown label is None.

    Raises:
        DatasetNotFoundError: If the dataset or the revision does not exist.
        UdcsitError: If an argument is not valid, a shard is corrupt, or the server cannot be reached.

    Example:
        >>> row = load_dataset("udcsit", split="train")[0]
        >>> row["lq"].dtype, len(row["lq"])
        (dtype('uint16'), 4)
    """
    validate_upstream_datasets()
    import datasets

    from .huggingface.streams import open_stream
    from .huggingface.tables import open_dataset

    if name in SPLITS:
        raise UdcsitError(f"name={name!r} is not a config; to select a split, write split={name!r}")
    config = name or PAIRS_CONFIG
    validate_choice("name", config, CONFIGS)
    cache_directory = expand_path(cache_dir).resolve() if cache_dir else None
    opened_revision = open_revision(path, revision, cache_directory, storage_options)
    open_split = partial(open_stream if streaming else open_dataset, opened_revision, config)
    if split is None:
        dict_class = datasets.IterableDatasetDict if streaming else datasets.DatasetDict
        return dict_class({split_name: open_split(split_name) for split_name in opened_revision.manifest.splits})
    if isinstance(split, list | tuple):
        return [open_split(expression) for expression in split]
    return open_split(str(split))


def filter_pairs[Rows: Splits](ds: Rows, **labels: LabelValues) -> Rows:
    """Select the pairs that have all the given labels. Unless `ds` is a stream, no pixels are read or files written.

    Args:
        ds: One split from `load_dataset`, or the dict of all splits.
        **labels: Each label's value, as a class name or a bool. A list accepts any of its values, and None means
            unknown.

    Returns:
        An object of the same type as `ds`.

    Raises:
        UdcsitError: If a label or a value is not valid.

    Example:
        >>> streaks = filter_pairs(load_dataset("udcsit", split="train"), streak=True, time_of_day=["day", "night"])
        >>> bool(streaks[0]["streak"])
        True
    """
    accepted_indices = parse_label_filter(labels)
    if isinstance(ds, str | Path):
        raise UdcsitError(
            f"ds must be a loaded dataset, not a path; write filter_pairs(load_dataset({redact_url(ds)!r}), ...)"
        )
    if isinstance(ds, dict):
        return type(ds)({name: filter_pairs(split, **labels) for name, split in ds.items()})
    if not accepted_indices:
        return ds
    if not hasattr(ds, "__len__"):  # A stream.
        predicate = partial(_has_accepted_labels, list(accepted_indices.values()))
        return ds.filter(predicate, input_columns=list(accepted_indices))
    if len(ds) == 0:
        return ds
    table = ds.with_format("arrow")[:]
    is_selected = match_labels(read_label_indices(table), labels)
    return ds.select(np.flatnonzero(is_selected), keep_in_memory=True)


def _has_accepted_labels(accepted_indices: list[list[int]], *values: Any) -> bool:
    """Return whether each of a row's label `values` is accepted. An unknown one is None or NaN, by format."""
    indices = [UNKNOWN_INDEX if value is None or np.isnan(value) else int(value) for value in values]
    return all(index in accepted for index, accepted in zip(indices, accepted_indices, strict=True))
