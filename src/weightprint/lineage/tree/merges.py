"""A model as a weighted sum of others. Sketches are linear, so least squares finds the weights."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

import numpy as np

from weightprint.errors import UsageError
from weightprint.fingerprint.model import Fingerprint, Lines
from weightprint.formats.encodings.base import Decoder, Indices
from weightprint.grouping import grouped
from weightprint.lineage import thresholds as th
from weightprint.lineage.match.in_order import match_matrices, namesakes
from weightprint.lineage.match.layers import Layer, layer_of
from weightprint.lineage.match.links import Matching, Piece
from weightprint.lineage.statistics import Doubles, relative, squared
from weightprint.results import LayerMix, Merge

from .geometry import FamilySample

MAX_PARENTS = 8
SCREENED_MATRICES = 32


@dataclass(frozen=True, slots=True)
class _Fit:
    """The normal equations of the least-squares fit, which add up over matrices."""

    products: Doubles
    """Of the parents and, last, the model."""
    noise: float

    @classmethod
    def of(cls, lines: list[Lines]) -> "_Fit":
        cells = np.stack([each.sketches.ravel() for each in lines]).astype(np.float64)
        rounding = max(float(squared(each.noise).sum()) for each in lines)
        return cls(
            cells @ cells.T,
            Decoder.tolerance**2 * rounding + th.RESOLUTION**2 * cells[-1] @ cells[-1],
        )

    @classmethod
    def total(cls, fits: list["_Fit"]) -> "_Fit":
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
        """Squared, between every two of the parents and the model."""
        lengths = np.diag(self.products)
        distances: Doubles = lengths[:, None] + lengths - 2 * self.products
        return distances

    @property
    def slack(self) -> float:
        """The largest squared_distance that leaves the model explained."""
        return th.UNEXPLAINED * float(self.distances[-1, :-1].min()) + self.noise

    @property
    def is_determined(self) -> bool:
        """False where two parents are the same, so that any split between them fits."""
        apart = self.distances[:-1, :-1][np.triu_indices(len(self.products) - 1, 1)]
        return bool((apart > 1e-12 * self.products[-1, -1]).all())


def _explains(parts: list[_Fit]) -> bool:
    return bool(sum(part.squared_distance for part in parts) <= _Fit.total(parts).slack)


def decompose(name: str, model: Fingerprint, parents: Mapping[str, Fingerprint]) -> Merge:
    """Fit the model's matrices to its parents', overall and layer by layer."""
    pieces = [dict(_counterparts(parent, model)) for parent in parents.values()]
    for parent, found in zip(parents, pieces, strict=True):
        if not found:
            raise UsageError(f"{parent} has no matrix that lines up with one of {name}.")
    fits: list[tuple[Layer | None, _Fit]] = []
    for tensor in model.tensors:
        if all(tensor in found for found in pieces):
            lines = [x[tensor].load(p) for x, p in zip(pieces, parents.values(), strict=True)]
            lines.append(model.rows(tensor))
            common = min(map(len, lines))
            fits.append((layer_of(tensor), _Fit.of([each[:common] for each in lines])))
    if not fits:
        raise UsageError(f"No matrix of {name} has a counterpart in every one of the parents.")

    groups = grouped(fits, key=lambda entry: entry[0] or ("", -1))
    layers = {key: _Fit.total([fit for _, fit in groups[key]]) for key in sorted(groups)}
    whole = _Fit.total(list(layers.values()))

    def named(fit: _Fit) -> dict[str, float]:
        return dict(zip(parents, fit.weights.tolist(), strict=True))

    return Merge(
        model=name,
        weights=named(whole),
        residual=whole.residual,
        explained=_explains([fit for _, fit in fits]),
        layers=tuple(
            LayerMix(stack=s, layer=n if n >= 0 else None, weights=named(x), residual=x.residual)
            for (s, n), x in layers.items()
        ),
        evidence=tuple(_remarks(whole, [fit for _, fit in fits])),
    )


def _counterparts(parent: Fingerprint, model: Fingerprint) -> Iterator[tuple[str, Piece]]:
    """Where the parent holds the rows of each matrix. One with no share is found by name."""
    matching = Matching(parent, model)
    match_matrices(matching)
    yield from ((own.name, Piece(theirs.name)) for theirs, own in namesakes(matching))
    for link in reversed(matching.links):
        link = link.across() if link.is_plain and link.b.axis == "columns" else link
        if link.b.axis == "rows" and link.b.positions(model)[0] == 0:
            yield link.b.name, link.a


def _remarks(whole: _Fit, matrices: list[_Fit]) -> Iterator[str]:
    nearest = math.sqrt(max(whole.distances[-1, :-1].min(), 0) / (whole.products[-1, -1] or 1))
    sizes = f"residual {whole.residual:.2g}; drift from the nearest parent {nearest:.2g}"
    if _explains([whole]):
        yield f"One set of weights explains all {len(matrices)} matrices ({sizes})."
    elif _explains(matrices):
        yield f"The parents explain the model, with weights that vary by layer ({sizes})."
    else:
        yield f"The parents do not explain it ({sizes}): one is missing, or it was trained further."
    if not whole.is_determined:
        yield "Two parents hold the same values, so only the sum of their weights is known."


def find_merges(sample: FamilySample, distances: Doubles) -> dict[str, dict[str, float]]:
    """The members of a family that are mixtures of others, with the weight of each parent."""
    unmixed, suspects = np.arange(len(sample.names)), []
    # A merge can hide a second one that lies behind it, so search again without the first.
    while found := [
        i
        for i in unmixed.tolist()
        if _lies_among(sample, sample.names[i], _surrounding(sample, distances, i, unmixed))
    ]:
        unmixed = np.setdiff1d(unmixed, found)
        suspects += found
    merges = {
        sample.names[i]: _shares(
            sample, sample.names[i], _surrounding(sample, distances, i, unmixed)
        )
        for i in suspects
    }
    return {name: shares for name, shares in merges.items() if shares}


def _surrounding(
    sample: FamilySample, distances: Doubles, member: int, others: Indices
) -> list[str]:
    """The few models whose mixture comes nearest to a member, if much nearer than any of them."""
    reach = distances[member]
    matrices = sample.points[sample.names[member]].keys()
    near = [
        i
        for i in others[np.argsort(reach[others], kind="stable")[: 8 * MAX_PARENTS]].tolist()
        if 0 < reach[i] < np.inf and sample.points[sample.names[i]].keys() >= matrices
    ]
    if len(near) < 2:
        return []
    chosen, left = _nearest_mixture(distances[np.ix_([*near, member], [*near, member])])
    parents = [near[i] for i in chosen]
    return (
        [sample.names[i] for i in parents] if left < th.WORTH_FITTING * reach[parents].min() else []
    )


def _lies_among(sample: FamilySample, name: str, parents: list[str]) -> bool:
    """Whether, matrix by matrix, a model is a mixture of these with no negative weight."""
    if not parents:
        return False
    matrices = islice(sample.shared(*parents, name).values(), SCREENED_MATRICES)
    fits = [_Fit.of(lines) for lines in matrices]
    return sum(_nearest_mixture(fit.distances)[1] for fit in fits) <= _Fit.total(fits).slack


def _shares(sample: FamilySample, name: str, parents: list[str]) -> dict[str, float]:
    while len(parents) > 1:
        fits = {matrix: _Fit.of(lines) for matrix, lines in sample.shared(*parents, name).items()}
        telling = {matrix: fit.weights for matrix, fit in fits.items() if fit.is_determined}
        if not (telling and _explains(list(fits.values()))):
            return {}
        weights = np.stack(list(telling.values()))
        shares = weights.mean(axis=0)
        if shares.min() >= th.LEAST_WEIGHT:
            blended = np.median(weights.max(axis=1)) < 1 - th.LEAST_WEIGHT
            mixed = blended or (len(telling) >= th.SPLICED_SHARE * len(fits) and _by_layer(telling))
            return dict(zip(parents, shares.tolist(), strict=True)) if mixed else {}
        del parents[int(shares.argmin())]
    return {}


def _by_layer(weights: dict[str, Doubles]) -> bool:
    """Whether each layer comes whole from one parent, as in a real splice.

    A base can otherwise look spliced from children that each left other matrices frozen.
    """
    sources = {
        (layer, int(x.argmax())) for matrix, x in weights.items() if (layer := layer_of(matrix))
    }
    return len(sources) == len(dict(sources))


def _nearest_mixture(distances: Doubles) -> tuple[list[int], float]:
    """The points whose convex hull comes nearest to the last one, and its squared distance.

    This is Wolfe's minimum-norm-point algorithm, on a matrix of squared distances.
    """
    reach = distances[-1, :-1]
    offsets = (reach[:, None] + reach - distances[:-1, :-1]) / 2
    chosen, weights = [int(reach.argmin())], np.ones(1)
    for _ in range(2 * MAX_PARENTS):
        pulls = offsets[:, chosen] @ weights
        if len(chosen) == MAX_PARENTS or pulls.min() >= 0.99 * weights @ pulls[chosen]:
            break
        chosen = list(dict.fromkeys([*chosen, int(pulls.argmin())]))
        while (weights := _affine(offsets[np.ix_(chosen, chosen)])).min() < 0:
            del chosen[int(weights.argmin())]
    return chosen, float(weights @ offsets[np.ix_(chosen, chosen)] @ weights)


def _affine(offsets: Doubles) -> Doubles:
    """The weights, adding up to 1, of the shortest combination."""
    ones = np.ones(len(offsets))
    weights = np.linalg.lstsq(offsets / (offsets.max() or 1) + 1, ones)[0]
    normalized: Doubles = weights / weights.sum()
    return normalized
