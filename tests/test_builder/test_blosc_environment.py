"""Compact frames do not depend on Blosc2's environment variables."""

from concurrent.futures import ThreadPoolExecutor

import blosc2
import numpy as np
import pytest

from udcsit_datasets.io.compression import CompactFrame, compress_frame

FRAME = np.random.default_rng(0).integers(0, 200, (4, 130, 150), np.uint16)
BLOSC_VARIABLES = [
    ("BLOSC_BLOCKSIZE", "8192"),
    ("BLOSC_CLEVEL", "0"),
    ("BLOSC_COMPRESSOR", "lz4"),
    ("BLOSC_DELTA", "1"),
    ("BLOSC_NTHREADS", "3"),
    ("BLOSC_SHUFFLE", "BITSHUFFLE"),
    ("BLOSC_SPLITMODE", "NEVER"),
    ("BLOSC_TYPESIZE", "3"),
]


@pytest.mark.parametrize(("name", "value"), [*BLOSC_VARIABLES, ("BTUNE_TRADEOFF", "0.5")])
def test_compressed_bytes_do_not_depend_on_environment_variable(monkeypatch, name, value):
    expected = compress_frame(FRAME)
    monkeypatch.setenv(name, value)
    with ThreadPoolExecutor(3) as executor:
        assert list(executor.map(compress_frame, [FRAME] * 6)) == [expected] * 6


def test_environment_variable_still_applies_to_other_users_of_blosc2(monkeypatch):
    monkeypatch.setenv("BLOSC_CLEVEL", "0")
    compress_frame(FRAME)
    assert len(blosc2.compress2(FRAME)) > FRAME.nbytes


@pytest.mark.parametrize(("name", "value"), BLOSC_VARIABLES)
def test_frame_compressed_with_environment_variable_applied_is_readable(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    compress_without_guard = getattr(compress_frame, "__wrapped__", compress_frame)
    np.testing.assert_array_equal(CompactFrame(compress_without_guard(FRAME)), FRAME)
