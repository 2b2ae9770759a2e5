"""Tests of the `udcsit` commands' output, error messages and help."""

import contextlib
import importlib.metadata
import json
import shutil
from functools import partial
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from support.pairs import make_pair, make_source, read_directory, run_python, save_frame, write_lines
from udcsit_builder.cli import app


@pytest.fixture
def default_dataset(small_dataset, tmp_path):
    """A copy of `small_dataset` at the path that the commands use by default."""
    return shutil.copytree(small_dataset.directory, tmp_path / "udcsit")


@pytest.fixture
def run_json_command(run_udcsit):
    """A function that runs a command with `--json`, asserts that it succeeds, and returns the parsed output."""

    def run_command(*arguments):
        exit_status, stdout = run_udcsit(*arguments, "--json")
        assert exit_status == 0
        return json.loads(stdout)

    return run_command


def test_cli_import_loads_no_slow_libraries():
    code = "import sys, udcsit_builder.cli; print({'datasets', 'numpy', 'pyarrow', 'torch'} & set(sys.modules))"
    assert run_python("-c", code) == "set()\n"


def test_command_does_not_import_pandas_and_leaves_it_usable(small_dataset):
    code = (
        "import sys, pyarrow, udcsit_builder.cli; udcsit_builder.cli.app(standalone_mode=False); "
        "print('pandas' in sys.modules, pyarrow.table({'a': [7]}).to_pandas().a[0])"
    )
    assert run_python("-c", code, "info", small_dataset.directory).endswith("\nFalse 7\n")


def test_load_dataset_does_not_import_torch(small_dataset):
    code = "import sys, udcsit_datasets; udcsit_datasets.load_dataset()['test'][0]; print('torch' in sys.modules)"
    assert run_python("-c", code, cwd=small_dataset.directory.parent) == "False\n"


def test_build_publish_simulate_diff_and_compare_print_json(run_json_command, small_dataset):
    """Each command reads the output of an earlier one."""
    build_result = run_json_command("build", small_dataset.source, "--align", "none")
    assert build_result["pairs"] == {"train": 40, "validation": 6, "test": 2}
    publish_result = run_json_command("publish", "udcsit", "./lab", "--tag", "v1")
    assert publish_result["revision"] == build_result["revision"]
    run_json_command("simulate", "lab@v1", "--model", "feng")
    diff_result = run_json_command("diff", "lab@v1", "udcsit-twin")
    assert len(diff_result["changed_pixels"]) == 48
    compare_result = run_json_command("compare", "udcsit", "udcsit-twin", "--limit", "3")
    assert compare_result["udcsit-twin"]["scene"] == "simulated"


def test_info_prints_label_counts_as_json(run_json_command, default_dataset):
    assert run_json_command("info")["counts"]["train"]["Streak"] == 10


def test_verify_json_lists_no_corrupt_shards_for_intact_dataset(run_json_command, default_dataset):
    assert run_json_command("verify")["damaged"] == []


def test_evaluate_prints_json_and_writes_csv(run_json_command, default_dataset, tmp_path):
    result = run_json_command("evaluate", "--split", "test", "--csv", "scores.csv")
    assert result["scores"]["input"]["All"]["psnr"]["count"] == 2
    assert len((tmp_path / "scores.csv").read_text().split()) == 3


def test_audit_prints_pck_as_json(run_json_command, default_dataset):
    assert run_json_command("audit", "--split", "test")["overall"]["0.01"] == 100


def test_export_combines_where_filters(run_udcsit, default_dataset):
    _, stdout = run_udcsit("export", "--where", "time_of_day=day,night", "--where", "glare=true")
    assert stdout.startswith("Exported 16 ")


def test_verify_names_each_corrupt_shard(run_udcsit, default_dataset):
    modified_shard = next(default_dataset.glob("train/*.arrow"))
    content = modified_shard.read_bytes()
    modified_shard.write_bytes(content[:-99] + b"xx" + content[-97:])
    truncated_shard = next(default_dataset.glob("test/*.arrow"))
    truncated_shard.write_bytes(truncated_shard.read_bytes()[:-8])
    missing_shard = next(default_dataset.glob("preview/*.arrow"))
    missing_shard.unlink()
    exit_status, stdout = run_udcsit("verify")
    assert exit_status == 1
    reported_paths = [line.split(":")[0] for line in stdout.splitlines()[:-1]]
    assert sorted(reported_paths) == sorted(map(str, (modified_shard, truncated_shard, missing_shard)))


SINGLE_PATH_COMMANDS = ["build", "info", "verify", "report", "audit", "export", "simulate", "compare", "evaluate"]


@pytest.mark.parametrize("invalid_path", ["nonexistent é", "empty", "file.txt"])
@pytest.mark.parametrize("command_line", [*SINGLE_PATH_COMMANDS, "publish ./lab --tag v1", "diff empty"])
def test_command_names_invalid_path_and_creates_no_files(run_udcsit, tmp_path, command_line, invalid_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "file.txt").write_text("x")
    command, *arguments = command_line.split()
    error_message, _ = run_udcsit(command, invalid_path, *arguments)
    assert invalid_path in error_message
    assert sorted(path.name for path in tmp_path.iterdir()) == ["empty", "file.txt"]


