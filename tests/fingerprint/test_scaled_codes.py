"""The kernel's scaled-code path against the NumPy decoders, bit for bit."""

import os
import platform
import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from tests.support import packing
from tests.support.checkpoints import plan, with_source
from tests.support.matrices import assert_same_lines, normal, streamed
from tests.support.models import save
from weightprint import FormatError
from weightprint.fingerprint import kernel
from weightprint.fingerprint.kernel.schedule import schedule_range
from weightprint.fingerprint.kernel.simd import has_feature
from weightprint.formats import encodings
from weightprint.formats.encodings.codes import ScaledCodes
from weightprint.formats.encodings.rows import read_buffers
from weightprint.formats.model import Encoding

SCHEMES = packing.SCHEMES | {
    "mlx3": partial(packing.mlx_affine, bits=3, size=32),
    "comfy-nvfp4": packing.comfy_nvfp4,
}
LEFT_TO_NUMPY = {"gptq3", "compressed-reordered"}
FUSED = ["fp8-block", "fp8-row", "fp8-tensor", "mxfp8", "int8", "gptq4", "gptq-reordered", "awq"]
FUSED += ["compressed4", "nf4", "nf4-nested", "mxfp4", "nvfp4", "comfy-nvfp4", "mlx3"]
"""Not all the schemes, since each new form takes a second to compile."""


def checkpoint(folder, scheme, shape=(224, 416), damage=None):
    parts, _ = SCHEMES[scheme](normal(*shape))
    if damage:
        damage(parts)
    if scheme == "comfy-nvfp4":
        parts["comfy_quant"] = np.frombuffer(b'{"format": "nvfp4"}', np.uint8)
    config = {"quantization": {"bits": int(scheme[3]), "group_size": 32}} if "mlx" in scheme else {}
    save(folder, {f"up_proj.{end}": part for end, part in parts.items()}, config=config)
    (matrix,) = plan(folder).matrices
    return matrix


def both_ways(folder, matrix, monkeypatch, **options):
    """The fingerprint through the kernel and through NumPy, and which blocks the kernel took."""
    project, taken = kernel.project_codes, []

    def recorded(*arguments):
        taken.append((sums := project(*arguments)) is not None)
        return sums

    def fingerprint():
        return with_source(folder, lambda source: streamed(source, [matrix], **options))

    # Blocks of 64 rows, which begin within bands.
    monkeypatch.setattr("weightprint.fingerprint.stream.chunks.BLOCK_ROWS", 64)
    monkeypatch.setattr(kernel, "project_codes", recorded)
    found = fingerprint()
    monkeypatch.setattr(encodings, "scaled_codes", lambda *_: None)
    return found, fingerprint(), taken


def assert_same(found, expected):
    # Elsewhere NumPy fuses the multiplications and additions of the noise, and the kernel does not.
    rtol = 0 if platform.machine() in ("x86_64", "AMD64") else 1e-5
    ((name, ours),), (theirs,) = found.tensors.items(), expected.tensors.values()
    assert replace(ours, noise=theirs.noise) == theirs
    np.testing.assert_allclose(ours.noise, theirs.noise, rtol=rtol)
    for side in ("rows", "columns"):
        lines = getattr(found, side)(name), getattr(expected, side)(name)
        assert_same_lines(*lines)
        np.testing.assert_allclose(lines[0].noise, lines[1].noise, rtol=rtol)


@pytest.mark.parametrize("scheme", [*FUSED, *sorted(LEFT_TO_NUMPY)])
def test_the_kernel_gives_what_the_decoder_gives(tmp_path, monkeypatch, scheme):
    found, expected, taken = both_ways(tmp_path, checkpoint(tmp_path, scheme), monkeypatch)
    assert_same(found, expected)
    assert not taken if scheme in LEFT_TO_NUMPY else set(taken) == {True}


def test_act_order_tables_are_widened_once_for_all_the_blocks_of_a_matrix(tmp_path):
    matrix, memo = checkpoint(tmp_path, "gptq-reordered"), {}

    def codes_from(start):
        buffers = with_source(
            tmp_path, lambda source: read_buffers(source, matrix, start, start + 64)
        )
        return encodings.scaled_codes(matrix, start, start + 64, buffers, memo)

    first, second = codes_from(0), codes_from(64)
    assert first.scales is second.scales
    assert first.bands.tolist() != second.bands.tolist()


@pytest.mark.parametrize("features", ["", "+avx2"])
def test_levels_are_looked_up_alike_without_the_newest_instructions(tmp_path, features):
    if features and not has_feature("avx2"):
        pytest.skip("this processor has no AVX2")
    other = {"CPU_NAME": "generic", "CPU_FEATURES": features, "CACHE_DIR": str(tmp_path)}
    variables = os.environ | {f"NUMBA_{name}": value for name, value in other.items()}
    test = f"{__file__}::test_the_kernel_gives_what_the_decoder_gives[nf4]"
    command = [sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path / 'run'}", test]
    run = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout


