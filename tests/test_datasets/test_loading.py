"""Loading a built dataset with this package and with upstream `datasets`, and filtering it."""

import json
import pickle
import shutil
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pytest

from support.pairs import (
    assert_contains_pairs,
    make_annotation_row,
    make_pair,
    make_source,
    read_directory,
    run_python,
    save_frame,
)
from udcsit_builder import build
from udcsit_datasets import DatasetNotFoundError, UdcsitError, filter_pairs, load_dataset, preview
from udcsit_datasets.format.schema import SplitSchema
from udcsit_datasets.io.pair_table import PairTable

LOAD_FUNCTIONS = [load_dataset, datasets.load_dataset, datasets.load_from_disk]
UPSTREAM_ONLY_SCRIPT = """
import sys

# A None entry makes the import of that package fail.
sys.modules.update(dict.fromkeys(["udcsit_datasets", "udcsit_builder"]))

import datasets
import numpy as np

first_rows = [
    datasets.load_dataset("udcsit")["test"][0],
    datasets.load_from_disk("udcsit")["test"][0],
    next(iter(datasets.load_dataset("udcsit", streaming=True)["test"])),
]
preview_size = datasets.load_dataset("udcsit", "preview")["test"][0]["gt"].size
print([int(np.sum(row["lq"])) for row in first_rows], preview_size)
"""


@pytest.fixture
def dataset_copy(small_dataset, tmp_path):
    return shutil.copytree(small_dataset.directory, tmp_path / "copy")


@pytest.mark.parametrize("load_function", LOAD_FUNCTIONS)
def test_load_function_returns_exact_pixels_and_labels(small_dataset, load_function):
    ds = load_function(str(small_dataset.directory))
    assert_contains_pairs(ds, small_dataset.pairs)
    row = ds["train"].with_format(None)[19]
    assert row["id"] == "20"
    assert ds["train"].features["environment"].int2str(row["environment"]) == "outdoor"
    assert [row[label] for label in ("time_of_day", "glare", "streak", "light_source")] == [2, False, True, 0]


def test_upstream_load_functions_work_without_this_package(small_dataset):
    stdout = run_python("-c", UPSTREAM_ONLY_SCRIPT, cwd=small_dataset.directory.parent)
    _, lq = small_dataset.pairs["47"]
    expected_sums = [int(lq.sum())] * 3
    assert stdout == f"{expected_sums} (80, 96)\n"


def test_load_dataset_memory_maps_the_shards(small_dataset):
    initial_bytes = pa.total_allocated_bytes()
    ds = load_dataset(small_dataset.directory)
    assert pa.total_allocated_bytes() - initial_bytes < 100_000
    for cache_file in ds["train"].cache_files:
        assert Path(cache_file["filename"]).resolve().is_relative_to(small_dataset.directory)


def test_indexed_streamed_and_unpickled_rows_are_uint16(small_dataset):
    ds = load_dataset(small_dataset.directory)
    stream = load_dataset(small_dataset.directory, split="validation", streaming=True)
    unpickled = pickle.loads(pickle.dumps(ds))
    _, expected_lq = small_dataset.pairs["41"]
    for row in (ds["validation"][0], next(iter(stream)), unpickled["validation"][0]):
        np.testing.assert_array_equal(row["lq"], expected_lq, strict=True)


def test_annotations_config_has_no_frames(small_dataset):
    assert "lq" not in load_dataset(small_dataset.directory, "annotations", split="test").column_names


def test_load_functions_return_the_new_pixels_after_a_rebuild(tmp_path):
    for seed in (1, 2):
        pairs = make_source(tmp_path / "source", {"7": make_pair(seed)})
        build(tmp_path / "source", tmp_path / "out", align="none", replace=True)
        for load_function in LOAD_FUNCTIONS:
            assert_contains_pairs(load_function(str(tmp_path / "out")), pairs)


def test_upstream_cache_receives_no_single_row_batches(tmp_path, monkeypatch):
    """Upstream accumulates single-row batches without a limit, and overflows at 235 full-size frames."""
    monkeypatch.setattr(SplitSchema, "row_bytes", property(lambda schema: 37 * 10**6))
    make_source(tmp_path / "source", range(1, 7))
    build(tmp_path / "source", tmp_path / "out", align="none")
    cached = datasets.load_dataset(str(tmp_path / "out"), split="train")
    assert [len(batch) for batch in cached.data.table.to_batches()] == [2, 2, 2]


@pytest.fixture(scope="module")
def input_only_directory(tmp_path_factory):
    """A dataset whose test split has only the input of `make_pair(3)`."""
    directory = tmp_path_factory.mktemp("input-only")
    make_source(directory / "source/training", [1, 2])
    _, lq = make_pair(3)
    save_frame(directory / "source/testing/input/3.npy", lq)
    return build(directory / "source", directory / "out", align="none").output


