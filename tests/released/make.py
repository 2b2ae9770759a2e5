"""Write the archives in this directory, each with the code of the commit that released its format.

Usage, in a clone with the full history: PYTHONPATH=tests python tests/released/make.py
"""

import io
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from support.pairs import make_pair, make_source, write_annotation_file, write_lines
from support.released import FIXTURE_DIRECTORY, RELEASED_FIXTURES, SOURCE_SIZE, TRUE_SHIFTS

ANNOTATION_ROWS = [
    [1, "training", 1, 1, 1, 0, 0, 2],
    [2, "training", 3, 2, 0, 1, 0, 1],
    [3, "training", 3, 3, 1, "", 0, 3],
    [4, "training", 1, 1, 1, 1, 1, 2],
    [5, "validation", 1, 2, 0, 0, 0, 0],
]
RELEASED_PROGRAM = """
import sys
import udcsit_builder, udcsit_datasets
from udcsit_builder import Credit, build, publish

for package in (udcsit_builder, udcsit_datasets):
    assert package.__file__.startswith(sys.argv[1]), package.__file__
options = {"compact": True} if sys.argv[2] == "True" else {}
credit = Credit(name="Own captures", authors="Simulated", license="cc0-1.0", rehostable=True)
build("captures", overrides="overrides.csv", credit=credit, max_shift=4, workers=1, **options)
publish("udcsit", "./lab", tag="v1")
build("udcsit", annotations="corrections.csv", workers=1)
publish("udcsit", "./lab", tag="v2")
"""


def extract_commit(commit, directory):
    tar_bytes = subprocess.check_output(["git", "archive", commit], cwd=FIXTURE_DIRECTORY.parents[1])
    with tarfile.open(fileobj=io.BytesIO(tar_bytes)) as archive:
        archive.extractall(directory, filter="data")


def write_input_files(directory):
    pairs = {str(number): make_pair(number, SOURCE_SIZE, shift) for number, shift in TRUE_SHIFTS.items()}
    make_source(directory / "captures", pairs)
    write_annotation_file(directory / "captures/labels.csv", ANNOTATION_ROWS)
    write_lines(directory / "overrides.csv", "id,dy,dx,drop", "3,-1,2,", "4,,,yes")
    # Format 1 has no scenes, so its builder ignores that column.
    write_lines(directory / "corrections.csv", "Filename,Streak,Scene", "1,0,hall", "2,1,hall")


def clear_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def write_fixture(fixture, directory):
    code_directory = directory / "code"
    extract_commit(fixture.commit, code_directory)
    write_input_files(directory)
    environment = os.environ | {"PYTHONPATH": f"{code_directory}{os.pathsep}{code_directory / 'builder'}"}
    command = [sys.executable, "-c", RELEASED_PROGRAM, str(code_directory), str(fixture.compact)]
    subprocess.run(command, cwd=directory, env=environment, check=True)
    with tarfile.open(fixture.archive_path, "w:xz") as archive:
        for name in ("captures", "udcsit", "lab"):
            archive.add(directory / name, name, filter=clear_owner)


if __name__ == "__main__":
    for released_fixture in RELEASED_FIXTURES:
        with tempfile.TemporaryDirectory() as directory_name:
            write_fixture(released_fixture, Path(directory_name))
