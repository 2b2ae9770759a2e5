"""Building from an export reproduces the exported dataset."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from support.dng import write_dng
from support.downloads import make_feng_s, save_png
from support.pairs import generate_scene, make_annotation_row, make_pair, make_source, read_stored_columns, write_lines
from udcsit_builder import Credit, build, export, simulate
from udcsit_builder.sources.tables.annotations import encode_official_annotations
from udcsit_datasets import UdcsitError
from udcsit_datasets.format.encoding import ENCODING_COLUMNS
from udcsit_datasets.format.manifest import Manifest
from udcsit_datasets.labels import LABELS

LAB_CREDIT = Credit(name="Lab captures", authors="A lab", license="cc-by-4.0", rehostable=True)
PAIR_IDS = st.text(st.sampled_from("01,. -='~$aA字#é") | st.characters(), min_size=1, max_size=6)


def make_shifted_source(directory):
    pairs = {str(number): make_pair(number, (160, 130), (number % 5, 2)) for number in (1, 2, 41)}
    make_source(directory, pairs, make_annotation=make_annotation_row)


def make_masked_image_source(directory):
    for role, gain in (("AlignFormer", 1), ("lq", 0.6), ("mask", 1.5)):
        save_png(directory / role / "train/1.png", 0, gain=gain)


def make_dng_source(directory):
    for role, gain, haze in (("GT", 4, 0), ("input", 3, 200)):
        mosaic = gain * generate_scene(0, (200, 200))[0] + haze
        write_dng(directory / role / "a.dng", mosaic, "BGGR", black_levels=(60, 61, 62, 63), orientation=6)


def make_feng_s_source(directory):
    make_feng_s(directory, 1, 1)


def read_exported_properties(directory):
    """Return the properties of a dataset that an export must preserve."""
    manifest = Manifest.from_directory(directory)
    return {
        "rows": read_stored_columns(directory, "pixel_hash", *ENCODING_COLUMNS, *LABELS),
        "credits": manifest.credits,
        "license": manifest.license,
        "simulated": manifest.simulated,
        "credits_by_pair": dict(manifest.get_credits_by_pair()),
    }


def quote_csv_value(value):
    escaped = value.replace('"', '""')
    return f'"{escaped}"'


@pytest.mark.parametrize("is_twin", [False, True])
@pytest.mark.parametrize(
    "write_source", [make_shifted_source, make_masked_image_source, make_dng_source, make_feng_s_source]
)
def test_export_round_trip_preserves_pixels_labels_and_credits(tmp_path, write_source, is_twin):
    write_source(tmp_path / "source")
    dataset_directory = build(tmp_path / "source", tmp_path / "original", credit=LAB_CREDIT).output
    if is_twin:
        dataset_directory = simulate(dataset_directory, tmp_path / "twin").output
    expected = read_exported_properties(dataset_directory)

    export(dataset_directory, tmp_path / "export")
    archive = shutil.make_archive(tmp_path / "archive", "zip", tmp_path / "export")
    for source in (tmp_path / "export", archive):
        assert read_exported_properties(build(source, tmp_path / "rebuilt").output) == expected
    assert build(tmp_path / "export/training", tmp_path / "train_only").manifest.credits == expected["credits"]


@settings(max_examples=15)
@given(st.lists(PAIR_IDS, min_size=1, max_size=4))
@example(["1,204", "字" * 100, "=1+1", "~$a"])
@example(["01", "1", "1.npy", "'1"])
def test_export_round_trip_preserves_any_valid_id(tmp_path_factory, pair_ids):
    directory = tmp_path_factory.mktemp("ids")
    make_source(directory / "source", range(len(pair_ids)), (32, 32))
    rows = [
        f"{quote_csv_value(pair_id)},GT/{index}.npy,input/{index}.npy,{index % 4}"
        for index, pair_id in enumerate(pair_ids)
    ]
    pair_table = write_lines(directory / "source/pairs.csv", "id,gt,input,light", *rows)
    try:
        build(pair_table, directory / "original", align="none")
    except UdcsitError:
        # Generated ids may be invalid, but the explicit examples must build.
        assert "1,204" not in pair_ids
        assert "01" not in pair_ids
        return
    export(directory / "original", directory / "export")
    rebuilt_directory = build(directory / "export", directory / "rebuilt").output
    assert read_exported_properties(rebuilt_directory) == read_exported_properties(directory / "original")


def test_build_reports_id_reformatted_by_spreadsheet(tmp_path):
    make_source(tmp_path / "source", {"1204": make_pair(1)})
    row = {"id": "1,204", "split": "test", **dict.fromkeys(LABELS, np.int8(0))}
    (tmp_path / "source/labels.csv").write_bytes(encode_official_annotations([row]))
    with pytest.raises(UdcsitError, match="row 2: the id '1,204' looks reformatted"):
        build(tmp_path / "source", tmp_path / "out")


@pytest.fixture(scope="module")
def full_export(small_dataset, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export") / "all"
    pair_count = export(small_dataset.directory, directory)
    return SimpleNamespace(directory=directory, pair_count=pair_count)


def test_export_returns_pair_count(full_export):
    assert full_export.pair_count == 48


def test_exported_file_equals_official_file(small_dataset, full_export):
    expected = (small_dataset.source / "GT/41.npy").read_bytes()
    assert (full_export.directory / "validation/GT/41.npy").read_bytes() == expected


def test_build_from_export_has_same_manifest(small_dataset, full_export, tmp_path):
    manifest = build(full_export.directory, tmp_path / "rebuilt", align="none").manifest
    assert manifest == Manifest.from_directory(small_dataset.directory)


def test_export_filters_by_split_and_labels(small_dataset, tmp_path):
    where = {"streak": True, "environment": "outdoor"}
    export(small_dataset.directory, tmp_path / "subset", split="train", where=where)
    assert sorted(path.name for path in tmp_path.glob("subset/*/input/*")) == ["20.npy", "40.npy"]


def test_export_rejects_non_empty_directory(small_dataset, full_export):
    with pytest.raises(UdcsitError, match="not an empty directory"):
        export(small_dataset.directory, full_export.directory)
