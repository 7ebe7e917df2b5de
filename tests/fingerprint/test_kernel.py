import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import gguf
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.matrices import assert_near_lines, assert_same_lines, matrix_of, normal, streamed
from weightprint.errors import FormatError
from weightprint.fingerprint.arrays import fingerprint_arrays
from weightprint.fingerprint.kernel import jit
from weightprint.fingerprint.kernel.dequantize import BLOCKS
from weightprint.fingerprint.kernel.reference import project_rows
from weightprint.fingerprint.projection import fold, keys, signs
from weightprint.formats import encodings
from weightprint.formats.model import Encoding, Matrix, Span

pytestmark = pytest.mark.anyio
BF16 = ml_dtypes.bfloat16


def of(array):
    return fingerprint_arrays({"w": array})


def summary(array):
    return of(array).tensors["w"]


def assert_matches_oracle(fingerprint, values):
    assert_near_lines(fingerprint.rows("w"), project_rows(values))
    assert_near_lines(fingerprint.columns("w"), project_rows(values.T))


def assert_same_sums(found, expected):
    assert_same_lines(found.rows("w"), expected.rows("w"))
    assert_same_lines(found.columns("w"), expected.columns("w"))
    ours, theirs = found.tensors["w"], expected.tensors["w"]
    assert replace(ours, storage=theirs.storage, noise=theirs.noise) == theirs


@given(st.integers(2, 150), st.integers(1, 100), st.sampled_from([BF16, np.float16, np.float32]))
def test_any_shape_matches_the_oracle(rows, columns, dtype):
    array = normal(rows, columns, dtype=dtype)
    assert_matches_oracle(of(array), array.astype(np.float32))


@pytest.mark.parametrize("shape", [(1100, 2050), (20_000, 3), (11, 300_001)])
def test_several_blocks_match_the_oracle(shape):
    values = normal(*shape)
    assert_matches_oracle(of(values), values)


@pytest.mark.parametrize("shape", [(90, 70), (70_000,)])
def test_moments(shape):
    values = normal(*shape) + np.float32(0.01)
    found, exact = summary(values), values.astype(np.float64)
    assert found.norm == pytest.approx(np.linalg.norm(exact), rel=1e-6)
    assert found.mean == pytest.approx(exact.mean(), rel=1e-6)
    assert found.kurtosis == pytest.approx(np.mean(exact**4) / np.mean(exact**2) ** 2, rel=1e-6)


def test_the_digest_is_the_signs_of_the_folded_unit_sketches():
    values = normal(9000, 20)
    rows = project_rows(values)
    expected = np.packbits(fold(rows.sketches / rows.norms[:, None]) > 0)
    assert summary(values).simhash == expected.tobytes().hex()


@pytest.mark.parametrize("narrow", [BF16, np.float16])
@pytest.mark.parametrize("wide", [np.float32, np.float64])
def test_a_wider_copy_gives_the_same_bits(narrow, wide):
    array = normal(8300, 41, dtype=narrow)
    assert_same_sums(of(array.astype(wide)), of(array))
    assert summary(array[0].astype(wide)).hash == summary(array[0]).hash


@pytest.mark.parametrize("shape", [(40, 30), (30,)])
def test_the_hash_sees_float64_differences_below_float32(shape):
    base = normal(*shape).astype(np.float64)
    copies = [base.copy() for _ in range(3)]
    copies[1].flat[7] *= 1 + 1e-12
    copies[2].flat[7] *= 1 + 2e-12
    assert len({summary(copy).hash for copy in copies}) == 3


@pytest.mark.parametrize("bit", range(32))
def test_line_hashes_see_one_bit_flipped_at_the_corners_of_a_rectangle(bit):
    values = normal(20, 20)
    edited = values.copy()
    edited.view(np.uint32)[np.ix_([3, 11], [5, 6])] ^= np.uint32(1 << bit)
    before, after = of(values), of(edited)
    assert list(np.flatnonzero(before.rows("w").hashes != after.rows("w").hashes)) == [3, 11]
    assert list(np.flatnonzero(before.columns("w").hashes != after.columns("w").hashes)) == [5, 6]


def test_the_hash_knows_the_dimensions_but_not_the_sign_of_zero():
    zeros = np.zeros((4, 6), np.float32)
    assert summary(zeros).hash == summary(-zeros).hash != summary(zeros.reshape(6, 4)).hash
    assert summary(zeros[0]).hash == summary(-zeros[:1]).hash
    assert (summary(zeros).norm, summary(zeros).kurtosis, summary(zeros).noise) == (0, 0, 0)
    assert not of(zeros).rows("w").sketches.any()


