"""Small datasets for the tests of remote reading, and assertions about their batches."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import tenacity
import torch

from udcsit_builder import build
from udcsit_builder.storage import writer
from udcsit_datasets.format.manifest import Manifest
from udcsit_datasets.io import remote

from .pairs import make_annotation_row, make_source

FRAME_SIZE = (150, 140)
"""3×3 blocks, of which the last row and column are partial."""
FORMS = ["compact", "plain"]
TRAIN_SHARD_PATTERN = "train/pairs-"


def build_remote_dataset(tmp_path_factory, form):
    """Build a dataset once per session. Its train split has two shards, and the first has three record batches."""
    return _build_dataset(tmp_path_factory.getbasetemp() / f"remote-{form}", form)


@cache
def _build_dataset(directory, form):
    pairs = make_source(directory / "source", [1, 2, 3, 4, 6, 33, 36, 41, 42], FRAME_SIZE, make_annotation_row)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(writer, "_TARGET_BATCH_BYTES", 1)
        monkeypatch.setattr(writer, "_MAX_SHARD_ROWS", 5)
        output = build(directory / "source", directory / "udcsit", align="none", compact=form == "compact").output
    first_shard, _ = Manifest.from_directory(output).splits["train"].shards
    return SimpleNamespace(directory=output, pairs=pairs, first_shard=first_shard)


def disable_backoff(monkeypatch):
    monkeypatch.setattr(remote, "BACKOFF", tenacity.wait_none())


def assert_equal_batches(actual_batches, expected_batches):
    for actual, expected in zip(actual_batches, expected_batches, strict=True):
        assert actual.keys() == expected.keys()
        for key, value in expected.items():
            assert type(actual[key]) is type(value), key
            np.testing.assert_array_equal(np.asarray(actual[key]), np.asarray(value), err_msg=key, strict=True)


def assert_source_patches(batches, pairs):
    """Assert that there are batches, and that their raw patches are windows of the (gt, lq) frames in `pairs`."""
    batches = list(batches)
    assert batches
    for batch in batches:
        height, width = batch["lq"].shape[-2:]
        for index, pair_id in enumerate(batch["id"]):
            top = int(batch["top"][index])
            left = int(batch["left"][index])
            expected = np.stack(pairs[pair_id])[..., top : top + height, left : left + width]
            np.testing.assert_array_equal(torch.stack([batch["gt"][index], batch["lq"][index]]), expected)
