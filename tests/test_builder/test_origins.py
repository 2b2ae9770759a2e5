"""Which pairs inherit an origin's settings and credits, and how the manifest and the card report them."""

import shutil
import tarfile

import numpy as np
import pytest

from support.pairs import assert_contains_pairs, make_annotation_row, make_pair, make_source, write_annotation_file
from udcsit_builder import Credit, build
from udcsit_datasets import UdcsitError, load_dataset

LAB_CREDIT = Credit(name="Own captures", authors="Our lab", license="cc-by-4.0", rehostable=True)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def full_size_pair():
    """(gt, lq) in UDC-SIT's frame shape, 4×1792×1280."""
    return [np.tile(frame, (1, 7, 5)) for frame in make_pair(1, (256, 256))]


def make_offset_source(directory, pair, *pair_numbers):
    """Write `pair` once for each of `pair_numbers`, with an offset that makes its pixels unique. Return `directory`."""
    for number in pair_numbers:
        for role, frame in zip(("GT", "input"), pair, strict=True):
            (directory / role).mkdir(parents=True, exist_ok=True)
            np.save(directory / role / f"{number}.npy", frame + np.uint16(number % 50))
    return directory


def count_pairs_by_setting(summary, setting):
    return {origin.settings[setting]: pair_count for origin, pair_count in summary.manifest.count_pairs_by_origin()}


def get_credit_names_by_id(summary):
    manifest = summary.manifest
    return {pair.id: [credit.name for credit in manifest.origins[pair.origin].credits] for pair in manifest.pairs}


@pytest.fixture(scope="module")
def extended_dataset(tmp_path_factory):
    """The summary and the pairs of an unaligned dataset, after a build without options added one pair."""
    directory = tmp_path_factory.mktemp("extended")
    pairs = make_source(directory / "a", [1, 2]) | make_source(directory / "b", [3])
    output = build(directory / "a", directory / "udcsit", align="none").output
    return build([output, directory / "b"], output), pairs


def test_added_pairs_inherit_the_settings(extended_dataset):
    summary, pairs = extended_dataset
    assert count_pairs_by_setting(summary, "align") == {"none": 3}
    assert_contains_pairs(load_dataset(summary.output), pairs)


def test_new_settings_are_rejected_when_every_pair_is_copied(extended_dataset):
    summary, _ = extended_dataset
    with pytest.raises(UdcsitError, match="copied as they are"):
        build(summary.output, summary.output, align="dft")


def test_pairs_built_with_different_settings_keep_their_own(tmp_path):
    for source, numbers in (("a", [1, 2]), ("b", [3]), ("c", [4])):
        make_source(tmp_path / source, numbers, size=(160, 160))
    build("a", warp="rigid", crop=(96, 96))
    summary = build(["udcsit", "b"], align="none")
    assert count_pairs_by_setting(summary, "warp") == {"rigid": 2, "none": 1}

    summary = build(["a", "b", "c"])
    assert count_pairs_by_setting(summary, "warp") == {"rigid": 3, "none": 1}
    assert len(summary.changes.kept) == 3
    card = (tmp_path / "udcsit/README.md").read_text()
    assert "| 3 | not stated | unknown | aligned and cropped to 96×96, with the GT resampled (rigid) |" in card
    assert "| 1 | not stated | unknown | not aligned, and cropped to 96×96 |" in card


def test_credit_persists_for_its_own_source_until_it_is_overridden(run_udcsit, tmp_path):
    make_source(tmp_path / "a", [1])
    make_source(tmp_path / "b", [3])
    build("a", align="none", credit=LAB_CREDIT)
    make_source(tmp_path / "a", [2])
    origin_counts = build("a").manifest.count_pairs_by_origin()
    assert [(origin.credits, pair_count) for origin, pair_count in origin_counts] == [([LAB_CREDIT], 2)]

    summary = build(["udcsit", "b"])
    assert summary.manifest.license == "cc-by-4.0; unknown"
    assert "1 with no owner" in summary.remarks[-1]

    assert build("udcsit", credit=LAB_CREDIT).manifest.license == "cc-by-4.0"
    run_udcsit("build", "udcsit", "--license", "mit")
    assert build("udcsit").manifest.credits == [LAB_CREDIT.model_copy(update={"license": "mit"})]


def test_udcsit_credit_needs_an_id_in_the_official_annotation_file(full_size_pair, tmp_path):
    source = make_offset_source(tmp_path / "UDC-SIT-style-own", full_size_pair, 1, 5002)
    assert get_credit_names_by_id(build(source)) == {"1": [], "5002": []}

    write_annotation_file(source / "annotation_udc_sit.csv", map(make_annotation_row, (1, 47)))
    assert get_credit_names_by_id(build(source)) == {"1": ["UDC-SIT"], "5002": []}

    later_source = make_offset_source(tmp_path / "held back", full_size_pair, 47)
    assert get_credit_names_by_id(build(["udcsit", later_source]))["47"] == ["UDC-SIT"]


def test_udcsit_credit_needs_the_official_frame_shape(tmp_path):
    annotation_file = write_annotation_file(tmp_path / "annotation_udc_sit.csv", map(make_annotation_row, (1, 47)))
    make_source(tmp_path / "small", [1])
    assert get_credit_names_by_id(build("small", annotations=annotation_file, align="none")) == {"1": []}


def test_udcsit_credit_is_detected_from_the_archive_layout(full_size_pair, tmp_path):
    source = make_offset_source(tmp_path / "pairs", full_size_pair, 23)
    with tarfile.open("download.tar", "w") as archive:
        archive.add(source, "UDC-SIT/training")
    assert build("download.tar").manifest.license == "cc-by-nc-sa-4.0"


def test_udcsit_credit_is_detected_from_a_renamed_annotation_file(full_size_pair, samples_directory, tmp_path):
    source = make_offset_source(tmp_path / "pairs", full_size_pair, 23)
    shutil.copy(samples_directory / "annotation_udc_sit.csv", source / "labels.csv")
    assert build(source).manifest.license == "cc-by-nc-sa-4.0"


def test_summary_reports_a_credit_only_when_it_is_replaced(tmp_path):
    make_source(tmp_path / "source", [1, 2])
    remarks = build("source", credit=LAB_CREDIT).remarks
    assert not any("instead of" in remark for remark in remarks)

    remarks = build("udcsit", "copy", credit=LAB_CREDIT.model_copy(update={"authors": "Others"})).remarks
    assert "2 get the given credit instead of Our lab (cc-by-4.0)" in remarks
