"""The repair command that `verify` prints restores a dataset, even after its sources have changed."""

import json
import shlex
from pathlib import Path

import pytest

from support.pairs import make_annotation_row, make_pair, make_source, read_directory, read_stored_columns, write_lines
from udcsit_builder import build, publish, simulate
from udcsit_builder.commands.demo import build_demo
from udcsit_builder.commands.report.corrections import compose_override_commands
from udcsit_datasets import UdcsitError
from udcsit_datasets.io.revisions import locate_revision

TRAIN_SHARDS = "train/*.arrow"
ALL_ARROW_FILES = "*/*.arrow"
COPY = Path("copy")


@pytest.fixture(autouse=True)
def parent_dataset(tmp_path, monkeypatch):
    """The dataset `parent`, built from `source`. The directory `more` holds two additional pairs."""
    monkeypatch.chdir(tmp_path)
    make_source(Path("source"), [*range(1, 8), 41, 42, 43], make_annotation=make_annotation_row)
    make_source(Path("more"), [8, 44], make_annotation=make_annotation_row)
    build("source", "parent", align="none")


def build_compact_copy():
    build("parent", "copy", compact=True)


def build_extended_subset_of_dataset():
    build("parent", "copy", limit=5)
    build(["copy", "more"], "copy")


def build_extended_subset_of_files():
    build("source", "copy", limit=5, align="none")
    build(["copy", "more"], "copy")


def build_twin():
    simulate("parent", "copy", seed=3)


def build_twin_with_real_pairs():
    simulate("parent", "copy")
    build(["copy", "more"], "copy")


def delete_and_repair(run_udcsit, *options, deleted_glob=TRAIN_SHARDS):
    """Delete the files of `copy` that match `deleted_glob`, and run the commands that `verify` prints with `options`.

    Return the last command's exit status or error message.
    """
    for path in COPY.glob(deleted_glob):
        path.unlink()
    _, stdout = run_udcsit("verify", "copy", "--json")
    for command in json.loads(stdout)["mend"].split(" && "):
        status, _ = run_udcsit(*shlex.split(command)[1:], *options)
    return status


def read_pixel_hashes():
    return read_stored_columns("copy", "pixel_hash")


@pytest.mark.parametrize("deleted_glob", [TRAIN_SHARDS, ALL_ARROW_FILES])
@pytest.mark.parametrize(
    "build_copy",
    [
        build_compact_copy,
        build_extended_subset_of_dataset,
        build_extended_subset_of_files,
        build_twin,
        build_twin_with_real_pairs,
    ],
)
def test_repair_ignores_later_changes_to_the_sources(run_udcsit, build_copy, deleted_glob):
    build_copy()
    intact_files = read_directory(COPY)
    if deleted_glob == ALL_ARROW_FILES:
        # Drop and move nothing: the repair needs every pair of `parent`, and a twin's noise depends on the split.
        lines = ["id,Glare", "1,no"]
    else:
        lines = ["id,Glare,drop,Dataset", "1,no,,", "41,,yes,", "42,,,test"]
    build(["parent", "more"], "parent", annotations=write_lines(Path("fix.csv"), *lines))
    write_lines(Path("source/labels.csv"), "id,Glare", *(f"{number},unknown" for number in range(1, 8)))

    assert delete_and_repair(run_udcsit, deleted_glob=deleted_glob) == 0
    assert read_directory(COPY) == intact_files


@pytest.mark.parametrize("deleted_glob", [TRAIN_SHARDS, "[tp]*/[pt]*.arrow"])
def test_repair_from_different_pixels_needs_replace(run_udcsit, deleted_glob):
    build("source", "copy", align="none")
    original_hashes = read_pixel_hashes()
    make_source(Path("source"), {"2": make_pair(102), "41": make_pair(141)})
    assert "train/2: the source now gives other pixels" in delete_and_repair(run_udcsit, deleted_glob=deleted_glob)

    assert delete_and_repair(run_udcsit, "--replace") == 0
    changed_pairs = [name for name, pixel_hash in read_pixel_hashes().items() if pixel_hash != original_hashes[name]]
    assert changed_pairs == ["train/2"]

    make_source(Path("source"), [2, 41])
    build("source", "copy", replace=True)
    assert read_pixel_hashes() == original_hashes


