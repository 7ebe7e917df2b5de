"""Vector operations on the sixteen sums of one line, which numba's loops would take one by one."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .simd import INT32, Pointer, Vector


def _sums(context: Any, builder: ir.IRBuilder, form: Any, array: ir.Value) -> Vector:
    """The first sixteen items as float64, however far apart they lie."""
    (stride,) = cgutils.unpack_tuple(
        builder, context.make_array(form)(context, builder, array).strides
    )
    return Pointer.to_array(context, builder, form, array).load_apart(stride).widen(np.float64)


def _largest(_: Any, sums: Any) -> Any:
    """The largest magnitude, as float64."""

    def write(context: Any, builder: ir.IRBuilder, _: Any, arguments: Sequence[ir.Value]) -> Any:
        sizes = _sums(context, builder, sums, arguments[0]).apply("fabs")
        for distance in (8, 4, 2, 1):
            sizes = sizes.apply("maxnum", sizes.exchanged(distance))
        return builder.extract_element(sizes.value, INT32(0))

    return types.float64(sums), write


def _with_products(store: Callable[[Pointer, Vector], None]) -> Any:
    """A function of a contiguous line to write to, the sums, and a float64 to multiply them by."""

    def typed(_: Any, into: Any, sums: Any, factor: Any) -> Any:
        def write(context: Any, builder: ir.IRBuilder, _: Any, given: Sequence[ir.Value]) -> None:
            factors = Vector.filled(builder, given[2], np.float64)
            products = _sums(context, builder, sums, given[1]) * factors
            store(Pointer.to_array(context, builder, into, given[0]), products)

        return types.void(into, sums, types.float64), write

    return intrinsic(typed)


largest: Any = intrinsic(_largest)
round_into = _with_products(lambda into, products: into.store(products.rounded(into.dtype)))
add_into = _with_products(lambda into, products: into.store(into.load() + products))
