"""A model as a weighted sum of others. Sketches are linear, so least squares finds the weights."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from weightprint.errors import UsageError
from weightprint.fingerprint.model import Fingerprint, Lines
from weightprint.formats.encodings.base import Decoder
from weightprint.grouping import grouped
from weightprint.lineage import thresholds as th
from weightprint.lineage.match.in_order import match_matrices, namesakes
from weightprint.lineage.match.layers import Layer, layer_of
from weightprint.lineage.match.links import Matching, Piece
from weightprint.lineage.statistics import Doubles, relative, squared
from weightprint.results import LayerMix, Merge


@dataclass(frozen=True, slots=True)
class Fit:
    """The normal equations of the least-squares fit, which add up over matrices."""

    products: Doubles
    """The Gram matrix of the parents, with the model last."""
    noise: float

    @classmethod
    def of(cls, lines: list[Lines]) -> "Fit":
        cells = np.stack([each.sketches.ravel() for each in lines]).astype(np.float64)
        rounding = max(float(squared(each.noise).sum()) for each in lines)
        return cls(
            cells @ cells.T,
            Decoder.tolerance**2 * rounding + th.RESOLUTION**2 * cells[-1] @ cells[-1],
        )

    @classmethod
    def total(cls, fits: list["Fit"]) -> "Fit":
        return cls(np.sum([fit.products for fit in fits], axis=0), sum(fit.noise for fit in fits))

    @property
    def weights(self) -> Doubles:
        among, against = self.products[:-1, :-1], self.products[:-1, -1]
        return np.linalg.lstsq(among, against, rcond=1e-12)[0].astype(np.float64)

    @property
    def squared_distance(self) -> float:
        mix = np.append(self.weights, -1)
        return max(float(mix @ self.products @ mix), 0)

    @property
    def residual(self) -> float:
        return relative(self.squared_distance, float(self.products[-1, -1])) or 0.0

    @property
    def distances(self) -> Doubles:
        """The pairwise squared distances among them."""
        lengths = np.diag(self.products)
        distances: Doubles = lengths[:, None] + lengths - 2 * self.products
        return distances

    @property
    def slack(self) -> float:
        """The largest squared distance that leaves the model explained."""
        return th.UNEXPLAINED * float(self.distances[-1, :-1].min()) + self.noise

    @property
    def is_determined(self) -> bool:
        """False where two parents are the same, so that any split between them fits."""
        apart = self.distances[:-1, :-1][np.triu_indices(len(self.products) - 1, 1)]
        return bool((apart > 1e-12 * self.products[-1, -1]).all())


def explains(parts: list[Fit]) -> bool:
    return bool(sum(part.squared_distance for part in parts) <= Fit.total(parts).slack)


def decompose(name: str, model: Fingerprint, parents: Mapping[str, Fingerprint]) -> Merge:
    """Fit the model's matrices to its parents', overall and layer by layer."""
    pieces = [dict(_counterparts(parent, model)) for parent in parents.values()]
    for parent, found in zip(parents, pieces, strict=True):
        if not found:
            raise UsageError(f"{parent} has no matrix that lines up with one of {name}.")
    fits: list[tuple[Layer | None, Fit]] = []
    for tensor in model.tensors:
        if all(tensor in found for found in pieces):
            lines = [x[tensor].load(p) for x, p in zip(pieces, parents.values(), strict=True)]
            lines.append(model.rows(tensor))
            common = min(map(len, lines))
            fits.append((layer_of(tensor), Fit.of([each[:common] for each in lines])))
    if not fits:
        raise UsageError(f"No matrix of {name} has a counterpart in every one of the parents.")

    groups = grouped(fits, key=lambda entry: entry[0] or ("", -1))
    layers = {key: Fit.total([fit for _, fit in groups[key]]) for key in sorted(groups)}
    whole = Fit.total(list(layers.values()))

    def named(fit: Fit) -> dict[str, float]:
        return dict(zip(parents, fit.weights.tolist(), strict=True))

    return Merge(
        model=name,
        weights=named(whole),
        residual=whole.residual,
        explained=explains([fit for _, fit in fits]),
        layers=tuple(
            LayerMix(stack=s, layer=n if n >= 0 else None, weights=named(x), residual=x.residual)
            for (s, n), x in layers.items()
        ),
        evidence=tuple(_remarks(whole, [fit for _, fit in fits])),
    )


def _counterparts(parent: Fingerprint, model: Fingerprint) -> Iterator[tuple[str, Piece]]:
    """For each matrix, the matching piece of the parent: by content, or else by name."""
    matching = Matching(parent, model)
    match_matrices(matching)
    yield from ((own.name, Piece(theirs.name)) for theirs, own in namesakes(matching))
    for link in reversed(matching.links):
        link = link.across() if link.is_plain and link.b.axis == "columns" else link
        if link.b.axis == "rows" and link.b.positions(model)[0] == 0:
            yield link.b.name, link.a


def _remarks(whole: Fit, matrices: list[Fit]) -> Iterator[str]:
    nearest = math.sqrt(max(whole.distances[-1, :-1].min(), 0) / (whole.products[-1, -1] or 1))
    sizes = f"residual {whole.residual:.2g}; drift from the nearest parent {nearest:.2g}"
    if explains([whole]):
        yield f"One set of weights explains all {len(matrices)} matrices ({sizes})."
    elif explains(matrices):
        yield f"The parents explain the model, with weights that vary by layer ({sizes})."
    else:
        yield f"The parents do not explain it ({sizes}): one is missing, or it was trained further."
    if not whole.is_determined:
        yield "Two parents hold the same values, so only the sum of their weights is known."
