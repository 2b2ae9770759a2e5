"""Overrides from an annotation file persist until a later annotation file changes them."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from support.pairs import (
    make_annotation_row,
    make_download,
    make_pair,
    make_source,
    read_directory,
    read_stored_columns,
    write_annotation_file,
    write_lines,
)
from udcsit_builder import build, publish
from udcsit_datasets import UdcsitError, load_dataset
from udcsit_datasets.labels import LABELS

PAIR_NUMBERS = (1, 2, 3, 4, 41)


@pytest.fixture
def initial_build(tmp_path, monkeypatch):
    """A build of `source` into `udcsit`, both in `tmp_path`, which becomes the working directory."""
    monkeypatch.chdir(tmp_path)
    make_source(tmp_path / "source", PAIR_NUMBERS, make_annotation=make_annotation_row)
    return build("source", align="none", crop=(80, 64))


def apply_overrides(*lines, source="udcsit", option="annotations"):
    """Rebuild `udcsit` from `source`, and pass an annotation file of `lines` as the parameter named `option`."""
    annotation_file = write_lines(Path.cwd() / "overrides.csv", *lines)
    return build(source, **{option: annotation_file})


def read_labels(directory):
    """Return a dictionary of each pair's labels, by "split/id"."""
    rows = read_stored_columns(directory, *LABELS)
    return {key: dict(zip(LABELS, values, strict=True)) for key, values in rows.items()}


def read_labels_and_hashes(directory):
    """Return a tuple of each pair's labels and pixel hash, by "split/id"."""
    return read_stored_columns(directory, *LABELS, "pixel_hash")


@pytest.mark.parametrize("option", ["annotations", "overrides"])
@pytest.mark.parametrize("source", ["source", "udcsit"])
def test_only_nonempty_annotation_values_are_applied(initial_build, source, option):
    expected_labels = read_labels("udcsit")
    expected_labels["train/1"]["streak"] = True
    expected_labels["test/2"] = expected_labels.pop("train/2") | {"glare": None}
    del expected_labels["train/3"]
    lines = ["id,Dataset,Streak,Glare,drop", "1,,yes,,", "2,test,,unknown,", "3,,,,yes"]
    apply_overrides(*lines, source=source, option=option)
    assert read_labels("udcsit") == expected_labels


def test_overrides_persist_in_rebuilds_from_every_source_type(initial_build, tmp_path):
    publish("udcsit", "./lab", tag="old")
    lines = ["id,split,streak,glare,dy,dx,drop", "1,,1,unknown,,,", "2,test,,,,,", "3,,,,,,yes", "4,,,,2,-3,"]
    apply_overrides(*lines, source="source")
    expected_rows = read_labels_and_hashes("udcsit")
    _, lq = make_pair(4)
    np.testing.assert_array_equal(load_dataset("udcsit")["train"][1]["lq"], lq[:, 10:90, 5:69])

    make_download(tmp_path / "download", PAIR_NUMBERS)
    make_source(tmp_path / "train", PAIR_NUMBERS)
    for sources in (["source"], ["download"], ["udcsit", "train"], ["lab@old"], ["lab@old", "source"], ["udcsit"]):
        shutil.rmtree("udcsit/.udcsit")
        assert build(sources).shards_written == 0, sources
        assert read_labels_and_hashes("udcsit") == expected_rows, sources

    publish("udcsit", "./lab", tag="new")
    build(["lab@new", "source"], "copy")
    assert read_labels_and_hashes("copy") == expected_rows


def test_later_annotation_file_reverts_any_override_given_the_source_files(initial_build):
    original_rows = read_labels_and_hashes("udcsit")
    header = "id,split,streak,dy,dx,drop"
    apply_overrides(header, "1,,1,,,", "2,test,,,,", "3,,,,,yes", "4,,,2,-3,", source="source")
    with pytest.raises(UdcsitError, match="dropped, so it needs its source files"):
        apply_overrides("id,dy,dx,drop", "3,,,no")
    with pytest.raises(UdcsitError, match="needs its input and GT"):
        apply_overrides("id,dy,dx,drop", "4,1,1,")

    apply_overrides(header, "1,,0,,,", "2,train,,,,", "3,,,,,no", "4,,,unknown,unknown,", source="source")
    assert read_labels_and_hashes("udcsit") == original_rows
    build("source")
    assert read_labels_and_hashes("udcsit") == original_rows