def test_split_without_gt_has_no_gt_column(input_only_directory):
    ds = load_dataset(input_only_directory, split="test")
    assert "gt" not in ds.column_names
    assert preview(ds[0]).size == (80, 96)


@pytest.mark.parametrize("streaming", [False, True])
def test_upstream_returns_none_for_a_missing_gt(input_only_directory, streaming):
    row = next(iter(datasets.load_dataset(str(input_only_directory), split="test", streaming=streaming)))
    _, expected_lq = make_pair(3)
    assert row["gt"] is None
    assert row["lq"] == expected_lq.tolist()
    assert row["glare"] is None


def test_missing_dataset_error_suggests_the_build_command(tmp_path):
    with pytest.raises(DatasetNotFoundError, match="udcsit build"):
        load_dataset(str(tmp_path / "udcsit"))


def test_unknown_split_error_lists_the_splits(small_dataset):
    with pytest.raises(UdcsitError, match="train, validation, test"):
        load_dataset(small_dataset.directory, split="val")


def test_unknown_revision_is_rejected(small_dataset):
    with pytest.raises(DatasetNotFoundError, match="no revision 'v1'"):
        load_dataset(small_dataset.directory, revision="v1")


def test_truncated_shard_error_names_the_shard(dataset_copy):
    shard = next(dataset_copy.glob("test/*.arrow"))
    shard.write_bytes(shard.read_bytes()[:-8])
    for streaming in (False, True):
        with pytest.raises(UdcsitError, match=shard.name):
            load_dataset(dataset_copy, streaming=streaming)


def test_newer_format_version_is_rejected(dataset_copy):
    manifest_path = dataset_copy / "manifest.json"
    manifest = json.loads(manifest_path.read_text())
    manifest["format_version"] = 99
    manifest_path.write_text(json.dumps(manifest))
    with pytest.raises(UdcsitError, match="newer"):
        load_dataset(dataset_copy)


def test_shard_path_outside_the_dataset_is_rejected(dataset_copy):
    manifest_path = dataset_copy / "manifest.json"
    manifest = json.loads(manifest_path.read_text())
    manifest["splits"]["test"]["shards"][0]["path"] = "../elsewhere.arrow"
    manifest_path.write_text(json.dumps(manifest))
    with pytest.raises(UdcsitError, match="not the manifest"):
        load_dataset(dataset_copy)


def has_night_streak(pair_id):
    _, _, _, time_of_day, _, _, streak, _ = make_annotation_row(pair_id)
    return time_of_day == 3 and streak == 1


def test_filter_pairs_selects_by_label_without_writing_files(small_dataset, train_split):
    original_files = read_directory(small_dataset.directory)
    expected_ids = [str(pair_id) for pair_id in range(1, 41) if has_night_streak(pair_id)]
    shuffled = train_split.shuffle(seed=0, keep_in_memory=True)
    stream = load_dataset(small_dataset.directory, split="train", streaming=True)
    for ds in (train_split, shuffled, stream):
        selected_ids = [row["id"] for row in filter_pairs(ds, streak=True, time_of_day="night")]
        assert sorted(selected_ids, key=int) == expected_ids
    assert len(filter_pairs(train_split, light_source=["none", "both"])) == 20
    empty_splits = filter_pairs(load_dataset(small_dataset.directory), shimmer=False)
    assert empty_splits.num_rows == {"train": 0, "validation": 0, "test": 0}
    assert read_directory(small_dataset.directory) == original_files


def test_unknown_label_value_error_lists_the_values(train_split):
    with pytest.raises(UdcsitError, match="no_distinction, day, night"):
        filter_pairs(train_split, time_of_day="dusk")


def test_unknown_label_error_lists_the_labels(train_split):
    with pytest.raises(UdcsitError, match="glare, shimmer, streak"):
        filter_pairs(train_split, streaks=True)


def test_pair_table_follows_the_row_order_of_derived_datasets(small_dataset, train_split):
    upstream = datasets.load_dataset(str(small_dataset.directory), split="train")
    parts = [train_split.select(range(3, 9)), upstream.shuffle(seed=1).select(range(5))]
    concatenated = datasets.concatenate_datasets(parts)
    flattened = upstream.select([7, 3, 3]).flatten_indices(keep_in_memory=True)
    for ds in (concatenated, flattened):
        table = PairTable.from_dataset(ds)
        for row_index, pair_id in enumerate(ds["id"]):
            expected_gt, _ = small_dataset.pairs[pair_id]
            np.testing.assert_array_equal(table.read_frame("gt", row_index), expected_gt)
