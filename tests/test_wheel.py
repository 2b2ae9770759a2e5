"""The wheel contains the three packages, and works without the source tree."""

import os
import zipfile
from pathlib import Path

import pytest

from support.pairs import read_directory, run_python

REPOSITORY_ROOT = Path(__file__).parents[1]
PACKAGE_DIRECTORIES = [
    REPOSITORY_ROOT / "udcsit_datasets",
    REPOSITORY_ROOT / "builder/udcsit_builder",
    REPOSITORY_ROOT / "loaders/udcsit_loaders",
]
BUILD_SCRIPT = """
import sys
import udcsit_builder

udcsit_builder.build(sys.argv[1], align="none")
print(udcsit_builder.__file__)
"""


@pytest.fixture(scope="module")
def wheel_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    run_python("-m", "hatchling", "build", "--target", "wheel", "--directory", directory, cwd=REPOSITORY_ROOT)
    return next(directory.glob("*.whl"))


@pytest.fixture(scope="module")
def wheel_files(wheel_path):
    """The content of each file in the wheel by name, without the distribution's metadata."""
    with zipfile.ZipFile(wheel_path) as wheel:
        return {name: wheel.read(name) for name in wheel.namelist() if ".dist-info/" not in name}


def test_wheel_contains_exactly_the_package_sources(wheel_files):
    source_files = {
        f"{directory.name}/{name}": content
        for directory in PACKAGE_DIRECTORIES
        for name, content in read_directory(directory).items()
        if "__pycache__" not in name
    }
    assert wheel_files == source_files


def test_wheel_marks_every_package_as_typed(wheel_files):
    for directory in PACKAGE_DIRECTORIES:
        assert f"{directory.name}/py.typed" in wheel_files


def test_wheel_contains_the_datasheet(wheel_files):
    assert wheel_files["udcsit_builder/templates/DATASHEET.md"] == (REPOSITORY_ROOT / "DATASHEET.md").read_bytes()


def test_extracted_wheel_builds_an_identical_dataset(wheel_path, small_dataset, tmp_path):
    site_directory = tmp_path / "site"
    with zipfile.ZipFile(wheel_path) as wheel:
        wheel.extractall(site_directory)
    environment = os.environ | {"PYTHONPATH": str(site_directory)}
    imported_path = run_python("-c", BUILD_SCRIPT, small_dataset.source, cwd=tmp_path, env=environment)
    assert imported_path.startswith(str(site_directory))
    assert read_directory(tmp_path / "udcsit") == read_directory(small_dataset.directory)