@pytest.mark.parametrize(("pair_id", "override"), [("1", ",1,1"), ("2", "no,,")], ids=["shift", "undo_drop"])
def test_override_during_repair_rejects_changed_source_files(pair_id, override):
    build("source", "copy", align="none", crop=(32, 32), annotations=write_lines(Path("drop.csv"), "id,drop", "2,yes"))
    intact_files = read_directory(COPY)
    override_file = write_lines(Path("fix.csv"), "id,drop,dy,dx", f"{pair_id},{override}")
    make_source(Path("source"), {"1": make_pair(101), "2": make_pair(102)})
    with pytest.raises(UdcsitError, match=f"(?s)train/{pair_id}.*--replace"):
        build("source", "copy", overrides=override_file, mend=True)
    assert read_directory(COPY) == intact_files


@pytest.mark.parametrize(("target", "source"), [("./lab", "lab"), ("./lab", "lab@v1"), ("team/set", "team/set@v1")])
def test_repair_reads_the_original_revision_when_a_newer_one_lacks_a_pair(run_udcsit, hub, target, source):
    publish("parent", target, tag="v1")
    build(source, "copy")
    intact_files = read_directory(COPY)
    build("parent", "parent", annotations=write_lines(Path("drop.csv"), "id,drop", "2,yes"))
    publish("parent", target, tag="v2")

    assert delete_and_repair(run_udcsit) == 0
    assert read_directory(COPY) == intact_files


def test_repair_needs_no_option_of_the_original_builds(run_udcsit):
    for source, numbers in (("a", (1, 2)), ("b", (4, 5))):
        make_source(Path(source), numbers)
        swapped_rows = [f"{source}/GT/{number}.npy,{source}/input/{number}.npy" for number in numbers]
        pair_list = write_lines(Path(f"{source}.csv"), "input,GT", *swapped_rows)
        sources = [COPY, source] if COPY.exists() else [source]
        build(sources, "copy", pairs=pair_list, align="none", check_roles=False)
    intact_files = read_directory(COPY)

    assert delete_and_repair(run_udcsit) == 0
    assert read_directory(COPY) == intact_files


def test_repair_ignores_gt_added_after_the_build(run_udcsit):
    make_source(Path("source/test"), [48, 49])
    Path("source/test/GT").rename("withheld")
    build("source", "copy", align="none")
    intact_files = read_directory(COPY)
    Path("withheld").rename("source/test/GT")

    assert delete_and_repair(run_udcsit, deleted_glob="test/*.arrow") == 0
    assert read_directory(COPY) == intact_files


def test_repair_can_drop_a_pair_whose_source_files_are_missing(run_udcsit):
    build("source", "copy", align="none")
    expected_hashes = read_pixel_hashes()
    del expected_hashes["train/2"]
    for path in Path("source").glob("*/2.npy"):
        path.unlink()
    assert "train/2: in a corrupt shard, and no source has them. Give their files" in delete_and_repair(run_udcsit)

    assert delete_and_repair(run_udcsit, "--annotations", write_lines(Path("drop.csv"), "id,drop", "2,yes")) == 0
    assert read_pixel_hashes() == expected_hashes


def test_metadata_files_are_verified_and_repaired(run_udcsit):
    build("parent", "copy")
    intact_files = read_directory(COPY)
    Path("copy/train/state.json").write_text("{")
    _, stdout = run_udcsit("verify", "copy")
    assert "train/state.json: it is not JSON" in stdout

    assert delete_and_repair(run_udcsit, deleted_glob="README.md") == 0
    assert read_directory(COPY) == intact_files


def test_repair_restores_the_demo(run_udcsit):
    build_demo("copy", pair_count=4)
    intact_files = read_directory(COPY)
    assert delete_and_repair(run_udcsit) == 0
    assert read_directory(COPY) == intact_files


def test_override_command_of_the_report_adds_no_pair_to_a_subset(run_udcsit):
    build_extended_subset_of_files()
    original_hashes = read_pixel_hashes()
    build("copy", "copy", annotations=write_lines(Path("drop.csv"), "id,drop", "8,yes"))
    override_file = write_lines(Path("undo.csv"), "id,drop", "8,no")
    commands = compose_override_commands(locate_revision("copy"), "copy", str(override_file))

    status, _ = run_udcsit(*shlex.split(commands["withFiles"])[1:])
    assert status == 0
    assert read_pixel_hashes() == original_hashes
