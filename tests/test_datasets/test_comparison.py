"""`comparison_splits` prepares UDC-SIT and Feng-S for a cross-dataset comparison."""

import pickle
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from datasets import concatenate_datasets

from support.downloads import make_feng_s
from support.pairs import read_directory
from udcsit_builder import build, simulate
from udcsit_datasets import comparison_splits, filter_pairs, load_dataset, preview
from udcsit_loaders import Restorer, evaluate, patch_loader


@pytest.fixture(scope="module")
def feng_dataset(tmp_path_factory):
    """The `directory` of a built Feng-S dataset, and the `hdr_frames` of its GT by id."""
    directory = tmp_path_factory.mktemp("feng")
    hdr_frames, _ = make_feng_s(directory / "download", train_scene_count=6)
    summary = build(directory / "download", directory / "built")
    return SimpleNamespace(directory=summary.output, hdr_frames=hdr_frames)


@pytest.fixture(scope="module")
def matched_splits(small_dataset, feng_dataset):
    return comparison_splits(small_dataset.directory, feng_dataset.directory)


@pytest.fixture(scope="module")
def shuffled_comparison(small_dataset, feng_dataset):
    """The matched `splits` of a shuffled Feng-S, with the Arrow memory that they took and the files before the call."""
    original_files = read_directory(feng_dataset.directory)
    initial_bytes = pa.total_allocated_bytes()
    shuffled = load_dataset(feng_dataset.directory).shuffle(seed=0, keep_in_memory=True)
    splits = comparison_splits(small_dataset.directory, shuffled)
    allocated_bytes = pa.total_allocated_bytes() - initial_bytes
    return SimpleNamespace(splits=splits, allocated_bytes=allocated_bytes, original_files=original_files)


@pytest.fixture(scope="module")
def unpickled_feng_train(matched_splits):
    return pickle.loads(pickle.dumps(matched_splits["feng_s"]["train"]))


@pytest.fixture(scope="module")
def twin_directory(small_dataset, tmp_path_factory):
    return simulate(small_dataset.directory, tmp_path_factory.mktemp("twin") / "built").output


def compute_bayer_planes(hdr_frame):
    """Tone-map an RGB frame to 0..1, and sample it as the four Bayer planes of UDC-SIT."""
    red, green, blue = hdr_frame / (hdr_frame + 0.25)
    return np.stack([green[0::2, 0::2], red[1::2, 0::2], blue[0::2, 1::2], green[1::2, 1::2]])


def get_scene_names(feng_split):
    return {pair_id.split("_8k")[0] for pair_id in feng_split["id"]}


def test_paper_protocol_validates_on_the_feng_test_split(small_dataset, feng_dataset):
    udcsit = load_dataset(small_dataset.directory)
    feng_s = load_dataset(feng_dataset.directory)
    splits = comparison_splits(udcsit, feng_s, protocol="paper")
    assert splits["udcsit"].num_rows == {"train": 40, "validation": 6, "test": 2}
    assert list(splits["feng_s"]["validation"]["id"]) == list(splits["feng_s"]["test"]["id"])
    assert splits["feng_s"]["train"][0]["lq"].shape == (3, 48, 48)


LOAD_FUNCTIONS = {
    "stream": lambda directory: load_dataset(directory, streaming=True),
    "transformed": lambda directory: load_dataset(directory).with_transform(lambda batch: batch),
    "selected columns": lambda directory: load_dataset(directory).select_columns(["id", "gt"]),
    "empty train split": lambda directory: {**(splits := load_dataset(directory)), "train": splits["train"].take(0)},
}


@pytest.mark.parametrize("load", LOAD_FUNCTIONS.values(), ids=LOAD_FUNCTIONS)
def test_paper_protocol_passes_any_dataset_through(small_dataset, feng_dataset, load):
    udcsit = load(small_dataset.directory)
    feng_s = load(feng_dataset.directory)
    splits = comparison_splits(udcsit, feng_s, protocol="paper")
    assert splits["udcsit"]["train"] is udcsit["train"]
    assert splits["feng_s"]["validation"] is feng_s["test"]


