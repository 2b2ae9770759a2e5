"""A build removes or replaces no stored pair without --replace, and ignores none of its sources."""

import json
import re
import shlex
import shutil
import tarfile

import cv2
import numpy as np
import pytest

from support.pairs import (
    assert_contains_pairs,
    make_annotation_row,
    make_download,
    make_pair,
    make_source,
    read_directory,
    read_stored_columns,
    save_frame,
    write_lines,
)
from udcsit_builder import build, simulate
from udcsit_datasets import UdcsitError, load_dataset


@pytest.fixture
def pairs(tmp_path, monkeypatch):
    """The pairs of `udcsit`, which is built from `source`: ids 1 to 3 in train and 41 in validation."""
    monkeypatch.chdir(tmp_path)
    source_pairs = make_source(tmp_path / "source", [1, 2, 3, 41], make_annotation=make_annotation_row)
    build("source", align="none")
    return source_pairs


def read_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}


def get_changed_pairs(summary):
    """Return the "split/id" names of the changed pairs by type of change, without empty types."""
    return {
        change_type: [str(name) for name in pair_names]
        for change_type, pair_names in vars(summary.changes).items()
        if pair_names and change_type != "kept"
    }


def test_removal_is_rejected_with_commands_that_succeed(pairs, run_udcsit, tmp_path):
    test_pairs = make_source(tmp_path / "my test" / "test", [47])
    original_files = read_directory(tmp_path / "udcsit")
    message, _ = run_udcsit("build", "my test", "--align", "none")
    assert "remove 4 pairs (train/1, train/2, train/3, validation/41)" in message
    assert "--replace" in message
    assert read_directory(tmp_path / "udcsit") == original_files

    for suggested_command in re.findall(r": udcsit (.*)", message):
        status, _ = run_udcsit(*shlex.split(suggested_command))
        assert status == 0
    assert_contains_pairs(load_dataset("udcsit"), pairs | test_pairs)
    assert_contains_pairs(load_dataset("udcsit-2"), test_pairs)

    _, stdout = run_udcsit("build", "my test", "--replace")
    assert "4 removed: train/1" in stdout
    assert_contains_pairs(load_dataset("udcsit"), test_pairs)


def test_different_pixels_under_a_stored_id_need_replace_for_every_source_type(pairs, tmp_path):
    simulate("udcsit", "twin")
    shutil.copytree("source", "edited")
    make_source(tmp_path / "edited", {"2": make_pair(77)})
    original_files = read_directory(tmp_path / "udcsit")
    annotation_file = write_lines(tmp_path / "fix.csv", "id,streak", "1,1")
    for sources, pair_count in ((["twin"], 4), (["udcsit", "twin"], 4), (["edited"], 1), (["edited", "udcsit"], 1)):
        with pytest.raises(UdcsitError, match=f"replace the pixels of {pair_count} pair"):
            build(sources, annotations=annotation_file)
    assert read_directory(tmp_path / "udcsit") == original_files

    assert get_changed_pairs(build("edited", replace=True)) == {"replaced": ["train/2"]}
    build("twin", replace=True)
    assert read_directory(tmp_path / "udcsit") == read_directory(tmp_path / "twin")


def test_moving_cropping_and_dropping_need_no_replace(pairs, tmp_path):
    revision = build("source").manifest.revision
    shutil.move("source", "moved")
    summary = build("moved")
    assert summary.manifest.revision == revision
    assert summary.shards_written == 0
    assert get_changed_pairs(summary) == {}

    assert len(build("moved", crop=(96, 64)).changes.remade) == 4

    for role in ("GT", "input"):
        (tmp_path / "moved" / role / "3.npy").unlink()
    summary = build("moved", crop="auto", annotations=write_lines(tmp_path / "drop.csv", "id,drop", "3,yes"))
    assert get_changed_pairs(summary)["left_out"] == ["train/3"]
    assert_contains_pairs(load_dataset("udcsit"), {pair_id: pairs[pair_id] for pair_id in ("1", "2", "41")})


