"""Whether a model is a weighted sum of others, exact to within rounding."""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from weightprint.fingerprint.model import Lines
from weightprint.lineage import thresholds as th
from weightprint.lineage.match.layers import layer_of
from weightprint.lineage.statistics import Doubles

from .fit import (
    Estimate,
    Fit,
    affine,
    bin_products,
    distances_from,
    offsets_of,
    products_from,
    structure,
)
from .methods import Recipe, weighted_sum
from .paths import Paths

MAX_PARENTS = 8
SCREENED_MATRICES = 32
TRIED_BASES = 2


def as_average(paths: Paths, name: str, others: Sequence[str]) -> Recipe | None:
    """The model as an average of some of the others: a sum with no negative weight.

    Of models that depend on each other linearly, only the merge is such a sum.
    """
    return _as_sum(paths, name, others, None)


def as_task_arithmetic(
    paths: Paths, name: str, others: Sequence[str], root: str | None = None
) -> Recipe | None:
    """The model as a weighted sum in which only the base may have a negative weight.

    The base is the family's root, or a model that is older than the rest.
    """
    if name == root:
        return None
    if root and (recipe := _as_sum(paths, name, others, root)):
        return recipe
    weights = paths.closest_mix(name, others)
    for base in sorted(weights, key=weights.__getitem__)[:TRIED_BASES]:
        if base != root and weights[base] < -th.LEAST_WEIGHT:
            recipe = _as_sum(paths, name, others, base)
            if recipe and paths.precedes(base, [*recipe.parents, name], surely=True):
                return recipe
    return None


def _as_sum(paths: Paths, name: str, others: Sequence[str], base: str | None) -> Recipe | None:
    if not (parents := _surrounding(paths, name, others, base)):
        return None
    shared = islice(paths.sample.shared(*parents, name).values(), SCREENED_MATRICES)
    fits = [Fit.of(lines) for lines in shared]
    hulls = (fit.unscaled.distances for fit in fits)
    left = sum(_nearest_mixture(x if base is None else _stretched(x))[1] for x in hulls)
    return _with_shares(paths, name, parents, base) if _is_exact(left, fits) else None


def _is_exact(residual: float, fits: list[Fit]) -> bool:
    total = Fit.total(fits)
    return bool(residual <= total.noise < th.MERGE_ROUNDING * total.distances[-1, :-1].min())


def _stretched(distances: Doubles) -> Doubles:
    """Squared distances once all points but the last are moved out, away from the first.

    The convex hull then holds the sums of task vectors whose weights add up to more than 1.
    """
    scales = np.append(np.full(len(distances) - 1, th.LONGEST_TASK_VECTOR), 1)
    return distances_from(products_from(distances, 0) * np.outer(scales, scales))


def _surrounding(paths: Paths, name: str, others: Sequence[str], base: str | None) -> list[str]:
    """The few models whose mixture comes nearest to a member, if much nearer than any of them."""
    near = paths.neighbours(name, others)
    if base is not None:
        near = [*paths.neighbours(name, [base]), *(other for other in near if other != base)]
    if len(near) < 2 or base not in (None, near[0]):
        return []
    among = paths.among(*near, name)
    chosen, left = _nearest_mixture(among if base is None else _stretched(among))
    parents = [near[i] for i in (chosen if base is None else dict.fromkeys([0, *chosen]))]
    is_close = left < th.WORTH_FITTING * min(paths.distance(name, parent) for parent in parents)
    return parents if is_close else []


def _with_shares(paths: Paths, name: str, parents: list[str], base: str | None) -> Recipe | None:
    """Fit the weights of these parents, dropping those that have next to none."""
    while len(parents) > 1:
        shared = paths.sample.shared(*parents, name)
        fits = {matrix: Fit.of(lines) for matrix, lines in shared.items()}
        telling = {matrix: fit.weights for matrix, fit in fits.items() if fit.is_determined}
        residual = sum(fit.squared_distance for fit in fits.values())
        if not (telling and _is_exact(residual, list(fits.values()))):
            return None
        # A coarse parent's rounding excuses no residual where that parent has no weight.
        if residual > sum(Fit.of(shared[m], fit.weights).noise for m, fit in fits.items()):
            return None
        weights = np.stack(list(telling.values()))
        shares = weights.mean(axis=0)
        sizes = np.where([parent == base for parent in parents], np.abs(shares), shares)
        if sizes.min() < th.LEAST_WEIGHT:
            del parents[int(sizes.argmin())]
            continue
        # One stretched task vector cannot be told from a fine-tune beside its own average.
        if (shares.min() < 0 and len(parents) == 2) or _leaves_training(shared, telling):
            return None
        named = dict(zip(parents, shares.tolist(), strict=True))
        if np.median(np.sort(np.abs(weights))[:, -2]) > th.LEAST_WEIGHT:
            return weighted_sum(paths, name, named, {matrix: fits[matrix] for matrix in telling})
        if len(telling) >= th.SPLICED_SHARE * len(fits) and _by_layer(telling):
            reason = f"{name} takes each layer whole from one of its parents."
            return Recipe(tuple(named), None, named, (reason,))
        break
    return None


def _leaves_training(shared: dict[str, list[Lines]], weights: dict[str, Doubles]) -> bool:
    """Whether a residual as small as rounding has the structure of training, as in a run."""
    left, whole = [], []
    for matrix in islice(weights, SCREENED_MATRICES):
        *parents, model = shared[matrix]
        cells = np.tensordot(weights[matrix], [each.sketches for each in parents], 1)
        # A matrix that was taken whole leaves only a trace of the fit's own error.
        is_copy = any(np.array_equal(each.hashes, model.hashes) for each in parents)
        left.append(np.zeros(()) if is_copy else structure(bin_products(cells - model.sketches)))
        whole.append(structure(bin_products(offsets_of(shared[matrix])[0])))
    scale = Estimate.median(whole)
    return scale.exceeds(0) and Estimate.median(left).exceeds(th.WHITE * scale.value)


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
    offsets = products_from(distances, -1)[:-1, :-1]
    chosen, weights = [int(distances[-1, :-1].argmin())], np.ones(1)
    for _ in range(2 * MAX_PARENTS):
        pulls = offsets[:, chosen] @ weights
        if len(chosen) == MAX_PARENTS or pulls.min() >= 0.99 * weights @ pulls[chosen]:
            break
        chosen = list(dict.fromkeys([*chosen, int(pulls.argmin())]))
        while (weights := affine(offsets[np.ix_(chosen, chosen)])).min() < 0:
            del chosen[int(weights.argmin())]
    return chosen, float(weights @ offsets[np.ix_(chosen, chosen)] @ weights)
