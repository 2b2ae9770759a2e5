"""A build recomputes maps of another version from the stored pixels, and never mixes two versions."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from support.pairs import make_annotation_row, make_source, read_stored_columns, write_lines
from udcsit_builder import build, publish
from udcsit_builder.analysis import flare_maps
from udcsit_builder.commands.diff import diff_revisions
from udcsit_builder.pipeline import run
from udcsit_datasets import load_dataset
from udcsit_datasets.format.manifest import Manifest
from udcsit_datasets.format.provenance import Provenance
from udcsit_datasets.format.schema import MAP_COLUMNS

PAIR_NUMBERS = (1, 2, 3, 41)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """A working directory with the source `captures`, which has two splits."""
    monkeypatch.chdir(tmp_path)
    make_source(Path("captures"), PAIR_NUMBERS, make_annotation=make_annotation_row)


@contextmanager
def use_earlier_maps():
    """Make builds write maps of version 1, in which every cell is covered."""

    def analyze_flare(gt, lq, map_shape):
        return flare_maps.FlareAnalysis(dict.fromkeys(MAP_COLUMNS, np.full(map_shape, 255, np.uint8)), contrast=0.123)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flare_maps, "MAPS_VERSION", 1)
        patch.setattr(flare_maps, "analyze_flare", analyze_flare)
        yield


def build_earlier(*arguments, **options):
    with use_earlier_maps():
        return build(*arguments, **options)


def interrupt_before_commit(*arguments):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(run, "commit_plan", raise_interrupt)
        build(*arguments)


def read_maps(directory):
    return read_stored_columns(directory, "contrast", *MAP_COLUMNS)


def test_manifest_and_provenance_state_the_version():
    assert build("captures").manifest.maps_version == 2
    (provenance,) = Provenance.parse_description(load_dataset("udcsit", split="train").info.description)
    assert provenance.maps_version == 2


@pytest.mark.parametrize("compact", [False, True])
def test_rebuild_without_sources_equals_a_clean_build(compact):
    overrides = write_lines(Path("fix.csv"), "id,streak,scene,drop", "1,yes,hall,", "2,,,yes")
    build_earlier("captures", annotations=overrides, compact=compact)
    expected = build("captures", "clean", annotations=overrides, compact=compact).manifest
    shutil.rmtree("captures")
    summary = build("udcsit")
    assert summary.manifest == expected
    assert len(summary.changes.kept) == 3
    assert any("3 given maps of version 2" in remark for remark in summary.remarks)
    assert build("udcsit").shards_written == 0


def test_dry_run_reports_outdated_maps_and_keeps_them():
    revision = build_earlier("captures").manifest.revision
    assert any("4 given maps of version 2" in remark for remark in build("udcsit", dry_run=True).remarks)
    assert Manifest.from_directory(Path("udcsit")).revision == revision


@pytest.mark.parametrize(("output", "source"), [("earlier", "current"), ("current", "earlier")])
def test_merged_datasets_have_one_version(output, source):
    make_source(Path("more"), [6], make_annotation=make_annotation_row)
    build_earlier("captures", "earlier")
    build("more", "current")
    build([output, source], output)
    np.testing.assert_equal(read_maps(output), read_maps(build(["captures", "more"], "clean").output))
    assert build([output, source], output).shards_written == 0


@pytest.mark.parametrize("deleted_pattern", ["train/*.arrow", "annotations/*.arrow"])
def test_repair_also_recomputes_the_maps_of_intact_shards(deleted_pattern):
    build_earlier("captures")
    for path in Path("udcsit").glob(deleted_pattern):
        path.unlink()
    assert build(["udcsit", "captures"], mend=True).manifest == build("captures", "clean").manifest


def test_shards_staged_with_earlier_maps_are_not_reused():
    with use_earlier_maps():
        interrupt_before_commit("captures")
    assert build("captures").manifest == build("captures", "clean").manifest


def test_interrupted_recomputation_resumes():
    build_earlier("captures")
    interrupt_before_commit("udcsit")
    summary = build("udcsit")
    assert summary.shards_written == 0
    assert summary.manifest == build("captures", "clean").manifest


def test_diff_and_published_card_list_the_changed_maps():
    build_earlier("captures")
    publish("udcsit", "./lab", tag="v1")
    build("udcsit")
    assert publish("udcsit", "./lab", tag="v2").changes == ["Changed maps (4): 1, 2, 3, 41"]
    assert diff_revisions("lab@v2", "udcsit").changed_maps == []
    assert Manifest.from_directory(Path("lab/revisions/v1")).maps_version == 1
