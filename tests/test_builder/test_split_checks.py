"""A build rejects a GT that is in two splits, and a split with several frame sizes."""

import re
import shlex
from pathlib import Path

import pytest

from support.downloads import save_png
from support.pairs import make_pair, make_source, save_frame, write_lines
from udcsit_builder import build
from udcsit_datasets import UdcsitError

GT, LQ = make_pair(1, (40, 40))


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("dry_run", [False, True])
def test_gt_file_listed_in_two_splits_is_rejected(dry_run):
    for name, frame in (("GT/a", GT), ("input/1", LQ), ("input/2", LQ // 2)):
        save_frame(Path(f"source/{name}.npy"), frame)
    write_lines(Path("source/pairs.csv"), "GT,input,split", "a,1,train", "a,2,test")
    with pytest.raises(UdcsitError, match="the same GT is in two splits: train/1 and test/2"):
        build("source", align="none", dry_run=dry_run)


def test_added_pair_with_a_stored_gt_of_another_split_is_rejected():
    make_source(Path("train"), {"1": (GT, LQ)})
    make_source(Path("test"), {"2": (GT, LQ // 2)})
    build("train", align="none")
    with pytest.raises(UdcsitError, match="the same GT is in two splits: train/1 and test/2"):
        build(["udcsit", "test"])


def test_moving_one_of_two_pairs_with_the_same_gt_is_rejected():
    make_source(Path("train"), {"1": (GT, LQ), "2": (GT, LQ // 2)})
    build("train", align="none")
    annotations = write_lines(Path("move.csv"), "id,split", "2,test")
    with pytest.raises(UdcsitError, match="the same GT is in two splits"):
        build("udcsit", annotations=annotations)


def test_different_gts_with_the_same_preview_are_accepted():
    other_gt = GT.copy()
    other_gt[0, 0, 0] += 1
    make_source(Path("train"), {"1": (GT, LQ)})
    make_source(Path("test"), {"2": (other_gt, LQ)})
    assert build(["train", "test"], align="none").pairs == {"train": 1, "test": 1}


def write_png_pairs(directory, sizes, first_id=0):
    """Write one pair of PNG files for each size. A pair's id is also its seed."""
    for pair_id, size in enumerate(sizes, first_id):
        save_png(Path(f"{directory}/GT/{pair_id}.png"), pair_id, size)
        save_png(Path(f"{directory}/input/{pair_id}.png"), pair_id, size, gain=0.7)


def run_with_suggested_options(run_udcsit, *arguments):
    """Run a build that fails, rerun it with the options that its error suggests, and return the rerun's stdout."""
    message, _ = run_udcsit("build", *arguments)
    suggested_options = re.search("Give one size with (.*), or build", message)[1]
    status, stdout = run_udcsit("build", *arguments, *shlex.split(suggested_options))
    assert status == 0
    return stdout


@pytest.mark.parametrize("options", [[], ["--align", "none"]], ids=str)
def test_suggested_options_build_frames_of_mixed_sizes(run_udcsit, options):
    write_png_pairs("source", [(160, 200), (192, 150)])
    assert "2 pairs: 2 train" in run_with_suggested_options(run_udcsit, "source", *options)


def test_suggested_options_fit_added_pairs_to_the_stored_size(run_udcsit):
    write_png_pairs("first", [(96, 96)])
    write_png_pairs("second", [(100, 120)], first_id=1)
    build("first")
    assert "2 pairs: 2 train" in run_with_suggested_options(run_udcsit, "udcsit", "second")


def test_no_crop_is_suggested_for_mixed_channel_counts():
    write_png_pairs("source", [(40, 40)])
    make_source(Path("source"), {"1": (GT, LQ)})
    with pytest.raises(UdcsitError, match="Convert the files to one type and channel count"):
        build("source", align="none")