@pytest.mark.parametrize("command", ["build", "report", "export", "simulate", "compare"])
def test_command_names_unwritable_output_path(run_udcsit, small_dataset, tmp_path, command):
    (tmp_path / "file").write_text("x")
    output = "file/out.html" if command == "report" else "file/out.png"
    error_message, _ = run_udcsit(command, small_dataset.directory, "-o", output)
    assert "file" in error_message


@pytest.fixture(scope="module")
def input_only_build(tmp_path_factory):
    """The working `directory` and the `stdout` of `udcsit build source`, whose test split has no GT."""
    directory = tmp_path_factory.mktemp("input-only")
    make_source(directory / "source" / "train", [1])
    _, lq = make_pair(2)
    save_frame(directory / "source" / "test" / "input" / "2.npy", lq)
    with contextlib.chdir(directory):
        result = CliRunner().invoke(app, ["build", "source", "--align", "none"], catch_exceptions=False)
    return SimpleNamespace(directory=directory, stdout=result.stdout)


@pytest.fixture
def working_directory(input_only_build, tmp_path):
    """The commands' working directory: a copy of `input_only_build`, a pair list and an annotation file."""
    shutil.copytree(input_only_build.directory, tmp_path, dirs_exist_ok=True)
    (tmp_path / "tables").mkdir()
    write_lines(tmp_path / "tables/list.csv", "id,GT,input,Streak", "1,a.png,b.png,yes")
    write_lines(tmp_path / "move.csv", "id,Dataset", "1,test")
    return tmp_path


def test_build_reports_count_of_inputs_without_gt(input_only_build):
    assert "1 stored as inputs only" in input_only_build.stdout


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("evaluate --split test", "no GT"),
        ("evaluate", "choose from train, test"),
        ("export --where streak=maybe", "False, True"),
        ("build source --align fast", "auto, none, dft, paper"),
        ("build source --crop 500x500", "too small for a crop of 500×500"),
        ("build udcsit --crop 32x32", "copied as they are"),
        ("publish udcsit lab --tag v1", "starts with"),
        ("publish udcsit ./udcsit/lab --tag v1", "is a dataset itself"),
        ("publish udcsit ./lab --tag ../v1", "not valid"),
        ("publish udcsit ./lab --tag main", "the newest revision"),
        ("report -o udcsit/README.md", "part of a dataset"),
        ("info ./missing@v1", "no such directory"),
        ("build tables -o other", "--pairs"),
        ("build udcsit --annotations move.csv", "1: the test split has no GT"),
    ],
)
def test_invalid_arguments_give_specific_error(run_udcsit, working_directory, command_line, expected_message):
    error_message, _ = run_udcsit(*command_line.split())
    assert expected_message in error_message


def test_report_does_not_overwrite_csv_file(run_udcsit, working_directory):
    exit_status, _ = run_udcsit("report", "-o", "move.csv")
    assert exit_status == 2
    assert (working_directory / "move.csv").read_text().startswith("id,")


def test_help_does_not_truncate_command_summaries(run_udcsit):
    _, stdout = run_udcsit("--help")
    command_summaries = stdout.partition("Commands:")[2]
    assert "..." not in command_summaries
    assert command_summaries.count(".") >= 14


def test_build_help_groups_options_by_topic(run_udcsit):
    _, stdout = run_udcsit("build", "--help")
    alignment_section = stdout.partition("Aligning and cropping:")[2].partition("Reading the files:")[0]
    assert "--max-shift" in alignment_section
    assert "--white-level" not in alignment_section


def test_version_option_prints_package_version(run_udcsit):
    version = importlib.metadata.version("udcsit-datasets")
    assert run_udcsit("--version") == (0, f"udcsit-datasets {version}\n")


def test_in_place_update_gives_the_same_dataset_in_a_subprocess(run_udcsit, small_dataset, tmp_path):
    """This process has imported `datasets`, which changes how Arrow reads a shard. A command's own process has not."""
    make_source(tmp_path / "additions", [49])
    write_lines(tmp_path / "overrides.csv", "id,Streak,Scene,drop,Dataset", "2,unknown,hall,,", "3,,,yes,", "4,,,,test")
    runners = {"in-process": run_udcsit, "subprocess": partial(run_python, "-m", "udcsit_builder")}
    for name in runners:
        shutil.copytree(small_dataset.directory, tmp_path / name)
    for tag, build_arguments in (("v0", ["--annotations", "overrides.csv"]), ("v1", ["additions"])):
        for name, run_command in runners.items():
            run_command("build", name, *build_arguments, "-o", name)
            run_command("publish", name, f"./{name}-storage", "--tag", tag)
        updated_files = read_directory(tmp_path / "in-process")
        assert read_directory(tmp_path / "subprocess") == updated_files
        assert updated_files != read_directory(small_dataset.directory)
        assert read_directory(tmp_path / "in-process-storage") == read_directory(tmp_path / "subprocess-storage")
