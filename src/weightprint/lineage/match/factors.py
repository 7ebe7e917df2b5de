"""Compare a weight that one model stores as weight norm's two factors with the other's product.

The weight is g·v/‖v‖. The norms of v's lines are in its fingerprint, so nothing is read again.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from weightprint.fingerprint.model import Fingerprint

from .links import Factor, Link, Matching, Piece, dimensions, swapped

GAIN_OF_DIRECTION = {
    "weight_v": "weight_g",
    "parametrizations.weight.original1": "parametrizations.weight.original0",
}
"""The endings that `torch.nn.utils.weight_norm`, and its successor, give to the factors."""


def fold_factors(matching: Matching) -> None:
    """Where only one model stores a weight as factors, make its link load their product."""
    a, b = matching.a, matching.b
    in_a, in_b = dict(_products(a)), dict(_products(b))
    if not (in_a or in_b):
        return
    matching.keep(
        _folded(_folded(link, in_a, in_b).swapped(), in_b, in_a).swapped()
        for link in matching.links
    )
    # Those that are too narrow to be found by content.
    for link in [*_namesakes(a, b, in_a), *swapped(_namesakes(b, a, in_b))]:
        if matching.is_free(link.a.name, link.b.name):
            matching.add(link)


def _folded(link: Link, ours: dict[str, Piece], theirs: dict[str, Piece]) -> Link:
    product = ours.get(link.a.name)
    is_whole = link.a.index is None and link.b.index is None and link.basis == "sketch"
    if not product or link.b.name in theirs or not is_whole:
        return link
    other = replace(link.b, signs=None) if link.a.axis == product.axis else link.b.across()
    return replace(link, a=product, b=other)


def _namesakes(a: Fingerprint, b: Fingerprint, products: dict[str, Piece]) -> Iterator[Link]:
    for name, product in products.items():
        other = b.tensors.get(f"{_module(name)}weight")
        if other and name not in b.tensors and dimensions(other) == dimensions(a.tensors[name]):
            yield Link(product, Piece(other.name, product.axis), "name")


def _module(name: str) -> str:
    return next(name.removesuffix(end) for end in GAIN_OF_DIRECTION if name.endswith(end))


def _products(model: Fingerprint) -> Iterator[tuple[str, Piece]]:
    """Each direction, with the piece that loads as its weight."""
    for ending, gain_ending in GAIN_OF_DIRECTION.items():
        for name, tensor in model.tensors.items():
            if name.endswith(ending) and not tensor.is_vector:
                gain = model.tensors.get(name.removesuffix(ending) + gain_ending)
                if gain and gain.is_vector and gain.size in (1, *tensor.shape):
                    yield name, _product(model, name, gain.name)


def _product(model: Fingerprint, name: str, gain: str) -> Piece:
    """The piece that loads as g·v/‖v‖.

    There is one gain, or one for each place on an axis: the first axis, or else the last that fits.
    """
    tensor, gains = model.tensors[name], model.values(gain).astype(np.float64)
    is_by_row = len(gains) in (1, tensor.rows)
    piece = Piece(name, "rows" if is_by_row else "columns")
    shape = (tensor.rows,) if is_by_row else tensor.shape[1:]
    squares = piece.load(model).norms.astype(np.float64).reshape(shape) ** 2
    kept = max((n for n, size in enumerate(shape) if size == len(gains) > 1), default=None)
    norms = np.sqrt(squares.sum(tuple(n for n in range(len(shape)) if n != kept), keepdims=True))
    scales = gains.reshape(norms.shape) / np.where(norms > 0, norms, 1)
    return replace(piece, factor=Factor(gain, np.broadcast_to(scales, shape).astype("f4").ravel()))
