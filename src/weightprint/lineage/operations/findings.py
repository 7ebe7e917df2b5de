"""What the change to one tensor looks like, taken alone."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from weightprint.fingerprint.model import Fingerprint, TensorSummary
from weightprint.formats.encodings.base import Floats
from weightprint.formats.roles import role_of
from weightprint.lineage import thresholds as pair_th
from weightprint.lineage.match.links import Link
from weightprint.lineage.pair.distance import Measure, is_rounded_alike
from weightprint.lineage.statistics import Doubles, is_testable, squared
from weightprint.results import OTHER_SIDE, Side

from . import thresholds as th
from .delta import GROUPS, Delta, LineSums, Spectrum, Values
from .directions import Removal, find_removal

Sign = Literal[
    "rounded",
    "gridded",
    "zeroed",
    "lines",
    "projected",
    "low-rank",
    "structured",
    "faint",
    "shrunk",
    "small",
    "scaled",
    "noise",
    "replaced",
    "unaligned",
]
"""`sentences.UNKNOWN` says what the last seven mean."""
SIDES: tuple[Side, Side] = ("a", "b")
BFLOAT16_BITS = 8
TINY = 1e-30


@dataclass(frozen=True, slots=True)
class Finding:
    link: Link
    sign: Sign
    sums: tuple[float, float, float] | None = None
    """‖A‖², ‖B‖² and ‖B − A‖², where they are exact."""
    is_clear: bool = True
    """False where training could give the same sign."""
    count: int = 0
    """The rank, or how many lines or values."""
    size: int = 0
    width: int = 0
    """How many singular values there are."""
    gap: float = 0
    """The last singular value above rounding, over the next."""
    pattern: str | None = None
    upstream: Side | None = None
    removal: Removal | None = None

    @property
    def is_table(self) -> bool:
        return is_table(self.link)


def is_table(link: Link) -> bool:
    """Whether its rows stand for tokens or positions, of which training sees only some."""
    return any(role_of(x.name).projection in ("embedding", "head") for x in (link.a, link.b))


def line_noise(a: Fingerprint, b: Fingerprint, link: Link) -> tuple[Floats, Floats]:
    """The rounding of both sides together, in the linked lines and in those across them."""
    along, across = (np.hypot(x.a.load(a).noise, x.b.load(b).noise) for x in (link, link.across()))
    return along, across


def from_fingerprints(b: Fingerprint, measure: Measure) -> Finding:
    """For a vector, which they hold whole, or a matrix that does not line up."""
    link, distance = measure.link, measure.squared_distance
    if distance is None or not b.tensors[link.b.name].is_vector:
        return Finding(link, "unaligned" if measure.state == "changed" else "rounded")
    sums = measure.squared_norm_a, measure.squared_norm_b, distance
    return Finding(link, "small" if measure.state == "changed" else "rounded", sums)


class Examination:
    """The tests of one matrix. `delta` has the linked lines first."""

    def __init__(self, a: Fingerprint, b: Fingerprint, measure: Measure, delta: Delta) -> None:
        self.models, self.measure, self.delta = (a, b), measure, delta
        self.link = link = measure.link
        self.tensors = a.tensors[link.a.name], b.tensors[link.b.name]
        self.norm_a, self.norm_b, self.moved = (float(each.sum()) for each in delta.lines[0])
        self.size = len(delta.lines[0].moved) * len(delta.lines[1].moved)
        sums = self.norm_a, self.norm_b, self.moved
        self.base = Finding(link, "rounded", sums, size=self.size, width=len(delta.spectrum.values))
        self.tolerance = max(tensor.decoder.tolerance for tensor in self.tensors)
        self.is_even = all(tensor.decoder.has_exact_noise for tensor in self.tensors)
        """Whether the rounding is like independent noise. A calibrated quantizer's is not."""
        self.rank, self.gap = self._rank()

    def finding(self) -> Finding:
        """The first sign that fits. Each of the earlier ones can look like a later one."""
        if self.measure.state != "changed":
            # A spectrum shows an edit that is too small for the fingerprints to tell from rounding.
            return (self.is_even and self.gap > th.CLEAR_GAP and self._low_rank()) or self.base
        tests = self._zeroed, self._lines, self._gridded, self._projected, self._scaled
        return next(filter(None, (test() for test in tests)), None) or self._dense()

    def _zeroed(self) -> Finding | None:
        for side, values, tensor in zip(SIDES, self.delta.sides, self.tensors, strict=True):
            if values.zeroed < th.LEAST_PRUNED * self.size:
                continue
            is_only = self.moved - values.zeroed_moved <= self.measure.allowed
            pattern = self._pattern(side, values)
            # Quantization makes zeros too, even of half the values, but only of small ones.
            is_rounding = values.zeroed_moved <= self.measure.allowed
            if tensor.decoder.is_float:
                is_rounding = not is_only and self._gridded() is not None
            if is_rounding and pattern == "unstructured":
                continue
            upstream = OTHER_SIDE[side] if is_only else None
            return replace(
                self.base, sign="zeroed", count=values.zeros, pattern=pattern, upstream=upstream
            )
        return None

    def _pattern(self, side: Side, values: Values) -> str:
        for lines, axis in zip(self.delta.lines, self._axes(), strict=True):
            if np.mean(getattr(lines, side) == 0) * self.size > th.MOSTLY * values.zeros:
                return axis
        density = 1 - values.zeros / self.size
        for place, group in enumerate(GROUPS):
            for fullest in values.fullest or ():
                if (
                    0 < (kept := fullest[place]) < group
                    and density >= th.FULL_GROUPS * kept / group
                ):
                    return f"{kept}:{group}"
        return "unstructured"

    def _axes(self) -> tuple[str, str]:
        return self.link.b.axis, self.link.b.across().axis

    def _lines(self) -> Finding | None:
        """A few lines changed, and the rest by no more than rounding."""
        if self.measure.calibration:
            count = len(self.measure.edited_lines)
            is_few = 0 < count <= th.FEW_LINES * self.measure.lines
            found = replace(self.base, sign="lines", count=count, pattern=self.link.b.axis)
            return found if is_few else None
        is_alike = is_rounded_alike(*self.models, self.link)
        noises = line_noise(*self.models, self.link)
        for lines, noise, axis in zip(self.delta.lines, noises, self._axes(), strict=True):
            changed, is_clear = self._changed(lines, squared(noise), is_alike)
            if 0 < changed <= max(th.FEW_LINES * len(noise), 1):
                is_clear = is_clear and not is_table(self.link)
                return replace(
                    self.base, sign="lines", count=changed, pattern=axis, is_clear=is_clear
                )
        return None

    def _changed(self, lines: LineSums, noise: Doubles, is_alike: bool) -> tuple[int, bool]:
        """How many lines, or 0 if the others moved too; and whether they stand far apart."""
        noise = np.maximum(noise, noise.mean()) * self.tolerance**2
        beyond = lines.moved > pair_th.LINE_TOLERANCE**2 * noise
        if is_alike or np.mean(lines.moved > 0) <= th.FEW_LINES:
            changed = lines.moved > 0
            return int(changed.sum()), bool(beyond[changed].all())
        if not beyond.any() or lines.moved[~beyond].sum() > noise[~beyond].sum():
            return 0, False
        ratios = lines.moved / noise
        gap = ratios[beyond].min() > th.CLEAR_GAP**2 * ratios[~beyond].max(initial=0)
        return int(beyond.sum()) if gap else 0, True

    def _gridded(self) -> Finding | None:
        """Floats that take few distinct values were quantized, and then decoded again."""
        if not all(tensor.decoder.is_float for tensor in self.tensors):
            return None
        for place, values in enumerate(self.delta.sides):
            other = self.delta.sides[1 - place]
            # A coarser float has fewer values as well, but not within a short block.
            step = 1 if _precision(values) >= _precision(other) else 2
            if any(np.less(values.levels, np.multiply(th.FEWER_LEVELS, other.levels))[::step]):
                return replace(self.base, sign="gridded")
        return None

    def _projected(self) -> Finding | None:
        is_wide = self.base.width > 2 * th.FEW_DIRECTIONS
        if not is_wide or not self._leading_share(th.FEW_DIRECTIONS) > th.MOSTLY:
            return None
        removal = find_removal(*self.models, self.link, min(self.rank, th.FEW_DIRECTIONS))
        if removal is None or not self._leading_share(removal.count) > th.MOSTLY:
            return None
        upstream = removal.holder if removal.left_over < th.LEFT_OVER else None
        return replace(
            self.base, sign="projected", count=removal.count, upstream=upstream, removal=removal
        )

    def _leading_share(self, count: int) -> float:
        """Of the squared singular values that stand above rounding."""
        energies = self.delta.spectrum.values[: self.rank] ** 2
        return float(energies[:count].sum() / energies.sum()) if self.rank else 0.0

    def _scaled(self) -> Finding | None:
        if self.delta.along**2 > th.MOSTLY * self.norm_a * self.moved:
            factor = 1 + self.delta.along / self.norm_a
            is_decay = th.MOST_DECAY < factor < 1 / th.MOST_DECAY
            return replace(self.base, sign="shrunk" if is_decay else "scaled")
        if self.measure.unscaled_distance is not None:
            return replace(self.base, sign="scaled")
        return None

    def _dense(self) -> Finding:
        if not is_testable(self.tensors[1]):
            return replace(self.base, sign="small")
        if found := self._low_rank():
            return found
        spectrum = self.delta.spectrum
        sign: Sign = "noise" if self.rank else "faint"
        if self.moved > (self.norm_a + self.norm_b) / 2:
            sign = "replaced"
        elif self.rank and self._is_structured(spectrum):
            sign = "structured"
        return replace(self.base, sign=sign)

    def _is_structured(self, spectrum: Spectrum) -> bool:
        return bool(spectrum.values[0] > th.STRUCTURE * spectrum.edge * math.sqrt(self.moved))

    def _low_rank(self) -> Finding | None:
        is_clear = self.gap > th.CLEAR_GAP
        if not 0 < self.rank <= (th.LOW_RANK if is_clear else th.FADING_RANK) * self.base.width:
            return None
        return replace(self.base, sign="low-rank", count=self.rank, gap=self.gap, is_clear=is_clear)

    def _rank(self) -> tuple[int, float]:
        """How many singular values stand above rounding, and the last one's ratio to the next.

        Where one side is much finer, it may have been made from the other, which then adds none.
        Uneven rounding has large singular values of its own, so only its total is known: there
        the rank is the least that leaves no more than that.
        """
        spectrum, pieces = self.delta.spectrum, (self.link.a, self.link.b)
        noises = [
            float(np.linalg.norm(piece.load(model).noise)) * _coarsening(tensor, values)
            for piece, model, tensor, values in zip(
                pieces, self.models, self.tensors, self.delta.sides, strict=True
            )
        ]
        both = math.hypot(*noises)
        values = spectrum.values
        for noise in (math.sqrt(2) * min(noises), both):
            edge = th.NOISE_EDGE * noise * spectrum.typical * spectrum.edge
            rank = int(np.count_nonzero(values > edge))
            if rank <= th.LOW_RANK * len(spectrum.values) and both > 2 * noise:
                break
        if not self.is_even:
            tails = np.sqrt(np.cumsum(values[::-1] ** 2))
            rank = int(np.count_nonzero(tails > th.UNEVEN_NOISE * both * spectrum.typical))
        gaps = values[:rank] / np.append(values[1:], edge or 1)[:rank].clip(TINY)
        # Just above the edge, and far below the rest, lies the error of float32 arithmetic.
        firm = int(np.count_nonzero(values > th.CLEAR_GAP * edge))
        rank = firm if 0 < firm < rank and gaps[firm - 1] > th.WIDE_GAP else rank
        return rank, float(gaps[rank - 1]) if rank else 0.0


def _precision(values: Values) -> int:
    """The significant bits in use: a float32 file may hold values that were 16-bit floats."""
    unused = (values.bits & -values.bits).bit_length() - 1
    return max(24 - unused, BFLOAT16_BITS) if values.bits else 24


def _coarsening(tensor: TensorSummary, values: Values) -> float:
    """How many times the rounding of its storage type a tensor's values may carry."""
    return 2.0 ** max(min(tensor.decoder.significand_bits, 24) - _precision(values), 0)
