"""The aligner's fast median gives exactly the value of NumPy's."""

import numpy as np
import pytest

from udcsit_builder.alignment.motion import compute_median


@pytest.mark.parametrize("value_count", [1, 2, 35, 36])
def test_median_equals_numpy(value_count):
    values = np.random.default_rng(0).random(value_count)
    assert compute_median(values) == np.median(values)
