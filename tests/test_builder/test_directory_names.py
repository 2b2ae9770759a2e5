"""Roles and splits are inferred from directory and file names, such as those of the SIDD and LOL datasets."""

import pytest

from support.pairs import make_source
from udcsit_builder import build
from udcsit_builder.sources.layouts import plain
from udcsit_builder.sources.model import SourceFile
from udcsit_datasets import UdcsitError


def find_source_pairs(*paths):
    source_files = [SourceFile(path, ("source", *f"{path}.png".split("/")), None, path) for path in paths]
    return plain.find_pairs([source_files])


def find_paths_by_id(*paths):
    """Return the (GT path or None, input path) of each pair that `paths` contain, by id."""
    return {
        pair.id: (pair.gt.source_file.name if pair.gt else None, pair.lq.source_file.name)
        for pair in find_source_pairs(*paths)
    }


@pytest.mark.parametrize(
    ("gt_path", "lq_path", "expected_id"),
    [
        ("1_S6/1_GT_SRGB_010", "1_S6/1_NOISY_SRGB_010", "1_SRGB_010"),
        ("GT/a-gt-1", "input/a-input-1", "a-1"),
        ("low_light_gt_1", "low_light_input_1", "low_light_1"),
        ("Normal/normal001", "Low/low001", "001"),
        ("Normal/001", "Low/001", "001"),
        ("1_normal", "1_low", "1"),
        ("GT/normal/1", "input/normal/1", "1"),
        ("GT/a_low_1", "input/a_low_1", "a_low_1"),
    ],
)
def test_files_are_paired_by_role_keyword(gt_path, lq_path, expected_id):
    assert find_paths_by_id(gt_path, lq_path) == {expected_id: (gt_path, lq_path)}


def test_infix_role_keyword_without_counterpart_is_rejected():
    with pytest.raises(UdcsitError, match="2_gt_x: no input"):
        find_paths_by_id("1_gt_x", "1_noisy_x", "2_gt_x")


def test_directory_role_takes_precedence_over_infix_role_keyword():
    pairs = find_paths_by_id("train/GT/1", "train/input/1", "test/input/a_high_1", "test/input/a_low_1")
    assert pairs.keys() == {"1", "a_high_1", "a_low_1"}


@pytest.mark.parametrize("paths", [("1_gt", "1_low", "1_normal"), ("GT/1", "low/1", "normal/1")])
def test_normal_map_next_to_a_pair_is_ignored(paths):
    assert find_paths_by_id(*paths) == {"1": paths[:2]}


def test_scene_named_normal_stays_in_the_id():
    assert find_paths_by_id("GT/normal/1", "GT/hall/1", "input/normal/1", "input/hall/1").keys() == {
        "normal_1",
        "hall_1",
    }


@pytest.mark.parametrize("gt_path", ["test/Reference/1", "test/Reference/reference1"])
def test_directory_that_may_contain_the_only_gt_is_rejected(gt_path):
    with pytest.raises(UdcsitError, match=r"test/Reference/.*gives it no role"):
        find_paths_by_id("test/input/1", gt_path)


def test_predictions_next_to_test_inputs_are_ignored_if_gt_directory_is_recognized():
    pairs = find_paths_by_id("train/GT/1", "train/input/1", "test/input/2", "test/ours/2")
    assert pairs["2"] == (None, "test/input/2")


@pytest.mark.parametrize(
    ("directory", "expected_split"),
    [
        ("eval15", "validation"),
        ("val2017", "validation"),
        ("DIV2K_valid_HR", "validation"),
        ("test_data", "test"),
        ("TestSet", "test"),
        ("testset", "test"),
        ("RealBlur-Test", "test"),
        ("train/test_chart", "train"),
        ("train_val", None),
        ("contest", None),
        ("valley", None),
    ],
)
def test_split_is_inferred_from_directory_name(directory, expected_split):
    pairs = find_source_pairs("our485/gt/1", "our485/input/1", f"{directory}/gt/2", f"{directory}/input/2")
    assert {pair.id: pair.split for pair in pairs} == {"1": None, "2": expected_split}


@pytest.mark.parametrize(("directory", "expected_split"), [("eval15", "validation"), ("my_test_shoot", None)])
def test_split_is_inferred_from_common_parent_only_if_its_name_has_no_other_words(directory, expected_split):
    (pair,) = find_source_pairs(f"{directory}/gt/1", f"{directory}/input/1")
    assert pair.split == expected_split


@pytest.mark.parametrize(("directory", "expected_split"), [("val", "validation"), ("TestSet", "test"), ("a", "train")])
def test_role_directories_as_sources_take_the_split_of_their_parent(tmp_path, directory, expected_split):
    make_source(tmp_path / directory, [1])
    sources = [tmp_path / directory / role for role in ("GT", "input")]
    assert build(sources, tmp_path / "out", align="none", dry_run=True).pairs == {expected_split: 1}


def test_source_with_only_gts_lists_three_files():
    with pytest.raises(UdcsitError, match=r"^GT/0, GT/1, GT/2 and 47 more: .* have no inputs at all"):
        find_source_pairs(*(f"GT/{number}" for number in range(50)))