def test_same_pixels_in_another_array_layout_are_no_change(pairs, tmp_path):
    for pair_id, frames in pairs.items():
        for role, frame in zip(("GT", "input"), frames, strict=True):
            (tmp_path / "planes" / role).mkdir(parents=True, exist_ok=True)
            np.save(tmp_path / "planes" / role / pair_id, frame)
    shutil.rmtree("udcsit/.udcsit")
    summary = build("planes")
    assert get_changed_pairs(summary) == {}
    assert summary.shards_written == 0


def test_adding_gt_to_a_test_split_needs_no_replace_but_removing_it_does(tmp_path):
    source = tmp_path / "test"
    output = tmp_path / "out"
    gt, lq = make_pair(1)
    save_frame(source / "input/1.npy", lq)
    build(source, output, align="none")

    save_frame(source / "GT/1.npy", gt)
    build(source, output)
    assert_contains_pairs(load_dataset(output), {"1": (gt, lq)})

    shutil.rmtree(source / "GT")
    with pytest.raises(UdcsitError, match="replace the pixels"):
        build(source, output)


def test_settings_that_exclude_a_stored_pair_need_replace(tmp_path):
    source = tmp_path / "source"
    make_source(source, {str(number): make_pair(number, (160, 130), shift=(number, 0)) for number in (1, 12)})
    output = build(source, tmp_path / "out").output
    original_files = read_directory(output)
    with pytest.raises(UdcsitError, match=r"(?s)remove 1 pair \(train/12\).*no longer match"):
        build(source, output, max_shift=5)
    assert read_directory(output) == original_files

    summary = build(source, output, max_shift=5, replace=True)
    assert get_changed_pairs(summary)["removed"] == ["train/12"]


def test_dry_run_prints_the_plan_of_the_build_without_writing(pairs, run_udcsit, tmp_path):
    make_download(tmp_path / "download", (1, 2, 3, 4, 42))
    write_lines(tmp_path / "fix.csv", "id,split,streak,drop", "1,test,,", "2,,yes,", "3,,,yes")
    command = ("build", "download", "--annotations", "fix.csv")
    original_times = read_modification_times(tmp_path)

    status, plan_text = run_udcsit(*command, "--dry-run")
    _, plan_json = run_udcsit(*command, "--dry-run", "--json")
    new_output_status, _ = run_udcsit(*command, "--dry-run", "-o", "new", "--align", "none")
    assert status == 0
    assert new_output_status == 0
    assert read_modification_times(tmp_path) == original_times
    for line in ("2 added: train/4, validation/42", "1 relabelled: train/2", "1 moved: test/1", "excluded 3"):
        assert line in plan_text
    assert "needs --replace, since it would remove 1 pair (validation/41)" in plan_text

    _, result_json = run_udcsit(*command, "--replace", "--json")
    plan = json.loads(plan_json)
    result = json.loads(result_json)
    for key in ("pairs", "changes", "left_out", "shards_written"):
        assert plan[key] == result[key]


def test_archives_are_read_together_with_a_pair_list_and_directories(tmp_path):
    _, pairs = make_download(tmp_path / "download", (1, 41), slice_count=2)
    pairs |= make_source(tmp_path / "download" / "test", [47])
    pairs |= make_source(tmp_path / "listed", [99])
    write_lines(tmp_path / "listed" / "pairs.csv", "GT,input", "GT/99.npy,input/99.npy")
    pairs |= make_source(tmp_path / "unpacked", [98])
    (tmp_path / "download" / "validation").mkdir()
    with tarfile.open(tmp_path / "download" / "validation" / "more.tar", "w") as archive:
        archive.add(tmp_path / "unpacked", ".")

    output = build([tmp_path / "download", tmp_path / "listed"], tmp_path / "out", align="none").output
    assert_contains_pairs(load_dataset(output), pairs)
    assert read_stored_columns(output).keys() == {"train/1", "train/99", "validation/41", "validation/98", "test/47"}


