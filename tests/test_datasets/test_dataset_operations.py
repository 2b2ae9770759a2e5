"""The result of `load_dataset` supports the standard operations of `datasets`."""

import shutil
from types import SimpleNamespace

import datasets
import numpy as np
import pytest

from support.pairs import assert_contains_pairs, make_annotation_row, make_source, read_stored_columns, save_frame
from udcsit_builder import Credit, build
from udcsit_datasets import UdcsitError, filter_pairs, load_dataset
from udcsit_datasets.format.encoding import ENCODING_COLUMNS
from udcsit_datasets.labels import LABELS
from udcsit_loaders import evaluate, patch_loader

CREDIT = Credit(name="Own captures", authors="A lab", license="research only", rehostable=False)
FRAME_COLUMNS = ("lq", "gt")
PRESERVED_COLUMNS = ("pixel_hash", *LABELS, *ENCODING_COLUMNS)
OPERATIONS = {
    "map": lambda ds: ds.map(lambda row: {**row, "extra": 1}),
    "batched map": lambda ds: ds.map(lambda rows: {**rows, "extra": [1] * len(rows["id"])}, batched=True),
    "flatten_indices": lambda ds: ds.shuffle(0).flatten_indices(),
    "add_column": lambda ds: ds.shuffle(0).add_column("extra", [1] * len(ds)),
    "train_test_split": lambda ds: datasets.concatenate_datasets(list(ds.train_test_split(0.5, seed=0).values())),
}


@pytest.fixture(scope="module")
def incomplete_dataset(tmp_path_factory):
    """A dataset in which pair 9 has unknown labels and mismatched frames, and the test split has no GT."""
    directory = tmp_path_factory.mktemp("incomplete")
    pairs = make_source(directory / "source", [1, 2, 4], make_annotation=make_annotation_row)
    gt, lq = pairs["1"]
    _, unrelated_lq = pairs["2"]
    pairs |= make_source(directory / "source", {"9": (gt, unrelated_lq)})
    save_frame(directory / "source/test/input/5.npy", lq)
    summary = build(directory / "source", directory / "out", align="none", credit=CREDIT)
    return SimpleNamespace(directory=summary.output, pairs=pairs)


def read_rows_by_id(ds):
    """Return the unformatted rows by id, without the column that `OPERATIONS` add."""
    ds = ds.with_format(None)
    if "extra" in ds.column_names:
        ds = ds.remove_columns("extra")
    return {row["id"]: row for row in ds}


@pytest.mark.parametrize("split", ["train", "test"])
@pytest.mark.parametrize("load_function", [load_dataset, datasets.load_from_disk])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_operation_preserves_types_and_values_through_save_and_build(
    incomplete_dataset, tmp_path, operation, load_function, split
):
    directory = shutil.copytree(incomplete_dataset.directory, tmp_path / "copy")
    original = load_function(directory)[split]
    if operation == "train_test_split" and split == "test":
        original = datasets.concatenate_datasets([original, original])  # A single row cannot be split.
    if load_function is datasets.load_from_disk:
        # Under upstream's NumPy format, rewriting rows changes the labels' types.
        result = OPERATIONS[operation](original.with_format(None)).with_format("numpy", dtype=None)
    else:
        result = OPERATIONS[operation](original)

    result.save_to_disk(tmp_path / split)
    reloaded = datasets.load_from_disk(tmp_path / split)
    assert {column: reloaded.features[column] for column in original.features} == original.features
    assert read_rows_by_id(reloaded) == read_rows_by_id(original)
    assert reloaded[0]["lq"].dtype == np.uint16

    has_unique_ids = len(set(reloaded["id"])) == len(reloaded)
    if has_unique_ids:
        rebuilt = build(tmp_path / split, tmp_path / "rebuilt")
        assert rebuilt.manifest.credits == [CREDIT]
        rebuilt_values = read_stored_columns(rebuilt.output, *PRESERVED_COLUMNS)
        original_values = read_stored_columns(incomplete_dataset.directory, *PRESERVED_COLUMNS)
        assert rebuilt_values.items() <= original_values.items()