@pytest.mark.parametrize("scale", [2.0**120, 2.0**50, 2.0**-40, 2.0**-70, 2.0**-100])
def test_huge_and_tiny_values_scale_the_result(scale):
    values = normal(40, 50)
    plain, scaled = of(values), of(values * np.float32(scale))
    assert scaled.tensors["w"].norm / scale == pytest.approx(plain.tensors["w"].norm)
    assert scaled.tensors["w"].kurtosis == pytest.approx(plain.tensors["w"].kurtosis)
    assert scaled.tensors["w"].simhash == plain.tensors["w"].simhash
    for side in ("rows", "columns"):
        found, expected = getattr(scaled, side)("w"), getattr(plain, side)("w")
        np.testing.assert_allclose(found.sketches / scale, expected.sketches, atol=1e-5)
        np.testing.assert_allclose(found.norms / scale, expected.norms, rtol=1e-6)


@pytest.mark.parametrize("side", ["rows", "columns"])
def test_one_dead_line_keeps_its_norm(side):
    values = normal(8300, 20)
    line = values[-3] if side == "rows" else values[:, -3]
    line *= np.float32(1e-25)
    norms = getattr(of(values), side)("w").norms
    assert norms[-3] / np.linalg.norm(line.astype(np.float64)) == pytest.approx(1)


@pytest.mark.parametrize("value", [np.finfo(np.float32).min, 1e-45])
def test_the_ends_of_float32_give_finite_sketches(value):
    found = of(np.full((40, 500), value, np.float32))
    rows, expected = found.rows("w"), np.sign(value) * fold(np.ones((500, 1), np.float32)).T
    assert np.isfinite([*rows.sketches.flat, *rows.norms, *rows.noise]).all()
    assert (np.sign(rows.sketches) == np.sign(expected)).all()
    assert found.tensors["w"].norm / abs(float(np.float32(value))) == pytest.approx(20_000**0.5)


@pytest.mark.parametrize(
    ("value", "dtype", "named"),
    [(np.nan, BF16, "NaN"), (-np.inf, np.float16, "-Inf"), (1e300, np.float64, r"1e\+300, .*")],
)
def test_the_first_value_that_is_not_finite_is_named(value, dtype, named):
    array = normal(9000, 20, dtype=dtype)
    array[8500, 19] = array[8700, 2] = value
    with pytest.raises(FormatError, match=f"w holds {named} at row 8500, column 19"):
        of(array)
    with pytest.raises(FormatError, match="at row 0, column 19"):
        of(array[8500])


@pytest.mark.parametrize("shape", [(30, 20), (20,)])
async def test_allowed_nonfinite_values_count_as_zero_but_change_the_hash(shape):
    found = []
    for value in (0, np.nan, -np.nan, np.inf, -np.inf):
        array = normal(*shape)
        array.flat[[3, 17]] = value
        fingerprint = await streamed(array.tobytes(), [matrix_of("w", array)], allow_nonfinite=True)
        found.append(fingerprint.tensors["w"])
    assert [tensor.nonfinite for tensor in found] == [0, 2, 2, 2, 2]
    assert len({(tensor.norm, tensor.simhash) for tensor in found}) == 1
    assert len({tensor.hash for tensor in found}) == 4


@pytest.mark.parametrize("shape", [(70, 9000), (1, 9000), (50, 1)])
async def test_a_transposed_matrix_equals_its_twin(shape):
    values = normal(*shape)
    matrix = replace(matrix_of("w", values.T, transposed=True), shape=shape)
    found, twin = await streamed(values.T.tobytes(), [matrix]), of(values)
    for field in ("hash", "simhash", "rows", "columns"):
        assert getattr(found.tensors["w"], field) == getattr(twin.tensors["w"], field)
    if len(values) == 1:
        np.testing.assert_array_equal(found.values("w"), values[0])
    else:
        assert_matches_oracle(found, values)


