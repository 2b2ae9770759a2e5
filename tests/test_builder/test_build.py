"""Tests of `build` on directories of NumPy files."""

import shutil
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from support.pairs import (
    assert_contains_pairs,
    make_annotation_row,
    make_pair,
    make_source,
    read_directory,
    save_frame,
    write_annotation_file,
)
from trials import crop_with_shift
from udcsit_builder import Credit, build
from udcsit_builder.sources.model import SourceFile
from udcsit_builder.sources.readers.npy import convert_planes
from udcsit_datasets import UdcsitError, load_dataset


@pytest.fixture
def source_directory(tmp_path):
    make_source(tmp_path / "source", [1, 2, 3])
    return tmp_path / "source"


@pytest.fixture(scope="module")
def real_build(samples_directory, previews, tmp_path_factory):
    """A build of the real previews with random `shifts`: its `summary`, and `ds` as upstream `datasets` loads it."""
    directory = tmp_path_factory.mktemp("real-build")
    pair_ids = [pair_id for pair_id, _, _ in previews]
    shifts = dict(zip(pair_ids, np.random.default_rng(0).integers(-24, 25, (50, 2)), strict=True))
    pairs = {pair_id: crop_with_shift(gt, lq, shifts[pair_id], 24) for pair_id, gt, lq in previews}
    make_source(directory / "source", pairs)
    annotation_file = samples_directory / "annotation_udc_sit.csv"
    summary = build(directory / "source", directory / "udcsit", annotations=annotation_file)
    return SimpleNamespace(shifts=shifts, summary=summary, ds=datasets.load_dataset(str(directory / "udcsit")))


def test_summary_reports_alignment_method_and_crop_size(real_build):
    assert real_build.summary.remarks[0] == "50 aligned (dft) and cropped to 320×192"


def test_annotation_records_without_files_are_pending(real_build):
    assert len(real_build.summary.manifest.awaited) == 2290


def test_upstream_loader_returns_realigned_real_pairs(real_build, previews):
    expected_pairs = {pair_id: (gt[:, 63:383, 63:255], lq[:, 63:383, 63:255]) for pair_id, gt, lq in previews}
    assert_contains_pairs(real_build.ds, expected_pairs)


def test_shift_column_matches_the_true_shifts(real_build):
    for row in real_build.ds["validation"].select_columns(["id", "shift"]):
        assert row["shift"] == pytest.approx(real_build.shifts[row["id"]], abs=0.5)


def test_label_columns_match_the_official_annotation_file(real_build, samples_directory):
    lines = (samples_directory / "annotation_udc_sit.csv").read_text().split()
    records = [line.split(",") for line in lines]
    label_values_by_id = {record[0]: record[2:] for record in records}
    for row in real_build.ds["validation"].remove_columns(["lq", "gt"]):
        # The official file numbers the environments 1 and 3, and the times of day from 1.
        label_values = [
            1 + 2 * row["environment"],
            1 + row["time_of_day"],
            row["glare"],
            row["shimmer"],
            row["streak"],
            row["light_source"],
        ]
        assert label_values == list(map(int, label_values_by_id[row["id"]]))


def test_official_frames_are_unchanged_and_captures_are_cropped_to_official_size(tmp_path):
    official_pair = make_pair(1, (1792, 1280), (2, 0))
    captured_gt, captured_lq = make_pair(2, (2016, 1512), (-24, 11))
    make_source(tmp_path / "source", {"1": official_pair, "2": (captured_gt, captured_lq)})
    write_annotation_file(tmp_path / "source/annotation_udc_sit.csv", [make_annotation_row(1)])
    ds = load_dataset(build(tmp_path / "source", tmp_path / "out").output)
    assert [(row["orientation"], row["bayer_pattern"]) for row in ds["train"]] == [(2, "GBRG"), (1, "GRBG")]
    cropped_pair = (captured_gt[:, 112:1904, 116:1396], captured_lq[:, 88:1880, 127:1407])
    assert_contains_pairs(ds, {"1": official_pair, "2": cropped_pair})
    assert ds["train"]["residual"][:] == pytest.approx([2, 0], abs=0.1)