def test_saved_train_test_split_builds_with_its_new_splits(incomplete_dataset, tmp_path):
    splits = load_dataset(incomplete_dataset.directory, split="train").train_test_split(1, seed=0)
    splits.save_to_disk(tmp_path / "saved")
    build(tmp_path / "saved", tmp_path / "rebuilt")
    rebuilt = load_dataset(tmp_path / "rebuilt")
    assert_contains_pairs(rebuilt, incomplete_dataset.pairs)
    assert list(rebuilt["test"]["id"]) == list(splits["test"]["id"])
    assert build(tmp_path / "saved", tmp_path / "rebuilt").shards_written == 0


def crop_frames(row):
    return {column: row[column][:, :64, :64] for column in FRAME_COLUMNS}


def darken_frames(row):
    return {column: row[column] // 4 for column in FRAME_COLUMNS}


def flip_last_gt(row):
    return {"gt": row["gt"][:, ::-1] if row["id"] == "48" else row["gt"]}


@pytest.mark.parametrize(
    ("modify_dataset", "message"),
    [
        (lambda ds: ds.map(lambda row: {"lq": row["lq"] / 1023}), "`lq` has been scaled"),
        (lambda ds: ds.map(lambda row: {**row, "gt": row["gt"] / np.float32(1023)}), "`gt` has been scaled"),
        (lambda ds: ds.map(crop_frames), "`lq` has been cropped"),
        (lambda ds: ds.map(lambda row: {"lq": row["lq"] * 64}), "scaled beyond"),
        (lambda ds: ds.map(darken_frames), "47: .* match its pixel_hash"),
        (lambda ds: ds.map(flip_last_gt), "48: "),
        (lambda ds: ds.with_transform(lambda rows: rows), "with_transform"),
    ],
)
def test_patch_loader_and_evaluate_reject_modified_frames(small_dataset, modify_dataset, message):
    modified = modify_dataset(load_dataset(small_dataset.directory, split="test"))
    with pytest.raises(UdcsitError, match=message):
        patch_loader(modified, size=16)
    with pytest.raises(UdcsitError, match=message):
        evaluate(None, modified)


def test_modified_frames_are_accepted_without_the_pixel_hash_column(small_dataset):
    ds = load_dataset(small_dataset.directory, split="test")
    modified = ds.map(lambda row: {"lq": row["gt"]}).remove_columns("pixel_hash")
    batch = next(iter(patch_loader(modified, size=16)))
    assert batch["lq"].equal(batch["gt"])
    assert evaluate(None, modified).revision == "unknown"


@pytest.mark.parametrize("split", ["train[:10%]", "train+validation", "train[-33%:]+test[1:]", "train[3:-30]"])
def test_split_expression_selects_the_same_rows_as_upstream(small_dataset, split):
    expected_ids = datasets.load_dataset(str(small_dataset.directory), split=split)["id"][:]
    assert list(load_dataset(small_dataset.directory, split=split)["id"]) == expected_ids
    loader = patch_loader(small_dataset.directory, split=split, size=None)
    assert [pair_id for batch in loader for pair_id in batch["id"]] == expected_ids


def test_splits_write_their_cache_files_to_cache_dir(small_dataset, tmp_path):
    train, test = load_dataset(small_dataset.directory, split=["train", "test"], cache_dir=tmp_path)
    assert len(train.shuffle(0)) == 40
    assert len(test) == 2
    assert list(tmp_path.rglob("cache-*.arrow"))


def test_filter_pairs_rejects_an_integer_for_a_class_label(train_split):
    with pytest.raises(UdcsitError, match="'indoor', 'outdoor'"):
        filter_pairs(train_split, environment=1)


def test_filter_pairs_accepts_an_integer_for_a_boolean_label(train_split):
    assert len(filter_pairs(train_split, streak=1)) == 10
