"""Merges that drop some of each parent's change: TIES and DARE.

Such a merge is a weighted sum of its parents plus a residual that was decided value by value. So
the residual lacks the structure that training, or a missing parent, would leave in it.
"""

from collections.abc import Callable, Sequence
from itertools import islice, permutations, product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from weightprint.fingerprint.model import Lines
from weightprint.fingerprint.projection import BINS
from weightprint.lineage import thresholds as th
from weightprint.lineage.statistics import Doubles
from weightprint.results import MergeMethod

from .fit import Estimate, Fit, bin_products, offsets_of, row_scales, structure
from .methods import Recipe, base_of
from .paths import Paths

POOL = 8
"""Every subset of this many candidates is tried."""
NEAR_BASES = 12
SEARCHED_MATRICES, SEARCHED_ROWS = 24, 512
MEASURED_MATRICES, MEASURED_ROWS = 96, 4096
MIN_ROWS = 2 * BINS


def as_sparse(paths: Paths, name: str, others: Sequence[str]) -> Recipe | None:
    """The model as a TIES or DARE merge of some of the others, if it is one."""
    found = seems_sparse(paths, name, others)
    if not found or _inherits_residual(paths, name, dict(found.weights)):
        return None
    base, *parents = found.parents
    # A checkpoint lies near the line through its neighbours, one of which holds the other's change.
    if any(paths.holds_all(base, *two) for two in permutations(parents, 2)):
        return None
    return _named(paths, name, base, parents)


def seems_sparse(paths: Paths, name: str, others: Sequence[str]) -> Recipe | None:
    """A base and parents whose mix leaves a residual without structure, if there are any.

    This is only a screen: a fine-tune of such a merge may pass it too.
    """
    rough = paths.closest_mix(name, others)
    if sum(weight > th.LEAST_WEIGHT for weight in rough.values()) < 2:
        return None
    pool = sorted(rough, key=lambda n: -(rough[n] ** 2) * paths.distance(name, n))[:POOL]
    matrices = _changed(paths, [*pool, name], SEARCHED_MATRICES, SEARCHED_ROWS)
    if not (weights := {pool[i]: weight for i, weight in _white_subset(matrices).items()}):
        return None
    # The base has what the others leave of 1. That may be nothing, or negative.
    members, lowest = list(weights), min(weights, key=weights.__getitem__)
    if weights[lowest] > 0:
        base = base_of(paths, members, {*members, *islice(rough, NEAR_BASES)})
    else:
        base = lowest if paths.precedes(lowest, [*members, name], surely=True) else None
    parents = [member for member in members if member != base]
    return Recipe((base, *parents), weights=weights) if base and len(parents) > 1 else None


def _inherits_residual(paths: Paths, name: str, weights: dict[str, float]) -> bool:
    """Whether an older model holds what the mix leaves: a merge, of which this is a fine-tune."""
    own, mix = paths.place[name], np.array(list(weights.values()))
    members, reach = [paths.place[member] for member in weights], paths.distances[own]
    with np.errstate(invalid="ignore"):
        pulls = (reach[:, None] + reach[members] - paths.distances[:, members]) @ mix
    holders = np.flatnonzero((pulls < th.HOLDS_RESIDUAL * pulls[members] @ mix) & (reach > 0))
    for holder in (paths.sample.names[i] for i in holders):
        fork = paths.pair(holder, name).fork
        if fork and fork.position + fork.error < 0.5:
            # The same merge at another density holds it too, but is no step of training away.
            step, usual = (_structure_between(paths, *x) for x in ([holder, name], [*weights][:2]))
            if step > th.TRAINED_STEP * usual:
                return True
    return False


def _structure_between(paths: Paths, *two: str) -> float:
    matrices = _changed(paths, list(two), SEARCHED_MATRICES, SEARCHED_ROWS)
    return Estimate.median([structure(bin_products(offsets_of(x)[0])) for x in matrices]).value


def _changed(paths: Paths, names: list[str], count: int, rows: int) -> list[list[Lines]]:
    """Matrices in which the last model equals none of the others."""
    changed = (
        [each[:rows] for each in lines]
        for lines in paths.sample.shared(*names).values()
        if len(lines[0]) >= MIN_ROWS
        if not any(np.array_equal(each.hashes, lines[-1].hashes) for each in lines[:-1])
    )
    return list(islice(changed, count))


