"""How far each member of a family has moved from the family's origin.

With s a model's squared distance from the origin and D that between two models, the fork of a pair
gives s_b − s_a = (1 − 2·position)·D. Weighted least squares over all pairs then gives each s.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from weightprint.lineage import thresholds as th
from weightprint.lineage.statistics import Doubles
from weightprint.results import Fork, Pair

ONE_WAY_ERROR = 0.1
"""A change that goes one way counts as a fork at its upstream side, with this error."""


def fork_of(pair: Pair) -> Fork | None:
    if pair.fork or not pair.upstream:
        return pair.fork
    return Fork(position=float(pair.upstream == "b"), error=ONE_WAY_ERROR)


class Depths:
    def __init__(self, names: Sequence[str], distances: Doubles, pairs: Iterable[Pair]) -> None:
        self._names, self._distances = names, distances
        self._differences, self._weights = np.zeros((2, *distances.shape))
        # Weights that span more orders of magnitude than this would be lost to rounding.
        self._floor = (1e-5 * np.median(distances[np.isfinite(distances)])) ** 2 or 1e-30
        place = {name: number for number, name in enumerate(names)}
        for pair in pairs:
            if pair.a in place and pair.b in place and (fork := fork_of(pair)):
                i, j = place[pair.a], place[pair.b]
                if 0 < (distance := distances[i, j]) < np.inf:
                    self._differences[i, j] = (1 - 2 * fork.position) * distance
                    self._weights[i, j] = 1 / ((2 * fork.error * distance) ** 2 + self._floor)
        self._differences -= self._differences.T.copy()
        self._weights += self._weights.T.copy()

    def shallowest_first(self, root: str | None = None) -> list[str]:
        """Given the root, the distances from it say the same as the forks do, and count too."""
        weights, weighted = self._weights, self._weights * self._differences
        if root is not None:
            distances = np.nan_to_num(self._distances, posinf=0)
            reach = distances[self._names.index(root)]
            # Two steps that should be orthogonal are so only to within a cosine.
            scale = np.maximum(np.minimum.outer(reach, reach), distances) * distances
            known = (scale > 0) / ((2 * th.COSINE_ERROR) ** 2 * scale + self._floor)
            weights, weighted = weights + known, weighted + known * (reach - reach[:, None])
        laplacian = np.diag(weights.sum(axis=1)) - weights
        # Only differences are known, so the best connected model is held at 0.
        diagonal = np.diag(laplacian)
        ties = np.full(len(weights), 1e-9 * diagonal[diagonal > 0].min(initial=1))
        ties[diagonal.argmax()] = diagonal.max() or 1
        # Scaled to a diagonal of ones, so that the weakly tied models are not lost to rounding.
        units = np.sqrt(diagonal + ties)
        system = (laplacian + np.diag(ties)) / np.outer(units, units)
        depths = np.linalg.lstsq(system, weighted.sum(axis=0) / units)[0] / units
        return [name for _, name in sorted(zip(depths.tolist(), self._names, strict=True))]
