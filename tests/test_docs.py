"""Tests of the documentation: links, docstrings, and the examples, which run on generated files."""

import doctest
import inspect
import re
import shlex
import shutil
import sys
from pathlib import Path

import nbformat
import numpy as np
import pytest
import torch
from nbclient import NotebookClient

import reference
from support.displays import make_display
from support.dng import write_dng
from support.downloads import make_feng_s
from support.pairs import generate_scene, make_download, make_source
from udcsit_builder import build
from udcsit_builder.cli import main
from udcsit_datasets import metrics
from udcsit_loaders import transforms

REPOSITORY_ROOT = Path(__file__).parents[1]
PAGES = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
PUBLIC_OBJECTS = {name: value for _, name, value in reference.list_public_names()}
FRAME_SIZE = (320, 310)


@pytest.fixture(scope="module")
def example_files_directory(tmp_path_factory):
    """A directory with the files that the examples refer to."""
    directory = tmp_path_factory.mktemp("examples")
    archive_slices, _ = make_download(directory, (1, 2, 3, 4, 12, 24, 41, 42), slice_count=2, size=FRAME_SIZE)
    make_source(directory / "test", [47], FRAME_SIZE)
    make_source(directory / "more-pairs", [99], FRAME_SIZE)
    make_feng_s(directory / "Feng-S", 3, 2, size=(256, 256))
    for number in (1, 3):
        mosaic = generate_scene(number, (400, 340))[0]
        write_dng(directory / f"captures/IMG_000{number}.dng", mosaic[20:-20, 20:-20] + 64)
        write_dng(directory / f"captures/IMG_000{number + 1}.dng", 0.6 * mosaic[14:-26, 30:-10] + 90)
    manual_text = "".join(page.read_text() for page in PAGES)
    pairs_csv, overrides_csv = re.findall(r"```csv\n(.*?)```", manual_text, re.DOTALL)
    (directory / "captures/pairs.csv").write_text(pairs_csv + "yard,IMG_0003.dng,IMG_0004.dng,test,no")
    (directory / "overrides.csv").write_text(overrides_csv)
    (directory / "corrected.csv").write_text("Filename,Streak\n1,1")
    build(archive_slices, directory / "udcsit")
    make_display(FRAME_SIZE).save(directory / "display.npz")
    return directory


@pytest.fixture
def working_directory(example_files_directory, tmp_path, monkeypatch):
    """A private copy of the example files, which is the current directory. A calibration takes two steps."""
    monkeypatch.setattr("udcsit_builder.commands.calibrate._MIN_STEP_COUNT", 2)
    monkeypatch.setattr("udcsit_builder.commands.calibrate._STEPS_PER_PAIR", 0)
    directory = shutil.copytree(example_files_directory, tmp_path / "examples")
    monkeypatch.chdir(directory)
    return directory


def expand_globs(arguments):
    """Replace each argument that contains `*` with the matching paths, as a shell does."""
    expanded = []
    for argument in arguments:
        if "*" in argument:
            expanded.extend(map(str, Path().glob(argument)))
        else:
            expanded.append(argument)
    return expanded


def run_console_line(line, monkeypatch):
    """Run a line of the form `$ udcsit ...`, and assert that it succeeds."""
    _prompt, *arguments = shlex.split(line, comments=True)
    assert arguments[0] == "udcsit"
    monkeypatch.setattr(sys, "argv", expand_globs(arguments))
    with pytest.raises(SystemExit) as exit_info:
        main()
    assert exit_info.value.code == 0, line


def list_documented_callables(name):
    """Return the public object `name`, and those of its methods that the reference documents."""
    value = PUBLIC_OBJECTS[name]
    members = [getattr(value, member_name) for member_name in reference.DOCUMENTED_MEMBERS.get(name, ())]
    return list(filter(callable, [value, *members]))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for relative_path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / relative_path if relative_path else page
        assert target.exists()
        if anchor:
            assert f"# {anchor.replace('-', ' ')}\n" in target.read_text().lower()


@pytest.mark.usefixtures("hub", "working_directory")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_examples_run(page, monkeypatch):
    namespace = {}
    for language, block in re.findall(r"```(console|python)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "python":
            exec(compile(block, page.name, "exec"), namespace)
        else:
            for line in block.splitlines():
                run_console_line(line, monkeypatch)


def test_reference_page_matches_generator_output():
    assert reference.REFERENCE_PATH.read_text("utf-8") == reference.render_reference(), "run scripts/reference.py"


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_docstring_documents_parameters_and_return_value(name):
    for function in list_documented_callables(name):
        parameters, return_annotation = reference.parse_signature(function)
        description, sections = reference.parse_sections(function)
        entries = reference.parse_entries(sections.get("Args") or sections.get("Attributes", ""))
        documented_names = [entry_name for entry_name, _ in entries]
        assert description
        assert documented_names == [parameter.partition(":")[0] for parameter in parameters if parameter != "*"]
        if parameters and return_annotation not in ("", " -> None"):
            assert "Returns" in sections


def test_public_signatures_have_specific_types():
    for name in PUBLIC_OBJECTS:
        for function in list_documented_callables(name):
            parameters, return_annotation = reference.parse_signature(function)
            assert not any(re.match(r"\w+: (Any|object)\b", parameter) for parameter in parameters), function
            assert return_annotation != " -> Any", function


def test_public_functions_have_docstring_examples():
    for name, value in PUBLIC_OBJECTS.items():
        if not inspect.isclass(value):
            _, sections = reference.parse_sections(value)
            assert "Example" in sections, name


@pytest.mark.usefixtures("working_directory")
def test_docstring_examples_pass():
    build("Feng-S", "feng-s")
    namespace = PUBLIC_OBJECTS | {"np": np, "torch": torch, "metrics": metrics, "transforms": transforms}
    runner = doctest.DocTestRunner()
    for name, value in PUBLIC_OBJECTS.items():
        runner.run(doctest.DocTestParser().get_doctest(inspect.getdoc(value), namespace, name, None, None))
    assert runner.tries > 40
    assert runner.failures == 0


def test_quickstart_notebook_runs(tmp_path):
    notebook = nbformat.read(REPOSITORY_ROOT / "docs/quickstart.ipynb", as_version=4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    image_count = sum("image/png" in output.get("data", ()) for output in outputs)
    assert image_count == 5
    printed_text = "".join(output.get("text", "") for output in outputs)
    psnr_gain = float(re.search(r"The model gains ([-+0-9.]+) dB", printed_text)[1])
    assert psnr_gain > 1
    assert r"\begin{tabular}" in printed_text