@pytest.mark.parametrize(("heads", "width"), [(3, 64), (70, 128), (110, 80)])
async def test_a_converters_row_order_is_undone(heads, width):
    values = normal(heads * width, 24)
    stored = values.reshape(heads, 2, width // 2, -1).swapaxes(1, 2).reshape(values.shape)
    order, tapped = {"row_order": (heads, width // 2, 2, 1)}, np.zeros_like(values)

    def tap(_, rows, block):
        tapped[rows] = block

    found = await streamed(stored.tobytes(), [matrix_of("w", stored, **order)], tap=tap)
    assert_matches_oracle(found, values)
    assert found.id == of(values).id
    np.testing.assert_array_equal(tapped, values)
    bias = await streamed(stored[:, 0].tobytes(), [matrix_of("w", stored[:, 0], **order)])
    np.testing.assert_array_equal(bias.values("w"), values[:, 0])
    assert bias.id == of(values[:, 0]).id


def random_blocks(kind, rows=70, columns=768):
    """Random codes under finite scales, as a matrix, its bytes and what `gguf` makes of them."""
    quantization = gguf.GGMLQuantizationType[kind]
    values, size = gguf.GGML_QUANT_SIZES[quantization]
    blocks = np.random.default_rng(0).integers(0, 256, (rows * columns // values, size), np.uint8)
    scales_at = {"Q2_K": [81, 83], "Q3_K": [109], "Q6_K": [209]}.get(kind, [1, 3])
    blocks[:, scales_at] &= 0b11101111
    span = Span("weights", 0, blocks.size)
    matrix = Matrix("w", (rows, columns), rows, columns, Encoding(kind), (span,))
    return matrix, blocks, gguf.dequantize(blocks, quantization).reshape(rows, columns)


@pytest.mark.parametrize("kind", [*BLOCKS, "IQ4_NL"])
async def test_block_types_agree_with_gguf_bit_for_bit(kind):
    matrix, blocks, values = random_blocks(kind)
    found = await streamed(blocks.tobytes(), [matrix])
    assert_same_sums(found, of(values))
    noise = encodings.rounding_noise(matrix, 0, matrix.rows, [blocks.ravel()])
    np.testing.assert_allclose(found.rows("w").noise, noise, rtol=1e-5)
    for total in (found.tensors["w"].noise, np.linalg.norm(found.columns("w").noise)):
        assert total == pytest.approx(np.linalg.norm(noise), rel=1e-5)


async def test_an_infinite_block_scale_is_refused():
    matrix, blocks, _ = random_blocks("Q8_0")
    blocks[25, :2] = np.array([np.inf], np.float16).view(np.uint8)
    with pytest.raises(FormatError, match="at row 1, column 32"):
        await streamed(blocks.tobytes(), [matrix])


def test_the_noise_of_floats_is_what_rounding_really_adds():
    values = normal(200, 300)
    rounded = of(values.astype(BF16))
    error = np.linalg.norm(values.astype(BF16).astype(np.float32) - values)
    assert rounded.tensors["w"].noise == pytest.approx(error, rel=0.05)
    assert np.linalg.norm(rounded.rows("w").noise) == pytest.approx(error, rel=0.05)


def test_a_drift_of_a_thousandth_survives_storage():
    values = normal(2000, 256)
    a, b = of(values).rows("w"), of(values + normal(2000, 256, seed=1) / 1000).rows("w")
    drift = np.linalg.norm(b.sketches - a.sketches) / np.linalg.norm(a.sketches)
    assert drift == pytest.approx(0.001, rel=0.02)


GOLDEN = """
import hashlib, numpy as np
from weightprint.fingerprint.arrays import fingerprint_arrays
from weightprint.fingerprint.projection import mix
values = (mix(np.arange(8300 * 37, dtype=np.uint64)) % 2001).astype("f4") / 1000 - 1
found = fingerprint_arrays({"w": values.astype("f2").reshape(-1, 37), "v": values[:9]})
lines = found.rows("w"), found.columns("w")
stored = b"".join(a.tobytes() for l in lines for a in (l.sketches, l.norms, l.hashes))
print(found.id, found.tensors["w"].simhash, hashlib.sha256(stored).hexdigest()[:16])
"""


@pytest.mark.parametrize("processor", ["host", "generic"])
def test_the_projection_is_pinned_on_every_processor(processor, tmp_path):
    other = {"NUMBA_CPU_NAME": processor, "NUMBA_CACHE_DIR": str(tmp_path)}
    variables = os.environ | ({} if processor == "host" else other)
    printed = subprocess.check_output([sys.executable, "-c", GOLDEN], env=variables, text=True)
    assert printed.split() == [
        "544af4003d07570a08f1d42b18777c72",
        "6ef4b7adb88c2c8654bacaf898ec82c9fe944a45f66318292972567528020e9d",
        "3c3732f528019a4c",
    ]


def test_the_signs_and_keys_are_pinned():
    assert keys(2).tolist() == [0x7B1DCDAF, 0xA1B965F5]  # The low halves of SplitMix64's outputs.
    assert signs(4).tolist() == [-1, 1, 1, -1]


def test_the_kernel_compiles_where_no_cache_can_be_written(monkeypatch):
    monkeypatch.setattr("numba.core.caching.CacheImpl._locator_classes", [])
    monkeypatch.setattr(jit, "packer", jit.packer.__wrapped__)
    values = normal(5, 5)
    assert summary(values).norm == pytest.approx(np.linalg.norm(values))


@pytest.mark.parametrize(("build", "variant"), [("projector", ("F32",)), ("packer", ())])
def test_threads_that_want_one_function_compile_it_once(build, variant, monkeypatch):
    rival, compiled = threading.Event(), []

    def compile_slowly(function, *_):
        compiled.append(function)
        rival.set() if len(compiled) > 1 else rival.wait(0.1)
        return function

    monkeypatch.setattr(jit, "_compile", compile_slowly)
    with ThreadPoolExecutor(2) as pool:
        # No real call asks for this precision, so the stand-in stays out of other tests.
        built = set(pool.map(lambda _: getattr(jit, build)(*variant, "int8"), range(2)))
    assert len(built) == len(compiled) == 1
