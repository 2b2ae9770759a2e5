"""A manifest with wrong types or no shards is rejected with an error that names the file."""

import json
from functools import reduce
from operator import getitem

import pytest

from udcsit_datasets import UdcsitError, load_dataset


@pytest.mark.parametrize(
    ("keys", "value"),
    [
        (("format_version",), 0),
        (("splits",), {}),
        (("splits", "train", "shards"), []),
        (("splits", "train", "shards", 0, "rows"), 99),
        (("splits", "train", "dtype"), "x"),
        (("splits", "train", "shape"), [4, -1, 80]),
        (("settings", "crop"), "x"),
        (("settings", "maps_version"), "2"),
        (("origins", 0, "settings", "weights"), None),
        (("origins", 0, "settings", "simulation"), [1]),
        (("pairs",), []),
        (("pairs", 0, "cells", "streak"), "x"),
        (("pairs", 0, "cells", "split"), "x"),
        (("pairs", 0, "cells", "shift"), 3),
        (("left_out",), [{"id": "99", "split": "x", "reason": ""}]),
    ],
    ids=str,
)
def test_invalid_manifest_is_rejected(small_dataset, tmp_path, keys, value):
    manifest = json.loads((small_dataset.directory / "manifest.json").read_text())
    parent = reduce(getitem, keys[:-1], manifest)
    parent[keys[-1]] = value
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(UdcsitError, match=r"manifest\.json: not the manifest of a udcsit dataset .*Restore it"):
        load_dataset(tmp_path)
