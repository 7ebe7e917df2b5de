"""Vectors of 16 lanes for the kernel. Operating on one writes LLVM instructions.

A lane is a bin, so the order of every sum is fixed here, and is the same on every processor.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partialmethod
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target
from numpy.typing import DTypeLike

from weightprint.fingerprint.projection import BINS

FLOAT_TYPES = {2: ir.HalfType(), 4: ir.FloatType(), 8: ir.DoubleType()}
INT32, INT64 = ir.IntType(32), ir.IntType(64)
PERMUTE_16, PERMUTE_8 = "llvm.x86.avx512.permvar.sf.512", "llvm.x86.avx2.permps"


def has_feature(name: str) -> bool:
    """Of the processor that numba compiles for, by LLVM's name."""
    return f"+{name}" in cpu_target.target_context.codegen().magic_tuple()[2].split(",")


def _scalar_type(dtype: np.dtype[Any]) -> ir.Type:
    return FLOAT_TYPES[dtype.itemsize] if dtype.kind == "f" else ir.IntType(8 * dtype.itemsize)


def _vector_type(dtype: np.dtype[Any]) -> ir.VectorType:
    return ir.VectorType(_scalar_type(dtype), BINS)


def _call(builder: ir.IRBuilder, name: str, dtype: np.dtype[Any], *arguments: ir.Value) -> ir.Value:
    """Call one of LLVM's own functions, which are named after the vector that they return."""
    name = f"{name}.v{BINS}{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"
    return _call_named(builder, name, _vector_type(dtype), *arguments)


def _call_named(
    builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value
) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _halves(lanes: "Vector") -> list[ir.Value]:
    halves = (ir.VectorType(INT32, 8)([*range(start, start + 8)]) for start in (0, 8))
    return [lanes.builder.shuffle_vector(lanes.value, lanes.value, half) for half in halves]


@dataclass(frozen=True)
class Vector:
    builder: ir.IRBuilder
    value: ir.Value
    dtype: np.dtype[Any]

    @classmethod
    def constant(cls, builder: ir.IRBuilder, numbers: Any, dtype: DTypeLike) -> "Vector":
        """One number for all lanes, or one for each."""
        array = np.full(BINS, numbers, dtype)
        return cls(builder, _vector_type(array.dtype)(array.tolist()), array.dtype)

    @classmethod
    def filled(cls, builder: ir.IRBuilder, scalar: ir.Value, dtype: DTypeLike) -> "Vector":
        vector = builder.insert_element(_vector_type(np.dtype(dtype))(None), scalar, INT32(0))
        return cls(builder, vector, np.dtype(dtype)).shuffle(0)

    def _like(self, value: ir.Value) -> "Vector":
        return Vector(self.builder, value, self.dtype)

    def _apply(self, on_integers: str, on_floats: str, other: Any) -> "Vector":
        if not isinstance(other, Vector):
            other = Vector.constant(self.builder, other, self.dtype)
        instruction = getattr(self.builder, on_floats if self.dtype.kind == "f" else on_integers)
        return self._like(instruction(self.value, other.value))

    __add__ = partialmethod["Vector"](_apply, "add", "fadd")
    __sub__ = partialmethod["Vector"](_apply, "sub", "fsub")
    __mul__ = partialmethod["Vector"](_apply, "mul", "fmul")
    __and__ = partialmethod["Vector"](_apply, "and_", "")
    __or__ = partialmethod["Vector"](_apply, "or_", "")
    __xor__ = partialmethod["Vector"](_apply, "xor", "")
    __lshift__ = partialmethod["Vector"](_apply, "shl", "")
    __rshift__ = partialmethod["Vector"](_apply, "lshr", "")

    def fma(self, factor: "Vector", term: "Vector") -> "Vector":
        """One instruction where the processor has it. If the product is exact, all agree."""
        return self.apply("fmuladd", factor, term)

    def apply(self, function: str, *others: "Vector") -> "Vector":
        """One of LLVM's functions of floats, such as `fabs`."""
        values = (vector.value for vector in (self, *others))
        return self._like(_call(self.builder, f"llvm.{function}", self.dtype, *values))

    def rounded(self, dtype: DTypeLike) -> "Vector":
        """To the nearest integer, or the even one of two, in a type narrower than int32."""
        whole = self.builder.fptosi(self.apply("rint").value, _vector_type(np.dtype(np.int32)))
        target = np.dtype(dtype)
        return Vector(self.builder, self.builder.trunc(whole, _vector_type(target)), target)

    def widen(self, dtype: DTypeLike) -> "Vector":
        """The same numbers in a type that holds them all."""
        target = np.dtype(dtype)
        if target == self.dtype:
            return self
        names = {"ff": "fpext", "if": "sitofp", "ii": "sext", "ui": "zext", "uu": "zext"}
        instruction = getattr(self.builder, names[self.dtype.kind + target.kind])
        return Vector(self.builder, instruction(self.value, _vector_type(target)), target)

    def view(self, dtype: DTypeLike) -> "Vector":
        target = np.dtype(dtype)
        return Vector(self.builder, self.builder.bitcast(self.value, _vector_type(target)), target)

    def shuffle(self, lanes: int | Sequence[int], other: "Vector | None" = None) -> "Vector":
        """One lane into all, or the given one into each. Those of `other` count from 16."""
        indices = Vector.constant(self.builder, lanes, np.int32).value
        return self._like(self.builder.shuffle_vector(self.value, (other or self).value, indices))

    def exchanged(self, distance: int) -> "Vector":
        """Each lane swapped with the one that lies `distance`, a power of two, away."""
        return self.shuffle([lane ^ distance for lane in range(BINS)])

    def total(self) -> "Vector":
        """The sum of all lanes, in each."""
        total = self
        for distance in (8, 4, 2, 1):
            total += total.exchanged(distance)
        return total