@pytest.fixture(scope="module")
def irregular_build(tmp_path_factory):
    """A build of an unlabeled source with varied array layouts, mixed-case directories and file manager metadata.

    The output directory is inside the source directory.
    """
    source = tmp_path_factory.mktemp("irregular") / "my data"
    role_directories = [source / "Validation" / role for role in ("Gt", "INPUT")]
    for directory in role_directories:
        directory.mkdir(parents=True)
        for ignored_name in (".DS_Store", "._1.npy", "Thumbs.db"):
            (directory / ignored_name).write_text("x")
    layout_converters = [
        lambda frame: frame,
        lambda frame: frame.astype("f8").transpose(1, 2, 0),
        lambda frame: np.asfortranarray(frame, "i4"),
        lambda frame: frame.astype(">f4").transpose(1, 2, 0).copy(),
    ]
    pairs = {f"Café {seed}": make_pair(seed) for seed in range(4)}
    for (pair_id, pair), convert_layout in zip(pairs.items(), layout_converters, strict=True):
        for directory, frame in zip(role_directories, pair, strict=True):
            np.save(directory / pair_id, convert_layout(frame))
    output = build(source, source / "out", align="none").output
    return SimpleNamespace(source=source, output=output, pairs=pairs, ds=load_dataset(output))


def test_build_accepts_any_array_layout_letter_case_and_ignored_files(irregular_build):
    assert_contains_pairs({"validation": irregular_build.ds["validation"]}, irregular_build.pairs)


def test_rebuild_ignores_output_directory_inside_the_source(irregular_build):
    assert build(irregular_build.source, irregular_build.output, align="none").shards_written == 0


def test_label_is_null_without_annotation_file(irregular_build):
    assert irregular_build.ds["validation"].with_format(None)[0]["glare"] is None


@given(
    st.floats(-2, 70000) | st.integers(-70000, 140000) | st.sampled_from([np.nan, np.inf, 65535.0, -0.0]), st.booleans()
)
def test_raw_value_is_converted_exactly_or_rejected(value, is_channels_last):
    if is_channels_last:
        planes = np.zeros((5, 6, 4), type(value)).transpose(2, 0, 1)
    else:
        planes = np.zeros((4, 5, 6), type(value))
    planes[2, 3, 4] = value
    source_file = SourceFile("7.npy", ("7.npy",), None, "")
    if 0 <= value <= 65535 and value % 1 == 0:
        np.testing.assert_array_equal(convert_planes(source_file, planes, "uint16"), planes)
    else:
        with pytest.raises(UdcsitError, match=r"7\.npy: it holds .* row 3, column 4"):
            convert_planes(source_file, planes, "uint16")


def write_oversized_npy_header(path):
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6, 4)})


@pytest.mark.parametrize(
    ("invalidate_input", "message"),
    [
        (lambda path: path.unlink(), r"GT/2.npy: no input"),
        (lambda path: (path.parent.parent / "GT/2.npy").unlink(), "no GT of the same name"),
        (lambda path: save_frame(path, np.zeros((4, 90, 80))), "its shape is"),
        (lambda path: save_frame(path, np.full((4, 96, 80), np.nan)), "NaN"),
        (lambda path: save_frame(path, np.full((4, 96, 80), 0.5)), "--dtype float32"),
        (lambda path: save_frame(path, np.full((4, 96, 80), 4095)), "--white-level"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "truncated"),
        (lambda path: path.write_bytes(b""), "not a NumPy"),
        (lambda path: np.save(path, np.array([{}]), allow_pickle=True), "pickled"),
        (write_oversized_npy_header, "declares the shape"),
        (lambda path: make_source(path.parent.parent, [2], size=(64, 64)), "Give one size"),
    ],
)
def test_build_names_invalid_file_and_creates_no_output(source_directory, tmp_path, invalidate_input, message):
    invalidate_input(source_directory / "input" / "2.npy")
    with pytest.raises(UdcsitError, match=message) as error:
        build(source_directory, tmp_path / "out", align="none")
    assert "2.npy" in str(error.value)
    assert not (tmp_path / "out").exists()


def test_build_stores_float32_frames_with_the_given_white_level(tmp_path):
    normalized_pair = tuple(frame / np.float32(1023) for frame in make_pair(1))
    pairs = make_source(tmp_path / "source", {"1": normalized_pair})
    summary = build(tmp_path / "source", tmp_path / "out", align="none", dtype="float32", white_level=1)
    ds = load_dataset(summary.output)
    assert_contains_pairs(ds, pairs)
    assert ds["train"][0]["white_level"] == 1


@pytest.mark.parametrize("file_name", ["notes.txt", "manifest.json"])
def test_build_rejects_output_directory_that_is_not_a_dataset(source_directory, tmp_path, file_name):
    output_directory = tmp_path / "out"
    output_directory.mkdir()
    (output_directory / file_name).write_text("{}")
    with pytest.raises(UdcsitError, match=r"not (a|the manifest of a) udcsit dataset"):
        build(source_directory, output_directory)
    assert [path.name for path in output_directory.iterdir()] == [file_name]


