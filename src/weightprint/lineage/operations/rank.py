"""How many singular values of a change stand above the rounding of the storage types."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from weightprint.fingerprint.model import TensorSummary
from weightprint.lineage.statistics import Doubles

from . import thresholds as th
from .delta import Spectrum, Values

BFLOAT16_BITS = 8
TINY = 1e-30


class Rank(NamedTuple):
    above: int
    gap: float
    """The last singular value above rounding, over the next."""
    share: float
    """What those above rounding hold of the squared norm."""
    width: int

    @property
    def is_low(self) -> bool:
        most = th.LOW_RANK if self.gap > th.CLEAR_GAP else th.FADING_RANK
        return 0 < self.above <= most * self.width


@dataclass(frozen=True, slots=True)
class Rounding:
    noises: tuple[float, ...]
    """The norm of each side's rounding error."""
    is_even: bool
    """Whether it is like independent noise. A calibrated quantizer's is not."""

    def rank(self, spectrum: Spectrum) -> Rank:
        """Count the singular values that stand above rounding.

        A side with much finer rounding may have been made from the other, whose rounding then adds
        no error.

        Uneven rounding has large singular values of its own, so only its total is known: there the
        rank is the least that leaves no more than that.
        """
        values, unit = spectrum.values, th.NOISE_EDGE * spectrum.typical * spectrum.edge
        finer, both = math.sqrt(2) * min(self.noises), math.hypot(*self.noises)
        edge = finer * unit
        rank = _count(values, edge)
        if both <= 2 * finer or rank > th.LOW_RANK * len(values):
            edge = both * unit
            rank = _count(values, edge)
            if not self.is_even:
                tails = np.sqrt(np.cumsum(values[::-1] ** 2))
                rank = _count(tails, th.UNEVEN_NOISE * both * spectrum.typical)
        gaps = values[:rank] / np.append(values[1:], edge or 1)[:rank].clip(TINY)
        # Just above the edge, and far below the rest, lies the error of float32 arithmetic.
        firm = _count(values, th.CLEAR_GAP * edge)
        rank = firm if 0 < firm < rank and gaps[firm - 1] > th.WIDE_GAP else rank
        share = values[:rank] @ values[:rank] / (values @ values + TINY)
        return Rank(rank, float(gaps[rank - 1]) if rank else 0.0, float(share), len(values))


def _count(values: Doubles, edge: float) -> int:
    return int(np.count_nonzero(values > edge))


def precision(values: Values) -> int:
    """The significant bits in use: a float32 file may hold values that were 16-bit floats."""
    unused = (values.bits & -values.bits).bit_length() - 1
    return max(24 - unused, BFLOAT16_BITS) if values.bits else 24


def coarsening(tensor: TensorSummary, values: Values) -> float:
    """How many times the rounding of its storage type a tensor's values may carry."""
    return 2.0 ** max(min(tensor.decoder.significand_bits, 24) - precision(values), 0)