@dataclass(frozen=True)
class Pointer:
    """To items of one type, with no promise of alignment."""

    builder: ir.IRBuilder
    address: ir.Value
    dtype: np.dtype[Any]

    @classmethod
    def to_stack(cls, builder: ir.IRBuilder, count: int, dtype: DTypeLike) -> "Pointer":
        """Room for `count` items, a multiple of 16."""
        vector = _vector_type(np.dtype(dtype))
        return cls(builder, cgutils.alloca_once(builder, vector, count // BINS), np.dtype(dtype))

    @classmethod
    def to_array(cls, context: Any, builder: ir.IRBuilder, form: Any, array: ir.Value) -> "Pointer":
        """To the first item of a numba array, whose numba type is `form`."""
        data = context.make_array(form)(context, builder, array).data
        return cls(builder, data, np.dtype(form.dtype.name))

    def __add__(self, items: int | ir.Value) -> "Pointer":
        offset = INT64(items) if isinstance(items, int) else items
        address = self.builder.gep(self._to(_scalar_type(self.dtype)), [offset])
        return Pointer(self.builder, address, self.dtype)

    def _to(self, kind: ir.Type) -> ir.Value:
        return self.builder.bitcast(self.address, kind.as_pointer())

    def view(self, dtype: DTypeLike) -> "Pointer":
        return Pointer(self.builder, self.address, np.dtype(dtype))

    def item(self) -> ir.Value:
        return self.builder.load(self._to(_scalar_type(self.dtype)), align=1)

    def broadcast(self) -> Vector:
        """One item in every lane."""
        return Vector.filled(self.builder, self.item(), self.dtype)

    def load(self, count: ir.Value | None = None) -> Vector:
        """Sixteen items; or only `count` and then zeros, with nothing beyond them touched."""
        vector = _vector_type(self.dtype)
        if count is None:
            return Vector(self.builder, self.builder.load(self._to(vector), align=1), self.dtype)
        spare = Variable(Vector.constant(self.builder, 0, self.dtype))
        size = self.dtype.itemsize
        cgutils.raw_memcpy(self.builder, spare.slot, self._to(vector), count, size)
        return spare.get()

    def load_apart(self, stride: ir.Value) -> Vector:
        """Sixteen items, each `stride` bytes after the last."""
        builder, lanes = self.builder, _vector_type(self.dtype)(None)
        for lane in range(BINS):
            at = self.view(np.uint8) + builder.mul(stride, INT64(lane))
            lanes = builder.insert_element(lanes, at.view(self.dtype).item(), INT32(lane))
        return Vector(builder, lanes, self.dtype)

    def gather_bytes(self, places: Sequence[int], dtype: DTypeLike) -> Vector:
        """A vector made of the bytes at these places, with nothing beyond the last one touched."""
        stored = self.builder.load(self._to(ir.VectorType(ir.IntType(8), max(places) + 1)), align=1)
        indices = ir.VectorType(INT32, len(places))(list(places))
        shuffled = self.builder.shuffle_vector(stored, stored, indices)
        return Vector(self.builder, shuffled, np.dtype(np.uint8)).view(dtype)

    def look_up(self, indices: Vector, bits: int) -> Vector:
        """Items of a float32 table, by the low bits of each lane.

        The table has sixteen items or more: a shorter one repeats.
        """
        builder, vector = self.builder, _vector_type(self.dtype)
        if bits <= 4 and has_feature("avx512f"):
            found = _call_named(builder, PERMUTE_16, vector, self.load().value, indices.value)
        elif bits <= 4 and has_feature("avx2"):
            low, high = (self._permute_8(half, indices) for half in _halves(self.load()))
            is_high = builder.icmp_signed("<", (indices << 28).value, indices.value.type(None))
            found = builder.select(is_high, high, low)
        else:
            found, places = vector(None), (indices & (1 << bits) - 1).value
            for lane in map(INT32, range(BINS)):
                item = (self + builder.extract_element(places, lane)).item()
                found = builder.insert_element(found, item, lane)
        return Vector(builder, found, self.dtype)

    def _permute_8(self, table: ir.Value, indices: Vector) -> ir.Value:
        low, high = (
            _call_named(self.builder, PERMUTE_8, table.type, table, half)
            for half in _halves(indices)
        )
        return self.builder.shuffle_vector(low, high, ir.VectorType(INT32, BINS)([*range(BINS)]))

    def store(self, lanes: Vector) -> None:
        self.builder.store(lanes.value, self._to(lanes.value.type), align=1)

    def store_first(self, lanes: Vector) -> None:
        first = self.builder.extract_element(lanes.value, INT32(0))
        self.builder.store(first, self._to(first.type), align=1)


class Variable:
    """A vector that is carried from one turn of a loop to the next."""

    def __init__(self, initial: Vector) -> None:
        self._initial = initial
        self.slot = cgutils.alloca_once(initial.builder, initial.value.type)
        self.set(initial)

    def get(self) -> Vector:
        builder = self._initial.builder
        return Vector(builder, builder.load(self.slot), self._initial.dtype)

    def set(self, lanes: Vector) -> None:
        lanes.builder.store(lanes.value, self.slot)

    def add(self, lanes: Vector) -> None:
        self.set(self.get() + lanes)

    def add_product(self, left: Vector, right: Vector) -> None:
        self.set(left.fma(right, self.get()))
