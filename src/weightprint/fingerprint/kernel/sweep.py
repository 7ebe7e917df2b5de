"""The kernel's inner loop: one sweep along a few rows that belong to the same bin.

Taking rows together divides the traffic to the column sums by their number.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from weightprint.fingerprint.projection import BINS

from .dequantize import BLOCKS, PLAIN
from .scaled import Form, Reader, SquareSums
from .simd import INT64, Pointer, Variable, Vector

SQUARES, NOISE = BINS, BINS + 1
"""Where a row's sums hold, after its sketch, its sum of squares and what its noise follows from."""
UNROLLED_VALUES = 32


class Row:
    """The running sums of one row."""

    def __init__(self, index: ir.Value, signs: Pointer, keys: Pointer, zero: Vector) -> None:
        self.index = index
        self.sign = (signs + index).broadcast().widen(zero.dtype)
        self.key = (keys + index).broadcast()
        self.sketch, self.squares, self.noise = Variable(zero), Variable(zero), zero
        self.hash = Variable(Vector.constant(zero.builder, 0, np.uint32))


class Sweep:
    """Writes the code of the loop. Each argument is as `_sweep` describes it."""

    def __init__(
        self, kind: str, height: int, width: ir.Value, pointers: Sequence[Pointer]
    ) -> None:
        self.data, members, self.moments = pointers[:3]
        row_signs, row_keys, self.row_sums, self.row_hashes = pointers[3:7]
        self.signs, self.keys, self.sketches, self.squares, self.hashes = pointers[7:12]
        self.tables = pointers[12:]
        self.kind, self.width, self.builder = kind, width, self.data.builder
        zero = Vector.constant(self.builder, 0, self.sketches.dtype)
        self.rows = [Row((members + n).item(), row_signs, row_keys, zero) for n in range(height)]
        self.total, self.quartic = Variable(zero), Variable(zero)

    def write(self) -> None:
        if self.kind in PLAIN:
            self._take_plain()
        elif self.kind in BLOCKS:
            self._take_blocks()
        else:
            self._take_codes()
        for row in self.rows:
            sums = self.row_sums + self.builder.mul(row.index, INT64(NOISE + 1))
            sums.store(row.sketch.get())
            (sums + SQUARES).store_first(row.squares.get().total())
            (sums + NOISE).store_first(row.noise)
            (self.row_hashes + row.index).store_first(row.hash.get().total())
        for at, moment in ((self.moments, self.total), (self.moments + 1, self.quartic)):
            at.store_first(at.broadcast() + moment.get().total().widen(np.float64))

    def _take_plain(self) -> None:
        builder, (dtype, widen) = self.builder, PLAIN[self.kind]
        starts = [self.data.view(dtype) + builder.mul(row.index, self.width) for row in self.rows]
        rest = builder.urem(self.width, INT64(BINS))
        whole = builder.sub(self.width, rest)
        with cgutils.for_range_slice(builder, INT64(0), whole, INT64(BINS)) as (column, _):
            self._add(column, (widen((start + column).load()) for start in starts))
        with builder.if_then(cgutils.is_true(builder, rest)):
            self._add(whole, (widen((start + whole).load(rest)) for start in starts))

    def _take_blocks(self) -> None:
        builder, (values, size, unpack) = self.builder, BLOCKS[self.kind]
        count = builder.udiv(self.width, INT64(values))
        row_bytes = builder.mul(count, INT64(size))
        starts = [self.data + builder.mul(row.index, row_bytes) for row in self.rows]
        squared_steps = [Variable(row.noise) for row in self.rows]
        with cgutils.for_range(builder, count) as loop:
            blocks = [unpack(start + builder.mul(loop.index, INT64(size))) for start in starts]
            for total, block in zip(squared_steps, blocks, strict=True):
                steps = next(block)
                total.add(steps * steps)
            first = builder.mul(loop.index, INT64(values))
            if values > UNROLLED_VALUES:
                self._add_from_stack(first, values, blocks)
            else:
                for at in range(0, values, BINS):
                    self._add(builder.add(first, INT64(at)), map(next, blocks))
        for row, total in zip(self.rows, squared_steps, strict=True):
            # Each lane stands for a sixteenth of a block, and an error is uniform within a step.
            row.noise = (total.get() * (values / BINS / 12)).total()

    def _take_codes(self) -> None:
        builder, form = self.builder, Form.of(self.kind)
        readers = [Reader(form, self.data, self.tables, row.index) for row in self.rows]
        squares = SquareSums(self.rows[0].noise)
        with cgutils.for_range(builder, builder.udiv(self.width, INT64(BINS))) as loop:
            values, unbiased = zip(*(reader.read(loop.index) for reader in readers), strict=True)
            self._add(builder.mul(loop.index, INT64(BINS)), values)
            if form.norms == "norms":
                squares.add(unbiased)
        for number, row in enumerate(self.rows):
            row.noise = squares.total(number)

    def _add_from_stack(self, first: ir.Value, values: int, blocks: list[Iterator[Vector]]) -> None:
        """Going by way of the stack keeps a long block's loop short, and its sums in registers."""
        builder = self.builder
        decoded = [Pointer.to_stack(builder, values, np.float32) for _ in blocks]
        for block, into in zip(blocks, decoded, strict=True):
            for run, lanes in enumerate(block):
                (into + run * BINS).store(lanes)
        with cgutils.for_range_slice(builder, INT64(0), INT64(values), INT64(BINS)) as (at, _):
            self._add(builder.add(first, at), ((each + at).load() for each in decoded))

    def _add(self, column: ir.Value, runs: Iterable[Vector]) -> None:
        """Take in sixteen values of each row, from `column` on."""
        dtype = self.sketches.dtype
        signs, keys = (self.signs + column).load().widen(dtype), (self.keys + column).load()
        places = self.sketches + column, self.squares + column, self.hashes + column
        sketch, squares, hashes = (place.load() for place in places)
        for row, run in zip(self.rows, runs, strict=True):
            bits = (run + 0).view(np.uint32)
            word, value = bits ^ bits >> 16, run.widen(dtype)
            square = value * value
            row.sketch.add_product(value, signs)
            row.squares.add(square)
            row.hash.add(word * keys)
            sketch = value.fma(row.sign, sketch)
            squares += square
            hashes += word * row.key
            self.total.add(value)
            self.quartic.add_product(square, square)
        for place, lanes in zip(places, (sketch, squares, hashes), strict=True):
            place.store(lanes)


def _sweep(_: Any, kind: Any, height: Any, width: Any, arrays: Any) -> Any:
    """Sum `height` rows of `width` values, stored as `kind`. The arrays, all contiguous, are:

    - of the block: its bytes; which rows to take; its sum and its sum of fourth powers, added to
    - of its rows: signs; keys; sums and hashes, set for the rows taken
    - of its columns: signs; keys; sketches in the rows' bin, squares and hashes, added to
    - for scaled codes, their tables
    """

    def write(context: Any, builder: ir.IRBuilder, _: Any, arguments: Sequence[ir.Value]) -> None:
        typed = zip(arrays, cgutils.unpack_tuple(builder, arguments[3]), strict=True)
        pointers = [Pointer.to_array(context, builder, form, array) for form, array in typed]
        Sweep(kind.literal_value, height.literal_value, arguments[2], pointers).write()

    return types.void(kind, height, width, arrays), write


sweep: Any = intrinsic(prefer_literal=True)(_sweep)