def test_archive_and_its_extracted_copy_are_one_source_only_while_identical(tmp_path):
    download = tmp_path / "download"
    (archive_path,), pairs = make_download(download)
    with tarfile.open(archive_path) as archive:
        archive.extractall(download, filter="data")
    output = build(download, tmp_path / "out", align="none").output
    assert_contains_pairs(load_dataset(output), pairs)

    different_gt, _ = make_pair(9)
    save_frame(download / "UDC-SIT/training/GT/1.npy", different_gt)
    with pytest.raises(UdcsitError, match="same name and role"):
        build(download, output)


def test_pairs_in_an_archive_can_use_the_same_gt(tmp_path):
    gt, lq = make_pair(1)
    pairs = {str(number): (gt, lq // 2 + number) for number in range(40)}
    save_frame(tmp_path / "files/GT/a.npy", gt)
    for pair_id, (_, input_frame) in pairs.items():
        save_frame(tmp_path / f"files/input/{pair_id}.npy", input_frame)
    write_lines(tmp_path / "files/pairs.csv", "GT,input", *(f"a,{pair_id}" for pair_id in pairs))
    archive_path = shutil.make_archive(tmp_path / "packed", "tar", tmp_path / "files")

    output = build(archive_path, tmp_path / "out", align="none", workers=1).output
    assert_contains_pairs(load_dataset(output), pairs)


@pytest.mark.parametrize("valid_source", ["source", "udcsit"])
def test_source_without_pairs_is_rejected_beside_a_valid_one(pairs, tmp_path, valid_source):
    (tmp_path / "empty").mkdir()
    gt, _ = make_pair(7)
    save_frame(tmp_path / "unpaired" / "7.npy", gt)
    unpaired_archive = shutil.make_archive("packed", "tar", "unpaired")
    for invalid_source in ("empty", "unpaired", unpaired_archive):
        with pytest.raises(UdcsitError, match=f"{invalid_source}: no pairs found"):
            build([valid_source, invalid_source])


@pytest.mark.parametrize("dry_run", [False, True])
def test_duplicate_pixels_in_two_splits_are_rejected_until_one_pair_is_dropped(pairs, tmp_path, dry_run):
    make_source(tmp_path / "test", {"70": pairs["2"], "71": make_pair(71)})
    original_files = read_directory(tmp_path / "udcsit")
    with pytest.raises(UdcsitError, match="two splits: train/2 and test/70"):
        build(["udcsit", "test"], dry_run=dry_run)
    assert read_directory(tmp_path / "udcsit") == original_files

    summary = build(["udcsit", "test"], annotations=write_lines(tmp_path / "drop.csv", "id,drop", "70,yes"))
    assert get_changed_pairs(summary)["added"] == ["test/71"]


def test_duplicates_within_a_known_dataset_are_kept_and_reported(tmp_path):
    for split, pair_id in (("train", "a"), ("test", "b")):
        for role, frame in zip(("HQ_syn", "LQ_syn"), make_pair(1), strict=True):
            directory = tmp_path / "srudc" / split / role
            directory.mkdir(parents=True)
            cv2.imwrite(directory / f"{pair_id}.png", (frame[:3].T // 4).astype(np.uint8))
    summary = build(tmp_path / "srudc", tmp_path / "out")
    assert summary.pairs == {"train": 1, "test": 1}
    assert "train/a and test/b" in summary.remarks[-1]


def test_error_for_an_omitted_output_suggests_the_in_place_command(pairs, run_udcsit, tmp_path):
    make_source(tmp_path / "captures", [21, 22])
    build("captures", "custom")
    write_lines(tmp_path / "fix.csv", "id,Streak", "21,yes")
    message, _ = run_udcsit("build", "custom", "--annotations", "fix.csv")
    suggested_command = re.search("To change custom itself: (.*)", message)[1]
    status, _ = run_udcsit(*shlex.split(suggested_command)[1:])
    assert status == 0
    assert read_stored_columns("custom", "streak") == {"train/21": True, "train/22": None}
