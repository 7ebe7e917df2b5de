import io
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.base17 import expected_rows, parse
from weightprint.base17 import projection
from weightprint.base17.bgz7 import Writer
from weightprint.formats.model import Encoding, Matrix


@pytest.mark.parametrize(
    ("name", "shape", "kind"),
    [
        ("embed", (31, 33), None),
        ("embed_norm", (64, 64), None),
        ("h.0.ln_1", (2048,), None),
        ("patch_embed", (8, 16, 3, 3), 4),
        ("attn.conv", (8, 16, 3, 3), 2),
        ("mlp.attn", (32, 32), 0),
        ("mlp.bias", (1024,), 1),
        ("head", (64, 64), 0),
        ("head", (64, 63), None),
        ("head", (16, 16, 16), None),
    ],
)
def test_the_first_rule_that_fits_gives_the_type(name, shape, kind):
    assert projection.tensor_type(name, shape) == kind


def test_means_round_half_away_from_zero_and_clamp():
    means = [Fraction(n, 512) for n in (1, -1, 3, 5, -5)] + [200, -200, math.nan]
    values = np.array([[float(mean)] * 17 for mean in means], np.float32)
    bins = projection.to_bins(projection.sum_rows(values, 1), 17, 1)
    assert bins[:, 0].tolist() == [1, -1, 2, 3, -3, 32767, -32768, 0]


def test_an_empty_bin_is_zero():
    bins = projection.to_bins(projection.sum_rows(np.ones((1, 2), np.float32), 1), 2, 1)
    assert np.flatnonzero(bins).tolist() == [0, 14]


@given(
    layout=st.sampled_from(["plain", "transposed", "stack", "leading-axis"]),
    rows=st.integers(32, 50),
    columns=st.integers(32, 90),
    stride=st.sampled_from([1, 2, 3, 16, 10**12]),
    blocks=st.integers(1, 5),
)
def test_blocks_in_any_order_give_the_rows_of_the_whole(layout, rows, columns, stride, blocks):
    rng = np.random.default_rng(rows * columns)
    count = 3 if layout == "stack" else 1
    values = (rng.integers(-64, 64, (count, rows, columns)) / 64).astype(np.float32)
    transposed = layout == "transposed"
    shape = (columns, rows) if transposed else (rows, columns)
    names = [f"mlp[{n}]" for n in range(count)] if layout == "stack" else ["mlp"]
    matrices = [Matrix(n, shape, rows, columns, Encoding("F32"), (), transposed) for n in names]
    file = io.BytesIO()
    shapes = {"mlp": values.shape} if layout == "leading-axis" else {}
    writer = Writer(file, matrices, shapes, stride)
    for matrix, stored in zip(matrices, values, strict=True):
        for lines in np.array_split(rng.permutation(rows), blocks):
            writer.tap(matrix, lines, stored[lines])

    whole = {"plain": values[0], "transposed": values[0].T}.get(layout, values)
    assert np.array_equal(parse(file.getvalue())["mlp"].rows, expected_rows(whole, stride))