@pytest.mark.parametrize("load", LOAD_FUNCTIONS.values(), ids=LOAD_FUNCTIONS)
def test_paper_protocol_keeps_validation_split_of_any_twin(small_dataset, twin_directory, load):
    twin = load(twin_directory)
    splits = comparison_splits(load(small_dataset.directory), twin, protocol="paper")
    assert splits["feng_s"]["validation"] is twin["validation"]


def test_matched_splits_copy_no_frames(shuffled_comparison, feng_dataset):
    assert shuffled_comparison.allocated_bytes < 200_000
    assert read_directory(feng_dataset.directory) == shuffled_comparison.original_files


def test_matched_splits_have_equal_sizes(shuffled_comparison):
    expected_sizes = {"train": 20, "validation": 4, "test": 2}
    assert shuffled_comparison.splits["udcsit"].num_rows == expected_sizes
    assert shuffled_comparison.splits["feng_s"].num_rows == expected_sizes


def test_matched_feng_train_and_validation_share_no_scene(shuffled_comparison):
    feng_s = shuffled_comparison.splits["feng_s"]
    assert get_scene_names(feng_s["train"]).isdisjoint(get_scene_names(feng_s["validation"]))


def test_matched_splits_preserve_label_frequencies(shuffled_comparison):
    train = shuffled_comparison.splits["udcsit"]["train"]
    assert len(filter_pairs(train, environment="outdoor")) == 4
    assert abs(len(filter_pairs(train, time_of_day="night")) - 6.5) < 1.1


def test_matched_splits_are_determined_by_the_seed(small_dataset, feng_dataset):
    def select_train_ids(seed):
        splits = comparison_splits(small_dataset.directory, feng_dataset.directory, seed=seed)
        return [list(dataset["train"]["id"]) for dataset in splits.values()]

    train_ids = select_train_ids(0)
    assert select_train_ids(0) == train_ids
    assert select_train_ids(1) != train_ids


def test_matched_feng_rows_are_normalized_bayer_planes(unpickled_feng_train, feng_dataset):
    ds = unpickled_feng_train
    expected = compute_bayer_planes(feng_dataset.hdr_frames[ds[1]["id"]])
    for gt in (ds[1]["gt"], ds["gt"][1], ds[:2]["gt"][1]):
        np.testing.assert_allclose(gt, expected, rtol=1e-6)
    assert preview(ds[0]).size == (48, 24)


def test_matched_feng_patches_are_normalized_bayer_planes(unpickled_feng_train, feng_dataset):
    batch = next(iter(patch_loader(unpickled_feng_train, size=16)))
    planes = compute_bayer_planes(feng_dataset.hdr_frames[batch["id"][3]])
    top = batch["top"][3]
    left = batch["left"][3]
    np.testing.assert_allclose(batch["gt"][3], planes[:, top : top + 16, left : left + 16], rtol=1e-6)


def test_matched_udcsit_rows_are_normalized(matched_splits, small_dataset):
    row = matched_splits["udcsit"]["train"][0]
    _, lq = small_dataset.pairs[row["id"]]
    np.testing.assert_array_equal(row["lq"], lq / np.float32(1023))


@pytest.mark.parametrize("dataset_name", ["udcsit", "feng_s"])
def test_untrained_restorer_scores_as_the_input_on_matched_splits(matched_splits, dataset_name):
    validation = matched_splits[dataset_name]["validation"]
    assert evaluate(Restorer(), validation).psnr == pytest.approx(evaluate(None, validation).psnr)


@pytest.mark.parametrize("dataset_name", ["udcsit", "feng_s"])
def test_concatenated_matched_splits_stay_normalized(matched_splits, dataset_name):
    splits = matched_splits[dataset_name]
    concatenated = concatenate_datasets([splits["train"], splits["validation"]])
    np.testing.assert_array_equal(concatenated[-1]["lq"], splits["validation"][-1]["lq"], strict=True)
