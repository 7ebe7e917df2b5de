"""Find the members of a family that are weighted sums of others."""

from itertools import islice

import numpy as np

from weightprint.formats.encodings.base import Indices
from weightprint.lineage import thresholds as th
from weightprint.lineage.match.layers import layer_of
from weightprint.lineage.statistics import Doubles

from .decompose import Fit
from .geometry import FamilySample

MAX_PARENTS = 8
SCREENED_MATRICES = 32


def find_merges(
    sample: FamilySample, distances: Doubles, among: Indices, base: int | None = None
) -> dict[str, dict[str, float]]:
    """The merges `among` these members, with the weight of each parent.

    Of models that depend on each other linearly, the merge is the one that takes no negative
    weight. Only a `base` may have one, as it does in task arithmetic.
    """

    def parents_of(member: int) -> list[str]:
        return _surrounding(sample, distances, member, unmixed, base)

    def lies_among(member: int) -> bool:
        """Whether each matrix is such a sum. Parents begin with the base, if there is one."""
        if member == base or not (parents := parents_of(member)):
            return False
        shared = islice(sample.shared(*parents, sample.names[member]).values(), SCREENED_MATRICES)
        fits = [Fit.of(lines) for lines in shared]
        hulls = (fit.distances if base is None else _stretched(fit.distances) for fit in fits)
        return _is_exact(sum(_nearest_mixture(hull)[1] for hull in hulls), fits)

    unmixed, suspects = among, []
    # A merge can hide a second one that lies behind it, so search again without the first.
    while found := [member for member in unmixed.tolist() if lies_among(member)]:
        unmixed = np.setdiff1d(unmixed, found)
        suspects += found
    negative = None if base is None else sample.names[base]
    merges = {
        sample.names[i]: _shares(sample, sample.names[i], parents_of(i), negative) for i in suspects
    }
    return {name: shares for name, shares in merges.items() if shares}


def _is_exact(residual: float, fits: list[Fit]) -> bool:
    total = Fit.total(fits)
    return bool(residual <= total.noise < th.MERGE_ROUNDING * total.distances[-1, :-1].min())


def _stretched(distances: Doubles) -> Doubles:
    """Squared distances once all points but the last are moved out, away from the first.

    The convex hull then holds the sums of task vectors whose weights add up to more than 1.
    """
    inner = (distances[0, :, None] + distances[0] - distances) / 2
    scales = np.append(np.full(len(distances) - 1, th.LONGEST_TASK_VECTOR), 1)
    inner *= np.outer(scales, scales)
    stretched: Doubles = np.diag(inner)[:, None] + np.diag(inner) - 2 * inner
    return stretched


def _surrounding(
    sample: FamilySample, distances: Doubles, member: int, others: Indices, base: int | None
) -> list[str]:
    """The few models whose mixture comes nearest to a member, if much nearer than any of them."""
    reach = distances[member]
    matrices = sample.points[sample.names[member]].keys()
    nearest = others[np.argsort(reach[others], kind="stable")[: 8 * MAX_PARENTS]].tolist()
    near = [
        i
        for i in dict.fromkeys(nearest if base is None else [base, *nearest])
        if 0 < reach[i] < np.inf and sample.points[sample.names[i]].keys() >= matrices
    ]
    if len(near) < 2 or base not in (None, near[0]):
        return []
    among = distances[np.ix_([*near, member], [*near, member])]
    chosen, left = _nearest_mixture(among if base is None else _stretched(among))
    parents = [near[i] for i in (chosen if base is None else dict.fromkeys([0, *chosen]))]
    is_close = left < th.WORTH_FITTING * reach[parents].min()
    return [sample.names[i] for i in parents] if is_close else []


def _shares(
    sample: FamilySample, name: str, parents: list[str], base: str | None
) -> dict[str, float]:
    while len(parents) > 1:
        fits = {matrix: Fit.of(lines) for matrix, lines in sample.shared(*parents, name).items()}
        telling = {matrix: fit.weights for matrix, fit in fits.items() if fit.is_determined}
        residual = sum(fit.squared_distance for fit in fits.values())
        if not (telling and _is_exact(residual, list(fits.values()))):
            return {}
        weights = np.stack(list(telling.values()))
        shares = weights.mean(axis=0)
        sizes = np.where([parent == base for parent in parents], np.abs(shares), shares)
        if sizes.min() >= th.LEAST_WEIGHT:
            blended = np.median(np.sort(np.abs(weights))[:, -2]) > th.LEAST_WEIGHT
            spliced = len(telling) >= th.SPLICED_SHARE * len(fits) and _by_layer(telling)
            return dict(zip(parents, shares.tolist(), strict=True)) if blended or spliced else {}
        del parents[int(sizes.argmin())]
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
