"""Judge the links of a quantized model again, by what its matrices show together.

A calibrated quantizer (GPTQ, AWQ, SmoothQuant) errs by more than plain rounding, so its work looks
like an edit in any one matrix. And a small change to many matrices hides in the rounding of each.
"""

import math
from dataclasses import replace
from statistics import median

import numpy as np

from weightprint.fingerprint.model import Fingerprint, TensorSummary
from weightprint.lineage import thresholds as th

from .compensation import Spread, by_outputs, compensation, spread_of
from .distance import Measure, State, error_margin
from .moves import are_floats, is_rounded_alike, tolerance_of
from .smoothing import Unsmoothed, unsmooth


def judge_quantization(
    a: Fingerprint, b: Fingerprint, measures: list[Measure], *, disguised: bool
) -> list[Measure]:
    """The same measures, with the states that the model as a whole gives them."""
    if not disguised and any(m.state == "changed" for m in measures):
        measures = _allow_for_calibration(a, b, measures)
    return _mark_excess_error(a, b, measures)


def _mark_excess_error(a: Fingerprint, b: Fingerprint, measures: list[Measure]) -> list[Measure]:
    """If the median matrix errs by more than its known rounding, each that does is `changed`."""
    excess = {
        m.link: math.sqrt(m.squared_distance / m.noise)
        for m in measures
        if m.state == "rounded" and m.squared_distance and m.noise and not m.calibration
        if _has_exact_noise(*m.link.tensors(a, b))
    }
    if len(excess) < th.TYPICAL_OF or median(excess.values()) <= th.TYPICAL_TOLERANCE:
        return measures
    changed = {link for link, ratio in excess.items() if ratio > th.TYPICAL_TOLERANCE}
    return [replace(m, state="changed") if m.link in changed else m for m in measures]


def _has_exact_noise(x: TensorSummary, y: TensorSummary) -> bool:
    return x.decoder.has_exact_noise and y.decoder.has_exact_noise and not are_floats(x, y)


def _allow_for_calibration(
    a: Fingerprint, b: Fingerprint, measures: list[Measure]
) -> list[Measure]:
    """Judge again what plain rounding does not explain, if the model as a whole shows why."""
    if all(tensor.decoder.is_float for model in (a, b) for tensor in model.tensors.values()):
        return measures
    smoothed = unsmooth(a, b, [m.link for m in measures])
    rows = {m.link: by_outputs(a, b, m.link) for m in measures if m.link not in smoothed}
    spreads = {link: spread_of(a, b, along) for link, along in rows.items() if along}
    limit = th.COMPENSATED_TOLERANCE * (compensation(list(spreads.values())) or 0) ** 2

    def judged(m: Measure) -> Measure:
        if m.link in smoothed:
            return _smoothed(a, b, m, smoothed[m.link], limit)
        if limit and m.link in spreads and m.state != "equal":
            return _compensated(a, b, m, spreads[m.link], limit)
        return m

    again = list(map(judged, measures))
    if not any(m.state == "changed" for m in again):
        return again
    # In a modified model the scales stay in the distances, as for any other rescaling.
    return [
        replace(
            new,
            squared_norm_a=old.squared_norm_a,
            squared_norm_b=old.squared_norm_b,
            squared_distance=old.squared_distance,
            unscaled_distance=old.unscaled_distance,
        )
        for old, new in zip(measures, again, strict=True)
    ]


def _compensated(
    a: Fingerprint, b: Fingerprint, m: Measure, spread: Spread, limit: float
) -> Measure:
    """Judge a matrix as GPTQ's work. `limit` is the largest error, in units of plain rounding."""
    allowed = limit**2 * m.noise
    # The columns' sketches cannot leave a row out.
    distance = spread.total**2 * m.noise if spread.runaway else m.squared_distance or 0
    state: State = "requantized" if is_rounded_alike(a, b, m.link) else "rounded"
    edited = spread.edited if by_outputs(a, b, m.link) is m.link else ()
    return replace(
        m,
        state="changed" if spread.edited or distance > allowed else state,
        lines_changed=len(edited),
        allowed=allowed + spread.runaway,
        unscaled_distance=None if distance <= allowed else m.unscaled_distance,
        calibration="compensated",
        edited_lines=edited,
    )


def _smoothed(
    a: Fingerprint, b: Fingerprint, m: Measure, rest: Unsmoothed, limit: float
) -> Measure:
    """Judge a tensor by what is left with its scales undone. `limit` is 0 without GPTQ."""
    x, y = m.link.tensors(a, b)
    tolerance = tolerance_of(x, y)
    if limit and by_outputs(a, b, m.link):
        tolerance = limit
    elif rest.cells:
        tolerance *= error_margin(x, rest.cells)
    edited = tuple(np.flatnonzero(rest.rows > tolerance).tolist())
    undone = rest.noise * rest.magnified if rest.cells else 0
    is_within = rest.distance <= tolerance**2 * rest.noise and undone < th.SMOOTHED_LOSS**2
    is_changed = bool(edited) or not is_within
    edited = edited if m.link.a.axis == m.link.b.axis == "rows" else ()
    size = m.squared_norm_a if x.decoder.is_float else m.squared_norm_b
    return Measure(
        m.link,
        "changed" if is_changed else "rounded",
        squared_norm_a=size,
        squared_norm_b=size,
        squared_distance=rest.distance * size,
        lines=m.lines,
        lines_changed=int(is_changed) if x.is_vector else len(edited),
        noise=undone * size,
        allowed=tolerance**2 * undone * size,
        calibration="smoothed",
        edited_lines=edited,
    )
