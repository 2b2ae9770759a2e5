import shutil
import uuid
from types import SimpleNamespace

import pytest

from support.pairs import make_annotation_row, make_pair, make_source, write_annotation_file
from udcsit_builder import build


@pytest.fixture
def repo_id():
    """A unique repository id, so that the Hub client's cache has no entry for it."""
    return f"lab/r{uuid.uuid4().hex[:8]}"


@pytest.fixture(scope="session")
def revised_dataset(small_dataset, tmp_path_factory):
    """`small_dataset` with pair 1 relabelled, pair 2 removed, the pixels of pair 3 changed and pair 0 added."""
    directory = tmp_path_factory.mktemp("revised")
    source = shutil.copytree(small_dataset.source, directory / "source")
    relabelled_row = [1, "training", 3, 2, 1, 1, 0, 1]
    write_annotation_file(source / "labels.csv", [relabelled_row, *map(make_annotation_row, range(2, 49))])
    for role in ("GT", "input"):
        (source / role / "2.npy").unlink()
    pairs = small_dataset.pairs | make_source(source, {"3": make_pair(103), "0": make_pair(100)})
    del pairs["2"]
    return SimpleNamespace(directory=build(source, directory / "out", align="none").output, pairs=pairs)