def _white_subset(matrices: list[list[Lines]]) -> dict[int, float]:
    """The candidates of the closest mix that leaves no structure, with their weights."""
    if len(matrices) < th.FORK_MATRICES:
        return {}
    masks = np.array(list(product((False, True), repeat=len(matrices[0]) - 1)))
    masks = masks[masks.sum(axis=1) > 1]
    each = zip(*(_mixes(lines, masks) for lines in matrices), strict=True)
    weights, pulls, left, whole = map(np.array, each)
    sizes = np.einsum("msi,msi->ms", weights, pulls)
    shares, counts = weights.mean(axis=0), masks.sum(axis=1)
    positive, negative = ((sign * shares > th.LEAST_SPARSE).sum(axis=1) for sign in (1, -1))
    white = {}
    for i in np.flatnonzero((positive > 1) & (negative < 2) & (positive + negative == counts)):
        own, scale = Estimate.median(left[:, i]), Estimate.median(whole[:, i])
        if scale.exceeds(0) and own.is_below(th.WHITE * scale.value):
            white[i] = own.value + own.error * counts[i] / 2
    if not white:
        return {}
    # The model's own children hold its residual, and so would bring any mix closer.
    whitest = min(white, key=white.__getitem__)
    is_child = np.median(pulls[:, whitest] / sizes[:, whitest, None], axis=0) < th.HOLDS_RESIDUAL
    costs = np.log(sizes).mean(axis=0) + th.PARENT_PRICE * counts
    best = min((i for i in white if not (masks[i] & is_child).any()), key=costs.__getitem__)
    # Like merges and their children share some of it too. Only a parent takes structure away.
    for i in sorted(white, key=lambda i: (-counts[i], costs[i])):
        is_within = counts[i] == counts[best] - 1 and masks[best][masks[i]].all()
        if is_within and not Estimate.median(left[:, i] - left[:, best]).exceeds(0):
            best = i
    return {int(i): float(shares[best, i]) for i in np.flatnonzero(masks[best])}


def _mixes(lines: list[Lines], masks: NDArray[np.bool_]) -> tuple[Doubles, ...]:
    """For each subset of the candidates, in one matrix.

    Returns:
        The weights of its closest mix; the products of that mix's residual with each candidate's
        offset from the model; the residual's structure; and the mean one among its members.
    """
    offsets, count = offsets_of(lines), masks.shape[1]
    products = bin_products(np.hstack(list(offsets))).reshape(2, count, BINS, count, BINS)
    products = products.transpose(0, 1, 3, 2, 4)
    gram = np.einsum("hijaa->ij", products)
    gram += np.diag(1e-6 * np.diag(gram) + 1e-30)
    systems = np.where(masks[:, :, None] & masks[:, None], gram, np.eye(count))
    weights = np.linalg.solve(systems, masks[..., None].astype(float))[..., 0]
    weights /= weights.sum(axis=1, keepdims=True)

    def structure_of(mixes: Doubles) -> Doubles:
        pairs = (mixes[:, :, None] * mixes[:, None]).reshape(len(mixes), -1)
        return structure((pairs @ products.reshape(2, count**2, -1)).reshape(2, -1, BINS, BINS))

    first, second = np.triu_indices(count, 1)
    apart = np.nan_to_num(structure_of(np.eye(count)[first] - np.eye(count)[second]), posinf=0)
    within = masks[:, first] & masks[:, second]
    return weights, weights @ gram, structure_of(weights), within @ apart / within.sum(axis=1)


class _Signs(NamedTuple):
    """What one matrix shows of how the changes were dropped."""

    residual: float
    """Its squared size, over that of the parents' weighted changes. DARE: (1 − density)/density."""
    structure: float
    """Of the residual, as a share of that of the fit."""
    parents_structure: float
    gain: float
    """Over rows, the slope of the share that is held of a change, on its log squared size."""
    growth: float
    """The slope of the residual's log squared size on that of the parents' changes."""


def _signs(lines: list[Lines]) -> _Signs:
    """The base comes first, and the model last."""
    base, *rest = (each.sketches.astype(np.float64) for each in lines)
    changes, own = np.stack(rest[:-1]) - base, rest[-1] - base
    scales = row_scales(changes)
    columns = (changes * scales).reshape(len(changes), -1).T
    weights = np.linalg.lstsq(columns, (own * scales).ravel())[0]
    changes *= weights[:, None, None]
    left, squares = own - changes.sum(axis=0), np.square(changes)
    gains = [
        _slope(square, change * left, np.divide)
        for change, square, weight in zip(changes, squares, weights, strict=True)
        if weight > th.LEAST_SPARSE
    ]
    growth = _slope(squares.sum(axis=0), np.square(left), lambda top, _: np.log(top))
    kept, whole = (float(structure(bin_products(x * scales))) for x in (left, own - left))
    residual, gain = np.vdot(left, left) / squares.sum(), float(np.mean(gains or np.nan))
    return _Signs(residual, np.divide(kept, whole), whole, gain, growth)


