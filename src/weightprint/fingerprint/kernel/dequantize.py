"""The types that the kernel decodes for itself, bit for bit as `formats.encodings` does."""

import platform
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from .simd import Pointer, Vector, has_feature

Unpack = Callable[[Pointer], Iterator[Vector]]
"""Given one block's bytes, yields its rounding steps and then its values, sixteen at a time."""


def widen_bf16(stored: Vector) -> Vector:
    return (stored.widen(np.uint32) << 16).view(np.float32)


def widen_f16(stored: Vector) -> Vector:
    if has_feature("f16c") or platform.machine().lower() in ("arm64", "aarch64"):
        return stored.view(np.float16).widen(np.float32)
    # Without the instruction, as in some virtual machines, LLVM calls a function that numba lacks.
    bits = stored.widen(np.uint32)
    magnitude = ((bits & 0x7FFF) << 13).view(np.float32) * 2.0**112
    is_special = (bits & 0x7C00) + 0x400 >> 15
    return (magnitude.view(np.uint32) | is_special * 0x7F800000 | bits >> 15 << 31).view(np.float32)


PLAIN: dict[str, tuple[type[np.generic], Callable[[Vector], Vector]]] = {
    "F32": (np.float32, lambda stored: stored),
    "F16": (np.uint16, widen_f16),
    "BF16": (np.uint16, widen_bf16),
}
"""How a value is loaded, and how it then becomes a float32."""


def _half(at: Pointer) -> Vector:
    return widen_f16(at.view(np.uint16).broadcast())


def _bytes(at: Pointer, dtype: type[np.integer] = np.uint8) -> Vector:
    return at.view(dtype).load().widen(np.int32)


def q8_0(block: Pointer) -> Iterator[Vector]:
    step = _half(block)
    yield step
    for start in (2, 18):
        yield _bytes(block + start, np.int8).widen(np.float32) * step


def legacy(block: Pointer, *, bits: int, has_minimum: bool) -> Iterator[Vector]:
    """Q4_0, Q4_1, Q5_0 and Q5_1: a step, perhaps a minimum and fifth bits, then nibbles."""
    step, rest = _half(block), block + (4 if has_minimum else 2)
    yield step
    for run in range(2):
        codes = _bytes(rest + (4 if bits == 5 else 0)) >> 4 * run & 15
        if bits == 5:
            codes |= (rest.view(np.int32).broadcast() >> range(16 * run, 16 * run + 16) & 1) << 4
        if has_minimum:
            yield codes.widen(np.float32).fma(step, _half(block + 2))
        else:
            yield (codes - 2 ** (bits - 1)).widen(np.float32) * step


def _two_bits(codes: Pointer, run: int) -> Vector:
    return _bytes(codes + run // 8 * 32 + run % 2 * 16) >> run % 8 // 2 * 2 & 3


def q2_k(block: Pointer) -> Iterator[Vector]:
    steps = _half(block + 80) * (_bytes(block) & 15).widen(np.float32)
    offsets = _half(block + 82) * (_bytes(block) >> 4).widen(np.float32) * -1
    yield steps
    for run in range(16):
        codes = _two_bits(block + 16, run)
        yield codes.widen(np.float32).fma(steps.shuffle(run), offsets.shuffle(run))


def q3_k(block: Pointer) -> Iterator[Vector]:
    # The last sixteen bytes: two of codes, twelve that hold sixteen scales, and the scales' unit.
    tail = _bytes(block + 94)
    low = tail.shuffle([*range(2, 10)] * 2) >> np.repeat([0, 4], 8) & 15
    high = tail.shuffle([*range(10, 14)] * 4) >> np.repeat([0, 2, 4, 6], 4) & 3
    steps = _half(block + 108) * ((low | high << 4) - 32).widen(np.float32)
    yield steps
    for run in range(16):
        third = _bytes(block + run % 2 * 16) << 2 >> run // 2 & 4
        yield ((_two_bits(block + 32, run) | third) - 4).widen(np.float32) * steps.shuffle(run)


def q4_k(block: Pointer, *, five_bits: bool = False) -> Iterator[Vector]:
    # Twelve bytes hold eight scales and eight minimums of six bits each, in runs of four.
    head = _bytes(block)
    low = head.shuffle([*range(4, 8), *range(12, 16), *range(8, 16)])
    high = head.shuffle([*range(4, 8)] * 2 + [*range(8, 12)] * 2)
    low = low >> np.repeat([0, 0, 0, 4], 4) & np.repeat([63, 15, 63, 15], 4)
    high = high >> 2 & np.repeat([0, 48, 0, 48], 4)
    units = widen_f16(block.view(np.uint16).load().shuffle([0] * 8 + [1] * 8))
    factors = (low | high).widen(np.float32) * units * np.repeat([1, -1], 8)
    yield factors.shuffle([*range(8)] * 2)
    for run in range(8):
        for start in (0, 16):
            codes = _bytes(block + (48 if five_bits else 16) + run // 2 * 32 + start)
            codes = codes >> run % 2 * 4 & 15
            if five_bits:
                codes |= _bytes(block + 16 + start) << 4 >> run & 16
            yield codes.widen(np.float32).fma(factors.shuffle(run), factors.shuffle(8 + run))


def q6_k(block: Pointer) -> Iterator[Vector]:
    steps = _half(block + 208) * _bytes(block + 192, np.int8).widen(np.float32)
    yield steps
    for run in range(16):
        half, at = divmod(16 * run, 128)
        low = _bytes(block + 64 * half + at % 64) >> at // 64 * 4 & 15
        high = _bytes(block + 128 + 32 * half + at % 32) << 4 >> at // 32 * 2 & 48
        yield ((low | high) - 32).widen(np.float32) * steps.shuffle(run)


BLOCKS: dict[str, tuple[int, int, Unpack]] = {
    "Q8_0": (32, 34, q8_0),
    "Q4_0": (32, 18, partial(legacy, bits=4, has_minimum=False)),
    "Q4_1": (32, 20, partial(legacy, bits=4, has_minimum=True)),
    "Q5_0": (32, 22, partial(legacy, bits=5, has_minimum=False)),
    "Q5_1": (32, 24, partial(legacy, bits=5, has_minimum=True)),
    "Q2_K": (256, 84, q2_k),
    "Q3_K": (256, 110, q3_k),
    "Q4_K": (256, 144, q4_k),
    "Q5_K": (256, 176, partial(q4_k, five_bits=True)),
    "Q6_K": (256, 210, q6_k),
}
"""The values and the bytes of a block, and how to unpack it."""
