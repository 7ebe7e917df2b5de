"""The record of which tensor, or part of one, in a model stands for which in another."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Literal, TypeVar

import numpy as np

from weightprint.errors import UsageError
from weightprint.fingerprint.model import Axis, Fingerprint, Lines, TensorSummary
from weightprint.formats.encodings.base import Floats, Indices
from weightprint.grouping import grouped
from weightprint.lineage import thresholds as th
from weightprint.lineage.statistics import Shaped, is_testable

AXES: tuple[Axis, Axis] = ("rows", "columns")
ACROSS: dict[Axis, Axis] = {"rows": "columns", "columns": "rows"}

SEARCH_LIMIT = 1024
"""Searches that try every pair look at this many tensors a model; SimHashes cover the rest."""

Basis = Literal["sketch", "norms", "rotation", "name"]
S = TypeVar("S", bound=Shaped)


@dataclass(frozen=True, slots=True, eq=False)
class Factor:
    """A tensor that scales the lines of another to make a weight."""

    name: str
    scales: Floats

    def apply(self, lines: Lines) -> Lines:
        scales = self.scales[: len(lines)]
        # No hash is known of the product, and the factor was rounded like the lines were.
        noise = lines.noise * np.abs(scales) * np.float32(np.sqrt(2))
        sketches, norms = lines.sketches * scales[:, None], lines.norms * np.abs(scales)
        return Lines(sketches, norms, ~lines.hashes, noise)


@dataclass(frozen=True, slots=True, eq=False)
class Piece:
    """Some or all of the lines on one axis of a matrix, or of the values of a vector."""

    name: str
    axis: Axis = "rows"
    index: slice | Indices | None = None
    """Which lines, in the order of their counterparts. None for all, as they stand."""
    signs: Floats | None = None
    """−1 for each line that was negated, and 1 for the others."""
    layout: str = ""
    """Set where `index` only undoes the order in which another library keeps the lines."""
    factor: Factor | None = None

    def count(self, model: Fingerprint) -> int:
        """How many lines the whole tensor has on this axis."""
        tensor = model.tensors[self.name]
        return tensor.rows if self.axis == "rows" else tensor.columns

    def length(self, model: Fingerprint) -> int:
        """How many values each line has."""
        tensor = model.tensors[self.name]
        return tensor.columns if self.axis == "rows" else tensor.rows

    def across(self) -> "Piece":
        return Piece(self.name, ACROSS[self.axis])

    def positions(self, model: Fingerprint) -> Indices:
        """The places of this piece's lines in the whole tensor."""
        everything = np.arange(self.count(model))
        return everything if self.index is None else everything[self.index]

    def load(self, model: Fingerprint, stop: int | None = None) -> Lines:
        read = model.rows if self.axis == "rows" else model.columns
        lines = read(self.name, stop) if self.index is None else read(self.name)[self.index][:stop]
        if self.factor:
            return self.factor.apply(lines)
        if self.signs is None:
            return lines
        return replace(lines, sketches=lines.sketches * self.signs[:stop, None])

    @property
    def is_reordered(self) -> bool:
        index = None if self.layout else self.index
        return isinstance(index, np.ndarray) and bool((np.diff(index) < 0).any())


@dataclass(frozen=True, slots=True, eq=False)
class Link:
    """Two pieces that line up, line for line."""

    a: Piece
    b: Piece
    basis: Basis
    """`sketch`: the values agree. `norms`: only the norms can be lined up. `rotation`: the norms
    agree because the other axis was rotated. `name`: the content did not decide."""
    cosine: float = 1.0

    @classmethod
    def whole(cls, x: TensorSummary, y: TensorSummary, basis: Basis, cosine: float = 1.0) -> "Link":
        """A link between two whole tensors, row for row."""
        return cls(Piece(x.name), Piece(y.name), basis, cosine)

    @property
    def is_plain(self) -> bool:
        """Whether it joins whole tensors with no line moved, so that both axes line up."""
        a, b = self.a, self.b
        return a.index is b.index is None and a.factor is b.factor is None and a.signs is b.signs

    @property
    def is_factored(self) -> bool:
        return bool(self.a.factor or self.b.factor)

    @property
    def is_renamed(self) -> bool:
        return self.a.name != self.b.name

    @property
    def is_reordered(self) -> bool:
        return self.a.is_reordered or self.b.is_reordered

    @property
    def is_negated(self) -> bool:
        return self.a.signs is not None or self.b.signs is not None

    @property
    def ends(self) -> tuple[Piece, Piece]:
        return self.a, self.b

    def tensors(self, a: Fingerprint, b: Fingerprint) -> tuple[TensorSummary, TensorSummary]:
        return a.tensors[self.a.name], b.tensors[self.b.name]

    def load(self, a: Fingerprint, b: Fingerprint) -> tuple[Lines, Lines]:
        return self.a.load(a), self.b.load(b)

    def across(self) -> "Link":
        """The link between the whole tensors along their other axis."""
        return Link(self.a.across(), self.b.across(), self.basis, self.cosine)

    def swapped(self) -> "Link":
        return Link(self.b, self.a, self.basis, self.cosine)


