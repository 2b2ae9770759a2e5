"""The command line's response to wrong guesses, and to habits from other tools."""

import sys
from pathlib import Path

import pytest
from typer import BadParameter

from udcsit_builder.cli import main
from udcsit_builder.cli.options import parse_where


@pytest.mark.parametrize("arguments", [["-h"], ["build", "-h"]])
def test_short_help_option_prints_help(run_udcsit, arguments):
    assert run_udcsit(*arguments) == run_udcsit(*arguments[:-1], "--help")


def test_report_is_not_written_under_the_suffix_of_another_format(run_udcsit, small_dataset):
    assert run_udcsit("report", small_dataset.directory, "-o", "report.pdf")[0] == 2
    assert not Path("report.pdf").exists()


@pytest.mark.parametrize(
    ("target", "message"),
    [("./lab@v1", "must not end in @v1"), ("s3:/lab/udcsit", "start with s3://"), ("S3://lab", "start with s3://")],
)
def test_malformed_target_is_rejected(run_udcsit, small_dataset, target, message):
    assert message in run_udcsit("publish", small_dataset.directory, target, "--tag", "v1")[0]
    assert not any(Path().iterdir())


def test_manifest_as_dataset_suggests_its_directory(run_udcsit, small_dataset):
    message, _ = run_udcsit("info", small_dataset.directory / "manifest.json")
    assert message.endswith(f"pass its directory, {small_dataset.directory}")


def test_source_as_dataset_suggests_a_build(run_udcsit, small_dataset):
    assert "run `udcsit build` on it first" in run_udcsit("info", small_dataset.source)[0]


@pytest.mark.parametrize(("options", "is_note_expected"), [([], True), (["-o", "udcsit"], False)])
def test_build_without_output_notes_that_the_source_is_unchanged(
    small_dataset, tmp_path, monkeypatch, capsys, options, is_note_expected
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["udcsit", "build", str(small_dataset.directory), "--limit", "1", *options])
    with pytest.raises(SystemExit):
        main()
    assert (f"To update it instead, add -o {small_dataset.directory}" in capsys.readouterr().err) == is_note_expected


def test_where_accepts_the_annotation_files_numbers_for_flares():
    assert parse_where(["Streak=1", "glare=0,unknown"]) == {"streak": [True], "glare": [False, None]}


def test_where_without_a_value_shows_the_syntax():
    with pytest.raises(BadParameter, match="must be LABEL=VALUE"):
        parse_where(["streak"])