@pytest.mark.parametrize(
    ("shape", "expected_taken"),
    [((65, 8208), [True, False]), ((67, 16), [True, True]), ((9, 150), [False])],
)
def test_lone_rows_and_odd_widths(tmp_path, monkeypatch, shape, expected_taken):
    matrix = checkpoint(tmp_path, "fp8-block", shape)
    found, expected, taken = both_ways(tmp_path, matrix, monkeypatch)
    assert_same(found, expected)
    assert taken == expected_taken


@pytest.mark.parametrize("dtype", ["F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ"])
def test_every_code_of_a_small_float(tmp_path, monkeypatch, dtype):
    """Each is in a block of its own, so that one NaN cannot hide another."""
    codes = np.full((256, 64, 16), 0x38, np.uint8)
    codes[:, 5, 7] = np.arange(256)

    def fill(parts):
        parts["weight"].view(np.uint8)[:] = codes.reshape(-1, 16)

    matrix = checkpoint(tmp_path, "fp8-block", (256 * 64, 16), fill)
    matrix = replace(matrix, encoding=Encoding(dtype.replace("F8", "FP8"), matrix.encoding.options))
    found, expected, taken = both_ways(tmp_path, matrix, monkeypatch, allow_nonfinite=True)
    assert_same(found, expected)
    assert taken == np.isfinite(encodings.DECODERS[matrix.encoding.kind].levels).tolist()


@pytest.mark.parametrize("scale", [0, -1e-3, 1e-42, 1e-25, 1e30, 3e38, np.inf, np.nan])
@pytest.mark.parametrize(("scheme", "table"), [("fp8-row", "weight_scale"), ("gptq4", "scales")])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_unusual_scales(tmp_path, monkeypatch, scheme, table, scale):
    def damage(parts):
        parts[table] = parts[table].astype(np.float32)
        parts[table][3, 0] = scale

    matrix = checkpoint(tmp_path, scheme, (32, 128), damage)
    assert_same(*both_ways(tmp_path, matrix, monkeypatch, allow_nonfinite=True)[:2])


@pytest.mark.parametrize("spread", [0.1, 2, 3, 4, 30])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_squared_steps_are_those_of_summing_row_by_row(spread, dtype):
    rng = np.random.default_rng(0)
    for _ in range(50):
        scales = rng.lognormal(-5, spread, (5, 2)).clip(max=6e4).astype(dtype).astype(np.float32)
        scales *= rng.integers(-1, 2, scales.shape)
        bands = rng.integers(0, 5, 300)
        codes = ScaledCodes(np.empty((300, 1), np.uint8), 4, np.empty(16), scales, bands, 1, gain=1)
        expected = np.square(scales[bands], dtype=np.float64).cumsum(axis=0)[-1]
        np.testing.assert_array_equal(codes.squared_steps(), expected)


def test_a_nan_is_refused_by_name(tmp_path):
    def damage(parts):
        parts["weight"][70, 33] = np.nan

    matrix = checkpoint(tmp_path, "fp8-block", damage=damage)
    with pytest.raises(FormatError, match="holds NaN at row 70, column 33"):
        with_source(tmp_path, partial(streamed, matrices=[matrix]))


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_signalling_nan_among_the_levels_is_refused_without_a_warning(tmp_path):
    def damage(parts):
        parts["weight.quant_map"] = packing.NF4.copy()
        parts["weight.quant_map"].view(np.uint32)[3] = 0x7F800001

    matrix = checkpoint(tmp_path, "nf4", damage=damage)
    with pytest.raises(FormatError, match="holds NaN"):
        with_source(tmp_path, partial(streamed, matrices=[matrix]))


@pytest.mark.parametrize("group", [-1, 99])
def test_a_group_without_scales_is_refused_by_name(tmp_path, monkeypatch, group):
    def damage(parts):
        parts["g_idx"][-1] = group

    # Or planning would come upon it first.
    monkeypatch.setattr("weightprint.formats.encodings.groups.PROBE_VALUES", 1)
    matrix = checkpoint(tmp_path, "gptq4", damage=damage)
    with pytest.raises(FormatError, match="names groups that do not fit"):
        with_source(tmp_path, partial(streamed, matrices=[matrix]))


@pytest.mark.parametrize(
    "damage",
    [
        {"data": np.zeros((3, 16), np.uint8)},
        {"data": np.zeros((4, 15), np.uint8)},
        {"order": "down"},
        {"dtype": "I8"},
        {"levels": np.ones(15, np.float32)},
        {"scales": np.ones((2, 1), np.float32)},
        {"zeros": np.ones((1, 2), np.float32)},
        {"bands": np.array([0, 0, 1, 2])},
        {"bands": np.array([0, -1, 1, 1])},
        {"run": 1},
        {"run": 24},
    ],
)
def test_the_kernel_declines_what_it_would_read_beyond(damage):
    data, levels = np.zeros((4, 16), np.uint8), np.ones(16, np.float32)
    codes = ScaledCodes(data, 4, levels, np.ones((2, 2), np.float32), np.array([0, 0, 1, 1]), 16)
    assert kernel.project_codes(codes, 32, schedule_range(0, 4))
    assert kernel.project_codes(codes._replace(**damage), 32, schedule_range(0, 4)) is None
