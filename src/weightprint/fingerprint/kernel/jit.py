"""The kernel's numba functions, each compiled on first use and cached on disk."""

import hashlib
import threading
from collections.abc import Callable
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

import numba
import numpy as np

from weightprint.fingerprint import projection
from weightprint.fingerprint.projection import BINS, LARGEST, PEAK_CODE, SWEEP_ROWS

from .dequantize import BLOCKS, PLAIN
from .lines import add_into, largest, round_into
from .scaled import TABLE_TYPES
from .sweep import sweep

TINY = 1e-30
"""A float32 sum of powers below this may have lost terms to underflow."""
SMALLEST = float(np.finfo(np.float32).smallest_subnormal)

T = TypeVar("T")
P = ParamSpec("P")
Array = Any
"""Any NumPy array; the signature given to numba says which."""

_COMPILING = threading.Lock()


def _once(build: Callable[P, T]) -> Callable[P, T]:
    """Like `cache`, which alone would let two threads compile the same function at once."""
    cached = cast(Callable[P, T], cache(build))

    @wraps(build)
    def locked(*arguments: P.args, **options: P.kwargs) -> T:
        with _COMPILING:
            return cached(*arguments, **options)

    return locked


@_once
def projector(kind: str, precision: str) -> Callable[..., bool]:
    """Sums a block of `kind` in `precision`, and tells whether every sum stayed in range."""

    def project(
        data: Array,
        coding: tuple[Array, ...],
        width: int,
        schedule: tuple[Array, Array, Array, Array],
        tables: tuple[Array, Array],
        outputs: tuple[Array, Array, Array, Array, Array],
    ) -> bool:
        signs, keys, order, slots = schedule
        rows, row_hashes, columns, column_hashes, moments = outputs
        squares = columns[len(columns) - 1]
        at = 0
        while at < len(order):
            slot, alike = slots[order[at]], 1
            while (
                at + alike < len(order) and slots[order[at + alike]] == slot and alike < SWEEP_ROWS
            ):
                alike += 1
            arrays = (
                *(data, order[at:], moments, signs, keys, rows, row_hashes),
                *(tables[0], tables[1], columns[slot], squares, column_hashes),
                *coding,
            )
            if alike == SWEEP_ROWS:
                sweep(kind, SWEEP_ROWS, width, arrays)
                at += SWEEP_ROWS
            else:
                sweep(kind, 1, width, arrays)
                at += 1
        # A line that is not all zeros has a hash that is not 0.
        lost = any_values = False
        for row in range(len(rows)):
            lost |= (rows[row, BINS] < TINY) & (row_hashes[row] != 0)
            any_values |= row_hashes[row] != 0
        for column in range(width):
            lost |= (squares[column] < TINY) & (column_hashes[column] != 0)
        return not lost and (TINY < moments[1] < np.inf or (moments[1] == 0 and not any_values))

    coding = () if kind in PLAIN or kind in BLOCKS else TABLE_TYPES
    sums = getattr(numba, precision)[:, ::1]
    indices, signs, words = numba.intp[::1], numba.float32[::1], numba.uint32[::1]
    arguments = (
        numba.uint8[::1].copy(readonly=True),
        numba.types.Tuple([getattr(numba, name)[::1].copy(readonly=True) for name in coding]),
        numba.int64,
        numba.types.Tuple([signs, words, indices, indices]),
        numba.types.Tuple([signs, words]),
        numba.types.Tuple([sums, words, sums, words, numba.float64[::1]]),
    )
    return _compile(project, arguments, kind, precision)


@_once
def packer(precision: str) -> Callable[..., float]:
    """Rounds lines for storage, folds their unit sketches, and gives their sum of squares."""

    def pack(
        sums: Array,
        logical: Array,
        signs: Array,
        folded: Array,
        codes: Array,
        scales: Array,
        norms: Array,
    ) -> float:
        squared_norm = 0.0
        for line in range(len(sums)):
            squares, peak = np.float64(sums[line, BINS]), largest(sums[line])
            norm = np.sqrt(squares)
            # Past float32's range a sketch keeps its direction, though not its length.
            shrink = LARGEST / 2 / peak if peak > LARGEST / 2 else 1.0
            scale = np.float32(peak * shrink / PEAK_CODE + SMALLEST)
            to_code, to_unit = shrink / np.float64(scale), signs[line] / norm if norm else 0.0
            round_into(codes[line], sums[line], to_code)
            add_into(folded[logical[line] % BINS], sums[line], to_unit)
            scales[line], norms[line] = scale, norm if norm < LARGEST else LARGEST
            squared_norm += squares
        return squared_norm

    floats = numba.float32[::1]
    arguments = (
        *(getattr(numba, precision)[:, :], numba.intp[::1], floats, numba.float64[:, ::1]),
        *(numba.int16[:, ::1], floats, floats),
    )
    return _compile(pack, arguments, precision)


def _compile(
    function: Callable[..., T], arguments: tuple[Any, ...], *variant: str
) -> Callable[..., T]:
    # numba names its cache files after the function, and notices changes to one source file only.
    # With a name of its own, a variant is never stale, nor mixed up with one compiled meanwhile.
    function.__qualname__ = "_".join([function.__name__, *variant, _source_stamp()])
    jit: Any = partial(numba.njit, function, nogil=True, error_model="numpy", _nrt=False)
    try:
        dispatcher = jit(cache=True)
        # Before it loads any code, numba imports its whole library, which takes longer than
        # reading a small model does. These functions call none of it, nor its runtime (`_nrt`).
        on_disk = dispatcher._cache
        on_disk.load_overload = getattr(on_disk, "_load_overload", on_disk.load_overload)
        dispatcher.compile(arguments)
    except Exception:  # No folder takes the cache, the disk is full, or the cache is damaged.
        dispatcher = jit()
        dispatcher.compile(arguments)
    dispatcher.disable_compile()
    return cast(Callable[..., T], dispatcher)


@cache
def _source_stamp() -> str:
    """A hash of all the code that goes into a compiled function."""
    paths = sorted([*Path(__file__).parent.glob("*.py"), Path(projection.__file__)])
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:8]