def test_build_rejects_insufficient_disk_space(source_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(UdcsitError, match="not enough disk space"):
        build(source_directory, tmp_path / "out", align="none")


def test_swapped_roles_are_rejected_until_check_roles_is_disabled(tmp_path):
    make_source(tmp_path / "source", {str(seed): make_pair(seed)[::-1] for seed in range(5)})
    for _ in range(2):
        with pytest.raises(UdcsitError, match="swapped"):
            build(tmp_path / "source", tmp_path / "out", align="none")
    assert build(tmp_path / "source", tmp_path / "out", align="none", check_roles=False).shards_written == 0


def test_alignment_failure_is_excluded_until_an_override_gives_its_shift(tmp_path):
    size = (160, 130)
    pairs = {str(number): make_pair(number, size, (number, -number)) for number in (1, 2, 3)}
    gt, _ = make_pair(4, size)
    _, unrelated_lq = make_pair(5, size)
    pairs["4"] = (gt, unrelated_lq)
    make_source(tmp_path / "source", pairs)
    manifest = build(tmp_path / "source", tmp_path / "out").manifest
    assert [pair.id for pair in manifest.left_out] == ["4"]
    assert manifest.left_out[0].reason.startswith("no reliable match")
    assert build(tmp_path / "source", tmp_path / "out").manifest == manifest

    overrides_file = tmp_path / "overrides.csv"
    overrides_file.write_text("id,dy,dx,drop\n4,5,-6,\n2,,,yes\n")
    manifest = build(tmp_path / "source", tmp_path / "out", overrides=overrides_file).manifest
    assert [(override.id, override.shift) for override in manifest.overrides] == [("2", None), ("4", (5, -6))]
    ds = load_dataset(tmp_path / "out", split="train")
    assert list(ds["id"]) == ["1", "3", "4"]
    assert ds[2]["applied_shift"].tolist() == [5, -6]
    np.testing.assert_array_equal(ds[2]["lq"], unrelated_lq[:, 37:133, 27:91])


def test_build_rejects_conflicting_annotation_records(source_directory, tmp_path):
    rows = [make_annotation_row(1), make_annotation_row(2), [1, *make_annotation_row(2)[1:]]]
    annotation_file = write_annotation_file(tmp_path / "annotations.csv", rows)
    with pytest.raises(UdcsitError, match=r"row 4: it disagrees with .*row 2"):
        build(source_directory, tmp_path / "out", annotations=annotation_file)


def test_build_rejects_duplicate_id_across_sources(source_directory, tmp_path):
    make_source(tmp_path / "second-source", [2])
    with pytest.raises(UdcsitError, match="same name"):
        build([source_directory, tmp_path / "second-source"], tmp_path / "out")


@pytest.mark.parametrize("worker_count", [1, 5])
def test_build_is_reproducible_and_does_not_modify_its_source(small_dataset, tmp_path, worker_count):
    """The output bytes depend on neither the worker count nor the paths of the source and the output."""
    original_source_files = read_directory(small_dataset.source)
    source = shutil.copytree(small_dataset.source, tmp_path / "copy")
    build(source, tmp_path / "out", align="none", workers=worker_count)
    assert read_directory(tmp_path / "out") == read_directory(small_dataset.directory)
    assert read_directory(source) == original_source_files


@pytest.fixture(scope="module")
def dataset_card(tmp_path_factory):
    """The `metadata` and `body` of the card of three pairs whose credit contains YAML, HTML and Markdown syntax."""
    directory = tmp_path_factory.mktemp("card")
    make_source(directory / "source", [1, 2, 3])
    credit = Credit(name="a: [b]", authors="<script>x</script>\n# [me](http://x)", license="mine: all", rehostable=True)
    summary = build(directory / "source", directory / "out", align="none", credit=credit)
    _, front_matter, body = (summary.output / "README.md").read_text().split("---\n", 2)
    return SimpleNamespace(metadata=yaml.safe_load(front_matter), body=body)


def test_card_declares_custom_license_as_other(dataset_card):
    assert dataset_card.metadata["license"] == "other"


def test_card_escapes_markup_in_credit(dataset_card):
    assert dataset_card.metadata["pretty_name"] == "a: [b]"
    assert "<script>" not in dataset_card.body
    assert "[me](" not in dataset_card.body


def test_card_names_the_configs_that_the_viewer_can_show(dataset_card):
    config_names = [config["config_name"] for config in dataset_card.metadata["configs"]]
    assert config_names == ["default", "annotations", "preview"]
    assert "viewer can show only the `preview` and `annotations` configs" in dataset_card.body


def test_card_lists_total_pair_count(dataset_card):
    assert "| Total | 3 | 3 |" in dataset_card.body
