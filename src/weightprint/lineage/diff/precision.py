"""How far a row's estimated drift can be from its true one.

A row's squared distance is a sum over `BINS` signed sums. Over the choice of signs, it is about the
true one times χ²/BINS, with BINS degrees of freedom.
"""

import math
from statistics import NormalDist

from weightprint.fingerprint.projection import BINS

ROW_ERROR = 1 / math.sqrt(2 * BINS)
"""The relative standard error of one row's drift."""
CONFIDENCE = 0.95


def overestimate(rows: int) -> float:
    """The factor by which, at `CONFIDENCE`, none of so many rows is overestimated.

    The χ² quantile is by Wilson and Hilferty's approximation, with Bonferroni's correction.
    """
    z, variance = -NormalDist().inv_cdf((1 - CONFIDENCE) / max(rows, 1)), 2 / (9 * BINS)
    return math.sqrt((1 - variance + z * math.sqrt(variance)) ** 3)