class LinkedTensors:
    """The tensors of one model that have a link, each with that link's cosine."""

    def __init__(self, model: Fingerprint) -> None:
        self.model = model
        self._pieces: dict[str, list[tuple[Piece, float]]] = {}
        self._free = dict(model.tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._pieces

    def add(self, piece: Piece, cosine: float) -> None:
        self._pieces.setdefault(piece.name, []).append((piece, cosine))
        self._free.pop(piece.name, None)
        if piece.factor:
            self.add(Piece(piece.factor.name), cosine)

    def rival(self, piece: Piece) -> float | None:
        """The highest cosine among the links that already hold these lines, or None."""
        held = self._pieces.get(piece.name, ())
        return max((cosine for other, cosine in held if self._overlap(piece, other)), default=None)

    def _overlap(self, one: Piece, other: Piece) -> bool:
        if one.index is None or other.index is None or one.axis != other.axis:
            return True
        lines = one.positions(self.model)
        return bool(np.isin(lines, other.positions(self.model)).mean() > 0.5)

    def free(self) -> list[TensorSummary]:
        return list(self._free.values())

    def free_matrices(self) -> list[TensorSummary]:
        return [tensor for tensor in self.free() if is_testable(tensor)]


class Matching:
    """The links found so far between two models."""

    def __init__(self, a: Fingerprint, b: Fingerprint) -> None:
        if a.projection != b.projection:
            raise UsageError("These fingerprints are of two projections. Index the older again.")
        self.a, self.b = a, b
        self.linked_a, self.linked_b = LinkedTensors(a), LinkedTensors(b)
        self.links: list[Link] = []
        self.unconfirmed: list[Link] = []
        """Matrices whose norms agree along one axis, with nothing else to show for it."""

    def add(self, link: Link) -> None:
        self.links.append(link)
        self.linked_a.add(link.a, link.cosine)
        self.linked_b.add(link.b, link.cosine)

    def keep(self, links: Iterable[Link]) -> None:
        """Replace all the links."""
        kept, self.links = list(links), []
        self.linked_a, self.linked_b = LinkedTensors(self.a), LinkedTensors(self.b)
        for link in kept:
            self.add(link)

    def offer(self, links: Iterable[Link]) -> None:
        """Add links greedily, by cosine.

        If one end has a link already, the new one is kept only when about as close: the other
        end is then a copy, as in a repeated layer.
        """
        for link in sorted(links, key=lambda link: -link.cosine):
            rivals = self.linked_a.rival(link.a), self.linked_b.rival(link.b)
            if None in rivals and link.cosine >= th.RIVAL_SHARE * max(r or 0 for r in rivals):
                self.add(link)

    def free(self) -> tuple[list[TensorSummary], list[TensorSummary]]:
        """The tensors of `a`, and of `b`, that have no link yet."""
        return self.linked_a.free(), self.linked_b.free()

    def free_matrices(self) -> tuple[list[TensorSummary], list[TensorSummary]]:
        return self.linked_a.free_matrices(), self.linked_b.free_matrices()

    def is_free(self, a: str, b: str) -> bool:
        return a not in self.linked_a and b not in self.linked_b


def swapped(links: Iterable[Link]) -> list[Link]:
    """The same links with their ends exchanged, so that one search can serve both directions."""
    return [link.swapped() for link in links]


def without_strays(links: Sequence[Link]) -> list[Link]:
    """Drop the links that are far weaker than the closest.

    A search by layer number finds those where layers were renumbered: they join neighbouring
    layers, which correlate weakly.
    """
    closest = max((link.cosine for link in links), default=0)
    return [link for link in links if link.cosine >= th.STRAY_SHARE * closest]


def bias_name(weight: str) -> str:
    return weight.removesuffix("weight") + "bias"


def load_each(model: Fingerprint, pieces: Sequence[Piece], stop: int) -> list[Lines]:
    """The first lines of these pieces, which must be whole axes, from one reading."""
    if not pieces:
        return []
    lines = model.lines([(piece.name, piece.axis) for piece in pieces], stop)
    ends = accumulate((min(piece.count(model), stop) for piece in pieces), initial=0)
    return [lines[start:end] for start, end in pairwise(ends)]


def dimensions(tensor: Shaped) -> tuple[int, int]:
    return tensor.rows, tensor.columns


def even_order(count: int) -> Indices:
    """Places in a golden-ratio sequence, of which any prefix covers the list evenly."""
    return np.argsort(np.arange(count) * 0.6180339887 % 1)


def spread(tensors: Iterable[S], count: int) -> list[S]:
    """Choose up to `count` tensors, of every shape and from all depths."""
    ranked = []
    for (rows, columns), group in grouped(tensors, dimensions).items():
        order = even_order(len(group))[:count]
        ranked += [(turn, -rows * columns, group[place]) for turn, place in enumerate(order)]
    return [tensor for *_, tensor in sorted(ranked, key=lambda entry: entry[:2])[:count]]