def _slope(x: Doubles, y: Doubles, measure: Callable[[Doubles, Doubles], Doubles]) -> float:
    """Of `measure(Σy, Σx)` on log Σx, between the quarters of the rows with the least and most x.

    This is Wald's grouping estimator. Half the bins rank the rows and the other half measure them,
    so that the sketches' own noise causes no slope.
    """
    order, quarter = np.argsort(x[:, : BINS // 2].sum(axis=1)), len(x) // 4
    ends = np.stack([order[:quarter], order[-quarter:]])
    xs, ys = (each[ends, BINS // 2 :].sum(axis=(1, 2)) for each in (x, y))
    return float((np.diff(measure(ys, xs)) / np.diff(np.log(xs)))[0])


def _named(paths: Paths, name: str, base: str, parents: list[str]) -> Recipe | None:
    """Tell TIES from DARE for a known base and parents. None if the model is neither."""
    matrices = _changed(paths, [base, *parents, name], MEASURED_MATRICES, MEASURED_ROWS)
    fits = [Fit.of(lines) for lines in matrices]
    if not Estimate.median([fit.squared_distance / fit.noise for fit in fits]).exceeds(1):
        return None
    with np.errstate(all="ignore"):
        columns = np.array([_signs(lines) for lines in matrices]).T
    residual, kept, whole, gain, growth = map(Estimate.median, columns)
    has_structure, favours_large = kept.exceeds(th.TIES_STRUCTURE), gain.exceeds(th.TIES_GAIN)
    is_thinned = residual.exceeds(th.TIES_RESIDUAL) and gain.is_below(2 * th.TIES_GAIN)
    method, why = _from_vectors(paths, [base, *parents, name])
    if not (has_structure or favours_large or growth.exceeds(0 if method else th.LEAST_GROWTH)):
        return None
    if method is None:
        is_white = whole.exceeds(th.TELLING_STRUCTURE) and kept.is_below(2 * th.TIES_STRUCTURE)
        if favours_large or (has_structure and not is_thinned):
            method, why = "ties", "What is missing follows from the size and sign of the changes"
        elif is_thinned or is_white:
            method, why = "dare", "What is missing is random, whatever the size of the changes"
    # Where a parent is missing, some structure is left, or models trained like it take its place.
    least = th.LEAST_HELD if method == "dare" else 2 * th.LEAST_HELD
    held = (paths.angle(parent, base, name).along_first for parent in parents)
    if (method == "dare" and has_structure) or min(held) < least:
        return None
    evidence = (
        f"{name} is {base} plus parts of the changes that made {' and '.join(sorted(parents))}, "
        "chosen value by value, so no weights describe it.",
        f"{why}, as in {method.upper()}." if method else "It may be TIES or DARE.",
    )
    return Recipe((base, *parents), method, evidence=evidence)


def _from_vectors(paths: Paths, names: list[str]) -> tuple[MergeMethod | None, str]:
    """Vectors are kept whole. TIES keeps a large change that outweighs the others; DARE may not."""
    large = lost = 0
    for values, steps in paths.sample.vectors(*names):
        if len(steps) < MIN_ROWS:
            continue
        changes, own = values[1:-1] - values[0], values[-1] - values[0]
        weights = np.linalg.lstsq(changes.T, own)[0][:, None]
        if np.linalg.norm(own - (weights * changes).sum(axis=0)) <= np.linalg.norm(steps):
            continue  # Nothing was dropped from it.
        sizes = np.abs(changes * weights)
        is_large = np.abs(changes) > np.quantile(np.abs(changes), 0.9, axis=1, keepdims=True)
        leads = sizes > np.maximum(th.LEADING * (sizes.sum(axis=0) - sizes), 2 * steps)
        telling = is_large & leads & (weights > 2 * th.LEAST_SPARSE)
        large += int(telling.sum())
        lost += int((telling & (own * changes <= 0)).sum())
    why = f"It lacks {lost:,} of {large:,} large changes to their vectors"
    if large < th.LEADING_CHANGES:
        return None, why
    if lost > th.DARE_LOSS * large:
        return "dare", why
    return ("ties" if lost < th.TIES_LOSS * large else None), why
