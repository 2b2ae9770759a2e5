"""Importing and calling the package does not change the global state of `datasets` or OpenCV."""

import json
import pickle

import cv2
import datasets
import numpy as np
import pytest

from support.pairs import make_source, run_python
from udcsit_builder import build
from udcsit_datasets import load_dataset
from udcsit_datasets.image.filters import disable_opencv_threading

UPSTREAM_SCRIPT = """
import sys
import datasets
from datasets.formatting import _FORMAT_TYPES, _FORMAT_TYPES_ALIASES

def describe_upstream_rows():
    mapped = datasets.load_from_disk(sys.argv[1])["train"]
    copied = datasets.load_dataset(sys.argv[1], split="train").with_format("numpy")
    stream = datasets.load_dataset(sys.argv[1], split="train", streaming=True).with_format("numpy")
    rewritten = mapped.map(lambda row: {"flag": row["glare"]}, keep_in_memory=True, load_from_cache_file=False)
    return repr([mapped[0], mapped[:2], copied[0], next(iter(stream)), rewritten.features])

formatters = dict(_FORMAT_TYPES)
aliases = dict(_FORMAT_TYPES_ALIASES)
expected = describe_upstream_rows()

from udcsit_datasets import load_dataset

assert load_dataset(sys.argv[1], split="train")[0]["environment"] is None
assert next(iter(load_dataset(sys.argv[1], split="train", streaming=True)))["environment"] is None
assert describe_upstream_rows() == expected
assert all(_FORMAT_TYPES[name] is formatter for name, formatter in formatters.items())
assert all(_FORMAT_TYPES_ALIASES[alias] is name for alias, name in aliases.items())
"""


@pytest.fixture(scope="module")
def unlabeled_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("unlabeled")
    make_source(directory / "source", [1, 2])
    return build(directory / "source", directory / "built", align="none").output


@pytest.fixture
def original_thread_count():
    previous_count = cv2.getNumThreads()
    cv2.setNumThreads(3)
    yield 3
    cv2.setNumThreads(previous_count)


def test_upstream_datasets_and_registry_entries_are_unchanged(unlabeled_directory):
    run_python("-c", UPSTREAM_SCRIPT, unlabeled_directory)


def test_importing_the_package_does_not_import_datasets():
    assert run_python("-c", "import sys, udcsit_datasets; print('datasets' in sys.modules)") == "False\n"


def test_unknown_label_is_none_after_unpickling_in_a_new_process(unlabeled_directory, tmp_path):
    path = tmp_path / "dataset.pickle"
    path.write_bytes(pickle.dumps(load_dataset(unlabeled_directory, split="train").shuffle(0)))
    code = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb'))[0]['environment'])"
    assert run_python("-c", code, path) == "None\n"


def test_label_column_with_unknown_values_is_an_array(unlabeled_directory):
    column = load_dataset(unlabeled_directory, split="train")["environment"][:]
    np.testing.assert_array_equal(column, np.full(2, np.nan), strict=True)


def test_explicit_numpy_format_selects_the_upstream_formatter(unlabeled_directory):
    dataset = load_dataset(unlabeled_directory, split="train").with_format("numpy", dtype=None)
    assert np.isnan(dataset[0]["environment"])


def test_saved_dataset_names_the_upstream_format(unlabeled_directory, tmp_path):
    load_dataset(unlabeled_directory, split="train").save_to_disk(tmp_path)
    state = json.loads((tmp_path / "state.json").read_text())
    assert state["_format_type"] == "numpy"
    assert state["_format_kwargs"] == {"dtype": None}


def test_concatenation_with_an_upstream_dataset_keeps_the_stored_dtype(unlabeled_directory):
    parts = [load_dataset(unlabeled_directory, split="train"), datasets.load_from_disk(unlabeled_directory)["train"]]
    assert datasets.concatenate_datasets(parts)[3]["lq"].dtype == np.uint16


def test_opencv_thread_count_is_restored_after_an_exception(original_thread_count):
    with pytest.raises(RuntimeError), disable_opencv_threading():
        raise RuntimeError
    assert cv2.getNumThreads() == original_thread_count


def test_opencv_thread_count_is_restored_after_overlapping_uses(original_thread_count):
    """Two threads can exit in the order in which they entered."""
    first = disable_opencv_threading()
    second = disable_opencv_threading()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    thread_count_during_second = cv2.getNumThreads()
    second.__exit__(None, None, None)
    assert thread_count_during_second == 1
    assert cv2.getNumThreads() == original_thread_count
