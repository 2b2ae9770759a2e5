"""A build needs --replace whenever it would discard stored pixels that its sources cannot produce again."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from support.downloads import make_feng_s, save_png
from support.pairs import (
    assert_contains_pairs,
    make_annotation_row,
    make_pair,
    make_source,
    read_directory,
    read_stored_columns,
    save_frame,
    write_lines,
)
from udcsit_builder import build, publish, simulate
from udcsit_builder.pipeline import commit
from udcsit_builder.sources.model import Frame
from udcsit_builder.sources.readers.dispatch import ConfiguredReader
from udcsit_datasets import UdcsitError, load_dataset
from udcsit_datasets.format.manifest import OriginRecord

SIZE = (40, 40)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def pairs():
    """The pairs of `udcsit`, which is built from `source`."""
    source_pairs = make_source(Path("source"), [1, 2], SIZE, make_annotation=make_annotation_row)
    build("source", align="none")
    return source_pairs


def assert_needs_replace(sources, **options):
    """Assert that the build fails with a request for --replace, and does not modify `udcsit`."""
    original_files = read_directory(Path("udcsit"))
    with pytest.raises(UdcsitError, match="add --replace"):
        build(sources, **options)
    assert read_directory(Path("udcsit")) == original_files


@pytest.mark.parametrize("sources", [["source"], ["udcsit", "source"]])
def test_reused_file_names_need_replace(pairs, sources):
    make_source(Path("source"), {"1": make_pair(51, SIZE), "2": make_pair(52, SIZE)})
    assert_needs_replace(sources)


def test_replacing_every_pair_keeps_no_old_label(pairs):
    Path("source/labels.csv").unlink()
    make_source(Path("source"), {"1": make_pair(51, SIZE), "2": make_pair(52, SIZE)})
    build(["udcsit", "source"], align="none", replace=True)
    assert read_stored_columns("udcsit", "glare") == {"train/1": None, "train/2": None}


def test_replacing_one_pair_reports_the_labels_that_it_keeps(pairs):
    make_source(Path("source"), {"2": make_pair(52, SIZE)})
    remarks = build("source", replace=True).remarks
    assert any(remark.startswith("1 have the labels of the pairs that they replace: 2") for remark in remarks)


@pytest.mark.parametrize("settings", [{"crop": (32, 32)}, {"black_level": 16}, {"planes": "RGGB"}])
def test_copy_with_different_settings_needs_replace(pairs, settings):
    build("source", "copy", align="none", **settings)
    assert_needs_replace("copy")


def test_copy_with_different_settings_needs_no_replace_when_the_files_are_also_a_source(pairs):
    build("source", "copy", align="none", crop=(32, 32))
    assert len(build(["copy", "source"]).changes.remade) == 2


def test_older_revision_with_different_black_level_needs_replace(pairs):
    publish("udcsit", "./lab", tag="v1")
    build("source", black_level=16)
    assert_needs_replace("lab@v1")


def test_cropped_export_with_different_crop_needs_replace(pairs):
    cropped_pairs = {pair_id: [frame[:, 4:36, 4:36] for frame in pair] for pair_id, pair in pairs.items()}
    make_source(Path("cropped"), cropped_pairs)
    assert_needs_replace("cropped", crop=(24, 24))


def test_drop_inherited_from_a_source_dataset_needs_replace(pairs):
    build("udcsit", "copy", annotations=write_lines(Path("drop.csv"), "id,drop", "2,yes"))
    assert_needs_replace("copy")


def test_dry_run_lists_pairs_of_a_cropped_copy_as_replaced(pairs):
    build("source", "copy", align="none", crop=(32, 32))
    changes = build("copy", dry_run=True).changes
    assert [pair_name.id for pair_name in changes.replaced] == ["1", "2"]


def test_repair_ignores_a_cropped_copy_beside_an_intact_one(pairs):
    build("source", "cropped", align="none", crop=(32, 32))
    build("udcsit", "intact")
    next(Path("udcsit/train").glob("*.arrow")).unlink()
    build(["cropped", "intact"], mend=True)
    assert_contains_pairs(load_dataset("udcsit"), pairs)


def test_different_psf_of_the_same_download_needs_no_replace():
    make_feng_s(Path("download"), train_scene_count=1, crops_per_scene=1)
    build("download")
    assert len(build("download", psf=1).changes.remade) == 3


def test_overwritten_simulation_kernel_needs_replace(pairs):
    save_frame(Path("psf.npy"), np.full((1, 3, 3), 1 / 9))
    simulate("udcsit", "twin", psf="psf.npy")
    save_frame(Path("psf.npy"), np.full((1, 5, 5), 1 / 25))
    with pytest.raises(UdcsitError, match="add --replace"):
        simulate("udcsit", "twin", psf="psf.npy")


@pytest.fixture
def images():
    """The GTs, by id, of the PNG pairs in `images`."""
    for seed in (1, 2):
        save_png(Path(f"images/input/{seed}.png"), seed, gain=0.7)
    return {str(seed): save_png(Path(f"images/GT/{seed}.png"), seed) for seed in (1, 2)}


def build_with_earlier_reader(monkeypatch, corrupt_frame, **options):
    """Build `images` as the previous ROW_ALGORITHM_VERSION, with a reader that applies `corrupt_frame` to pair 2."""
    read_correctly = ConfiguredReader.read_frame

    def read_incorrectly(reader):
        frame = read_correctly(reader)
        return corrupt_frame(frame) if reader.source_file.stem == "2" else frame

    def create_earlier_origin_record(recipe, **fields):
        return OriginRecord(recipe=recipe - 1, **fields)

    with monkeypatch.context() as patch:
        patch.setattr(ConfiguredReader, "read_frame", read_incorrectly)
        patch.setattr(commit, "OriginRecord", create_earlier_origin_record)
        return build("images", align="none", **options)


def flip_pixels(frame):
    return Frame(frame.pixels[:, ::-1], frame.encoding)


def change_white_level(frame):
    return Frame(frame.pixels, replace(frame.encoding, white_level=250.0))


@pytest.mark.parametrize("corrupt_frame", [flip_pixels, change_white_level])
def test_rows_of_an_earlier_reader_are_not_reused(images, monkeypatch, corrupt_frame):
    build_with_earlier_reader(monkeypatch, corrupt_frame)
    with pytest.raises(UdcsitError, match=r"(?s)1 pair \(train/2\).*this version reads"):
        build("images")
    build("images", replace=True)
    row = load_dataset("udcsit", split="train")[1]
    np.testing.assert_array_equal(row["gt"], images["2"])
    assert row["white_level"] == 255


def test_rebuilt_row_of_an_earlier_reader_keeps_its_overrides(images, monkeypatch):
    annotation_file = write_lines(Path("fix.csv"), "id,streak,scene", "2,yes,hall")
    build_with_earlier_reader(monkeypatch, flip_pixels, annotations=annotation_file)
    build("images", replace=True)
    assert read_stored_columns("udcsit", "streak", "scene")["train/2"] == (True, "hall")


def test_row_of_an_earlier_reader_in_a_source_dataset_is_not_reused(images, monkeypatch):
    build_with_earlier_reader(monkeypatch, flip_pixels)
    build(["udcsit", "images"], "copy")
    np.testing.assert_array_equal(load_dataset("copy", split="train")[1]["gt"], images["2"])


def test_new_algorithm_version_rebuilds_unaffected_rows_without_replace(images, monkeypatch):
    build_with_earlier_reader(monkeypatch, lambda frame: frame)
    pixel_hashes = read_stored_columns("udcsit", "pixel_hash")
    assert len(build("images").changes.remade) == 2
    assert read_stored_columns("udcsit", "pixel_hash") == pixel_hashes


def test_rows_of_the_current_algorithm_version_are_kept_without_decoding_their_files(images, monkeypatch):
    build("images", align="none")
    shutil.rmtree("udcsit/.udcsit")
    build("images")
    build("udcsit")
    monkeypatch.setattr(ConfiguredReader, "read_frame", None)
    assert len(build("images").changes.kept) == 2
