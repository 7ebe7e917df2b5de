"""Classify the change to one matrix: each test looks for the sign of one operation."""

import math
from dataclasses import replace

import numpy as np

from weightprint.fingerprint.model import Fingerprint
from weightprint.formats.roles import role_of
from weightprint.lineage import thresholds as pair_th
from weightprint.lineage.diff.rows import LISTED_ROWS
from weightprint.lineage.pair.distance import Measure
from weightprint.lineage.pair.moves import are_floats, is_rounded_alike, tolerance_of
from weightprint.lineage.statistics import Doubles, is_testable, squared
from weightprint.results import OTHER_SIDE, Side

from . import thresholds as th
from .delta import GROUPS, Delta, LineSums, Spectrum, Values
from .directions import find_removal
from .findings import SIDES, Finding, Sign, line_noise
from .rank import Rank, Rounding, coarsening, precision
from .scales import without_scales

PROJECTIONS = {"q", "k", "v", "qkv", "o", "gate", "up", "gate_up", "down"}


class Examination:
    """The tests of one matrix. `delta` has the linked lines first."""

    def __init__(self, a: Fingerprint, b: Fingerprint, measure: Measure, delta: Delta) -> None:
        self.models, self.measure, self.delta = (a, b), measure, delta
        self.link = link = measure.link
        self.tensors = link.tensors(a, b)
        self.norm_a, self.norm_b, self.moved = (float(each.sum()) for each in delta.lines[0])
        self.size = len(delta.lines[0].moved) * len(delta.lines[1].moved)
        sums = self.norm_a, self.norm_b, self.moved
        self.base = Finding(link, "rounded", sums, size=self.size, width=len(delta.spectrum.values))
        self.tolerance = tolerance_of(*self.tensors)
        noises = (
            float(np.linalg.norm(piece.load(model).noise)) * coarsening(tensor, values)
            for piece, model, tensor, values in zip(
                link.ends, self.models, self.tensors, delta.sides, strict=True
            )
        )
        is_even = all(tensor.decoder.has_exact_noise for tensor in self.tensors)
        self.rounding = Rounding(tuple(noises), is_even)
        self.rank = self.rounding.rank(delta.spectrum)

    def finding(self) -> Finding:
        """The first sign that fits. Each of the earlier ones can look like a later one."""
        if self.measure.state != "changed":
            # A spectrum shows an edit that is too small for the fingerprints to tell from rounding.
            is_whole = self.rounding.is_even or self.rank.share > th.MOSTLY
            is_edit = is_whole and self.rank.is_low and self.rank.gap > th.CLEAR_GAP
            return self._low_rank(self.rank) if is_edit else self.base
        if self.measure.calibration == "smoothed":
            return self._zeroed() or self._lines() or replace(self.base, sign="smoothed")
        tests = self._zeroed, self._lines, self._gridded, self._projected, self._scaled
        return next(filter(None, (test() for test in tests)), None) or self._dense()

    def _zeroed(self) -> Finding | None:
        """Pruning: one side has zeros where the other has values, and not through rounding."""
        for side, values, tensor in zip(SIDES, self.delta.sides, self.tensors, strict=True):
            if values.zeroed < th.LEAST_PRUNED * self.size:
                continue
            is_only = self.moved - values.zeroed_moved <= self.measure.allowed
            pattern = self._pattern(side, values)
            # Quantization makes zeros too, even of half the values, but only of small ones.
            if tensor.decoder.is_float:
                is_rounding = not is_only and self._gridded() is not None
            else:
                is_rounding = values.zeroed_moved <= self.measure.allowed or (
                    not is_only and self._are_trained_then_rounded(values)
                )
            if is_rounding and pattern == "unstructured":
                continue
            found = replace(self.base, sign="zeroed", count=values.zeros, pattern=pattern)
            return replace(found, sparse=side, upstream=OTHER_SIDE[side] if is_only else None)
        return None

    def _are_trained_then_rounded(self, values: Values) -> bool:
        """Whether the zeros are as few as rounding makes, and moved no further than the rest."""
        noise, share = self.measure.noise, values.zeroed / self.size
        rest = self.moved - values.zeroed_moved
        is_few = share**2 * max(self.norm_a, self.norm_b) <= th.ROUNDED_ZEROS**2 * noise
        excess = values.zeroed_moved - self.measure.allowed
        return is_few and excess * (1 - share) <= th.ZEROS_MOVED * rest * share

    def _pattern(self, side: Side, values: Values) -> str:
        for lines, axis in zip(self.delta.lines, self._axes(), strict=True):
            if np.mean(getattr(lines, side) == 0) * self.size > th.MOSTLY * values.zeros:
                return axis
        density = 1 - values.zeros / self.size
        for place, group in enumerate(GROUPS):
            for fullest in values.fullest or ():
                kept = fullest[place]
                if 0 < kept < group and density >= th.FULL_GROUPS * kept / group:
                    return f"{kept}:{group}"
        return "unstructured"

    def _axes(self) -> tuple[str, str]:
        return self.link.b.axis, self.link.b.across().axis

    def _lines(self) -> Finding | None:
        """An edit of lines: a few changed, and the rest by no more than rounding."""
        if self.measure.calibration:
            count = len(self.measure.edited_lines)
            is_few = 0 < count <= th.FEW_LINES * self.measure.lines
            found = replace(self.base, sign="lines", count=count, pattern=self.link.b.axis)
            return found if is_few else None
        is_alike = is_rounded_alike(*self.models, self.link)
        noises = line_noise(*self.models, self.link)
        for lines, noise, axis in zip(self.delta.lines, noises, self._axes(), strict=True):
            changed, is_clear = self._changed(lines, squared(noise), is_alike)
            # A change to k lines has rank k at most, so such a rank is no sign of a LoRA.
            is_own_rank = self.rank.is_low and th.MOSTLY * changed <= self.rank.above
            if changed and (changed <= max(th.FEW_LINES * len(noise), 1) or is_own_rank):
                is_clear = is_clear and self._is_too_few_for_training(changed)
                return replace(
                    self.base, sign="lines", count=changed, pattern=axis, is_clear=is_clear
                )
        return None

    def _is_too_few_for_training(self, changed: int) -> bool:
        """Whether so few lines rule training out.

        Training moves all the lines of a projection, but of a table only those that it sees.
        """
        projections = {role_of(piece.name).projection for piece in self.link.ends}
        if "embedding" in projections:
            return changed <= th.FEW_TOKENS and self.tensors[1].rows > LISTED_ROWS
        return changed <= th.FEW_LINES * self.measure.lines and bool(projections & PROJECTIONS)

    def _changed(self, lines: LineSums, noise: Doubles, is_alike: bool) -> tuple[int, bool]:
        """How many lines changed, or 0 if the others moved too; and whether far beyond rounding."""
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
        if not are_floats(*self.tensors):
            return None
        for place, values in enumerate(self.delta.sides):
            other = self.delta.sides[1 - place]
            # A coarser float has fewer values as well, but not within a short block.
            step = 1 if precision(values) >= precision(other) else 2
            if any(np.less(values.levels, np.multiply(th.FEWER_LEVELS, other.levels))[::step]):
                return replace(self.base, sign="gridded")
        return None

    def _projected(self) -> Finding | None:
        """A few directions were projected out, as in abliteration."""
        is_wide = self.base.width > 2 * th.FEW_DIRECTIONS
        if not is_wide or not self._leading_share(th.FEW_DIRECTIONS) > th.MOSTLY:
            return None
        removal = find_removal(*self.models, self.link, min(self.rank.above, th.FEW_DIRECTIONS))
        if removal is None or not self._leading_share(removal.count) > th.MOSTLY:
            return None
        upstream = removal.holder if removal.is_emptied else None
        return replace(
            self.base, sign="projected", count=removal.count, upstream=upstream, removal=removal
        )

    def _leading_share(self, count: int) -> float:
        """Of the squared singular values that stand above rounding."""
        energies = self.delta.spectrum.values[: self.rank.above] ** 2
        return float(energies[:count].sum() / energies.sum()) if self.rank.above else 0.0

    def _scaled(self) -> Finding | None:
        """The matrix was multiplied by one factor, or by one for each line."""
        if self.delta.along**2 > th.MOSTLY * self.norm_a * self.moved:
            factor = 1 + self.delta.along / self.norm_a
            is_decay = th.MOST_DECAY < factor < 1 / th.MOST_DECAY
            return replace(self.base, sign="shrunk" if is_decay else "scaled")
        if found := self._scaled_lines():
            return found
        if self.measure.unscaled_distance is not None:
            return replace(self.base, sign="scaled")
        return None

    def _dense(self) -> Finding:
        """Classify a change that no other test fits by its singular values."""
        if not is_testable(self.tensors[1]):
            return replace(self.base, sign="small")
        if self.rank.is_low:
            return self._low_rank(self.rank)
        spectrum = self.delta.spectrum
        sign: Sign = "noise" if self.rank.above else "faint"
        if self.moved > (self.norm_a + self.norm_b) / 2:
            sign = "replaced"
        elif self.rank.above and self._is_structured(spectrum):
            sign = "structured"
        return replace(self.base, sign=sign)

    def _scaled_lines(self) -> Finding | None:
        """A scale for each line, alone or on top of a low rank."""
        if self.rank.is_low and self.rank.gap > th.WIDE_GAP:
            return None
        if not self.rounding.is_even or (spectrum := without_scales(self.delta)) is None:
            return None
        if not (rank := self.rounding.rank(spectrum)).above:
            return replace(self.base, sign="scaled", is_clear=False)
        return replace(self._low_rank(rank), is_scaled=True) if rank.is_low else None

    def _is_structured(self, spectrum: Spectrum) -> bool:
        return bool(spectrum.values[0] > th.STRUCTURE * spectrum.edge * math.sqrt(self.moved))

    def _low_rank(self, rank: Rank) -> Finding:
        found = replace(self.base, sign="low-rank", count=rank.above, gap=rank.gap)
        return replace(found, share=rank.share, is_clear=rank.gap > th.CLEAR_GAP)