def test_overrides_of_newer_revision_are_applied_to_older_copy(initial_build):
    shutil.copytree("udcsit", "older")
    apply_overrides("id,streak,drop", "1,1,", "2,,yes")
    build("udcsit", "older", replace=True)
    build("udcsit")
    assert read_directory(Path("older")) == read_directory(Path("udcsit"))


def test_only_changed_values_in_source_annotation_file_replace_overrides(initial_build, tmp_path):
    apply_overrides("id,light source", "1,none", "2,none")
    assert "2 keep an override" in build("source").remarks[0]
    rows = [[1, "", "", "", "", "", "", 3], make_annotation_row(2), [3, "test", 3]]
    write_annotation_file(tmp_path / "source/labels.csv", rows)
    build("source")
    labels = read_stored_columns("udcsit", "light_source", "environment")
    assert [labels[key] for key in ("train/1", "train/2", "test/3", "train/4")] == [(3, 0), (0, 0), (3, 1), (0, 0)]


def test_applied_annotation_files_may_remain_in_the_source_directory(initial_build, tmp_path):
    for streak in (1, 0):
        annotation_file = write_lines(tmp_path / f"source/fix{streak}.csv", "id,streak", f"1,{streak}")
        build("source", annotations=annotation_file)
        build("source")
        assert read_stored_columns("udcsit", "streak")["train/1"] == streak


def test_pending_annotations_are_reported_and_applied_when_files_are_added(initial_build, tmp_path):
    """The id "4l", the column "Streek" and the id "4I" are typos, which the build must name."""
    remarks = apply_overrides("id,split,streak,Streek", "47,test,1,", "4l,,1,", "48,test,1,").remarks
    assert remarks[0].endswith("are kept: 4l, 47, 48")
    assert remarks[1].endswith("ignored the columns Streek")
    with pytest.raises(UdcsitError, match=r"row 2: '4I' is not among the pairs"):
        apply_overrides("id,drop", "4I,yes")

    make_source(tmp_path / "held back", [47, 48])
    write_lines(tmp_path / "held back/labels.csv", "id,streak,glare", "48,0,1")
    build(["udcsit", "held back"])
    labels = read_stored_columns("udcsit", "streak", "glare")
    assert labels["test/47"] == (True, None)
    assert labels["test/48"] == (True, True)


def test_override_persists_when_pair_is_removed_and_added_again(initial_build, tmp_path):
    apply_overrides("id,streak", "1,1")
    make_source(tmp_path / "subset", [2])
    build("subset", replace=True)
    build("source")
    assert read_stored_columns("udcsit", "streak")["train/1"] is True


def test_unrelated_replacement_dataset_inherits_no_overrides(initial_build, tmp_path):
    apply_overrides("id,streak,drop", "1,1,", "2,,yes")
    make_source(tmp_path / "unrelated", {str(number): make_pair(number + 70, (128, 128)) for number in (1, 2)})
    replaced_directory = build("unrelated", replace=True).output
    new_directory = build("unrelated", "new").output
    assert read_directory(replaced_directory) == read_directory(new_directory)


def test_annotations_are_matched_by_split_if_ids_repeat_across_splits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for split, seed_offset in (("train", 0), ("test", 10)):
        make_source(tmp_path / split, {str(number): make_pair(number + seed_offset) for number in (1, 2)})
    write_lines(tmp_path / "train/labels.csv", "id,split,light", "1,train,0", "2,train,1", "1,test,2", "2,test,3")
    build("train", align="none")
    build("udcsit", "copy")
    build(["copy", "test"], "copy")
    assert read_stored_columns("copy", "light_source") == {"train/1": 0, "train/2": 1, "test/1": 2, "test/2": 3}

    annotation_file = write_lines(tmp_path / "overrides.csv", "id,light", "1,3")
    with pytest.raises(UdcsitError, match="needs a Dataset column"):
        build("copy", "copy", annotations=annotation_file)

    write_lines(annotation_file, "id,split,light", "1,test,0")
    build("copy", "copy", annotations=annotation_file)
    build(["train", "test"], "copy")
    assert read_stored_columns("copy", "light_source")["test/1"] == 0
