"""How far apart two linked tensors are, and whether storage rounding accounts for it."""

import math
from dataclasses import dataclass, replace
from statistics import median
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from weightprint.fingerprint.model import Fingerprint, Lines, TensorSummary
from weightprint.fingerprint.projection import BINS
from weightprint.formats.encodings.transforms import is_round_trip
from weightprint.lineage.match.links import Link, Piece
from weightprint.lineage.match.permuted import MOVED_LINES
from weightprint.lineage.statistics import Floats

Doubles = NDArray[np.float64]
State = Literal["equal", "rounded", "requantized", "changed"]
"""`requantized`: one quantized type on both sides, yet other values, within its rounding."""

FLOAT_BITS = {"F64": 64, "F32": 32, "F16": 16, "BF16": 16}
SIGNIFICANT_BITS = {"F64": 53, "F32": 24, "F16": 11, "BF16": 8}
TOLERANCE = 1.25
"""How far a tensor's measured rounding error may exceed the expected one."""
CALIBRATED = ("GPTQ", "INT")
CALIBRATED_TOLERANCE = 2.0
"""GPTQ adds to the weights' error on purpose, to cancel the error in the outputs. It writes
compressed-tensors' integers too. The factor is an allowance, not a measurement."""
PLAIN_TYPES = frozenset({"Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"})
TYPICAL_TOLERANCE = 1.1
"""For the median matrix of these types. They give 0.86 to 1.03, with an importance matrix too."""
TYPICAL_OF = 4
LINE_TOLERANCE = 3.0
"""Sixteen bins overstate one line's error threefold less than once in 10²⁰ times."""
RESOLUTION = 1e-4
"""Sketches are stored as int16, so equal lines can differ by this share of their norm."""
SMALLEST_STEP = 2**-23
"""F16's subnormal step, and what is lost where a converter adds 1 to a gain in float32."""
SCALED = 0.03
"""A line whose norm moved by less than this share was not rescaled."""
SCALE_SHARE = 0.35
"""Undoing a rescaling leaves at most this share of ‖B−A‖²; training leaves over half."""


@dataclass(frozen=True, slots=True)
class Measure:
    """Squared norms throughout, so that measures add up."""

    link: Link
    state: State
    squared_norm_a: float
    squared_norm_b: float
    squared_distance: float | None
    lines: int
    lines_changed: int | None
    noise: float = 0.0
    allowed: float = 0.0
    """The largest squared_distance that would still have passed for rounding."""
    unscaled_distance: float | None = None
    """Set where the lines were rescaled: the squared_distance with that undone."""

    @property
    def drift(self) -> float | None:
        return (
            None
            if self.squared_distance is None
            else relative(self.squared_distance, self.squared_norm_a)
        )


def relative(squared_distance: float, squared_norm: float) -> float | None:
    """Drift from squared norms. A change to an all-zero tensor has none."""
    return (
        math.sqrt(squared_distance / squared_norm)
        if squared_norm
        else (None if squared_distance else 0.0)
    )


def cosine(squared_norm_a: float, squared_norm_b: float, squared_distance: float) -> float:
    """From squared norms, by the law of cosines."""
    if not (squared_norm_a and squared_norm_b):
        return 0.0
    found = (
        (squared_norm_a + squared_norm_b - squared_distance)
        / (2 * math.sqrt(squared_norm_a * squared_norm_b))
        if squared_distance
        else 1
    )
    return float(max(-1, min(found, 1)))


def squared(values: Floats) -> Doubles:
    return np.square(values, dtype=np.float64)


def line_distances(a: Lines, b: Lines) -> Doubles:
    """‖b − a‖² of each line."""
    difference = b.sketches - a.sketches
    squared_distances: Doubles = np.einsum("ij,ij->i", difference, difference, dtype=np.float64)
    return squared_distances


def changed_lines(
    x: TensorSummary, y: TensorSummary, a: Lines, b: Lines, squared_distances: Doubles
) -> NDArray[np.bool_]:
    """Which lines differ beyond storage rounding."""
    differ: NDArray[np.bool_] = a.hashes != b.hashes
    mostly_equal = 2 * np.count_nonzero(differ) <= len(differ)
    if x.storage == y.storage and (x.storage in FLOAT_BITS or mostly_equal):
        return differ
    # Where most lines came through exactly, the coarser type rounded nothing.
    noise = squared(np.minimum(a.noise, b.noise) if mostly_equal else np.hypot(a.noise, b.noise))
    if not {x.storage, y.storage} <= FLOAT_BITS.keys():
        # A block's step follows its largest value, which may lie in another line.
        noise = np.maximum(noise, noise.mean())
    bound = (LINE_TOLERANCE * _tolerance(x, y)) ** 2 * noise + RESOLUTION**2 * squared(a.norms)
    return differ & (squared_distances > bound)


def measure(a: Fingerprint, b: Fingerprint, links: list[Link], *, disguised: bool) -> list[Measure]:
    """Measure each link. Together, matrices can show a change that each alone hides in rounding."""
    measures = [_measure(a, b, link, disguised) for link in links]
    excess = {
        m.link: math.sqrt(m.squared_distance / m.noise)
        for m in measures
        if m.state == "rounded" and m.squared_distance and m.noise
        for types in [{a.tensors[m.link.a.name].storage, b.tensors[m.link.b.name].storage}]
        if types & PLAIN_TYPES and types <= PLAIN_TYPES.union(FLOAT_BITS)
    }
    if len(excess) < TYPICAL_OF or median(excess.values()) <= TYPICAL_TOLERANCE:
        return measures
    changed = {link for link, ratio in excess.items() if ratio > TYPICAL_TOLERANCE}
    return [replace(m, state="changed") if m.link in changed else m for m in measures]


def _measure(a: Fingerprint, b: Fingerprint, link: Link, disguised: bool) -> Measure:
    x, y = a.tensors[link.a.name], b.tensors[link.b.name]
    if link.is_plain and x.hash == y.hash and link.a.axis == link.b.axis:
        return Measure(link, "equal", x.norm**2, y.norm**2, 0.0, y.rows, 0)
    if x.is_vector:
        return _measure_vectors(a, b, link, disguised)
    if link.basis in ("norms", "rotation") or (disguised and link.basis == "name"):
        return Measure(link, "changed", x.norm**2, y.norm**2, None, y.rows, None)
    return _measure_matrices(a, b, link)


def _measure_matrices(a: Fingerprint, b: Fingerprint, link: Link) -> Measure:
    x, y = a.tensors[link.a.name], b.tensors[link.b.name]
    left, right = link.a.load(a), link.b.load(b)
    views, squared_distances = [(left, right)], line_distances(left, right)
    changed = int(np.count_nonzero(changed_lines(x, y, left, right, squared_distances)))
    squared_distance, cells = float(squared_distances.sum()), BINS * len(left)
    if link.is_plain:
        views.append((link.a.across().load(a), link.b.across().load(b)))
        squared_distance, cells = (
            (squared_distance + float(line_distances(*views[1]).sum())) / 2,
            cells + BINS * len(views[1][0]),
        )
    squared_norm_a, squared_norm_b = (
        float(squared(left.norms).sum()),
        float(squared(right.norms).sum()),
    )

    noise_a, noise_b = float(squared(left.noise).sum()), float(squared(right.noise).sum())
    # The estimate wavers with the number of sums, and with the few values that dominate them.
    confidence_factor = 1 + 4 * math.sqrt(1 / cells + max(x.kurtosis, 1) / x.size)
    floor = RESOLUTION**2 * squared_norm_a
    allowed = (_tolerance(x, y) * confidence_factor) ** 2 * (noise_a + noise_b) + floor
    # A float that was rounded shows all of the coarser type's error, or none of it.
    too_small = (
        4 * min(noise_a, noise_b) + floor
        < squared_distance
        < max(noise_a, noise_b) / 4 / confidence_factor**4
    )
    both_floats = {x.storage, y.storage} <= FLOAT_BITS.keys()

    state: State
    same_lines = bool((left.hashes == right.hashes).all())
    if same_lines and "F64" not in (x.storage, y.storage):
        state, squared_distance = "equal", 0.0
    elif (
        changed
        or squared_distance > allowed
        or (both_floats and (too_small or x.storage == y.storage))
    ):
        state = "changed"
    else:
        state = "requantized" if x.storage == y.storage else "rounded"
    unscaled = (
        _distance_without_scales(*view)
        for view in views
        if squared_distance > SCALED**2 * squared_norm_a / 10
    )
    return Measure(
        link,
        state,
        squared_norm_a,
        squared_norm_b,
        squared_distance,
        len(right),
        changed if "rows" in (link.a.axis, link.b.axis) else None,
        noise_a + noise_b,
        allowed,
        min(
            (squared_distance for squared_distance in unscaled if squared_distance is not None),
            default=None,
        ),
    )


def _tolerance(x: TensorSummary, y: TensorSummary) -> float:
    calibrated = x.storage.startswith(CALIBRATED) or y.storage.startswith(CALIBRATED)
    return CALIBRATED_TOLERANCE if calibrated else TOLERANCE


def _distance_without_scales(a: Lines, b: Lines) -> float | None:
    scales = np.divide(a.norms, b.norms, out=np.ones_like(a.norms), where=b.norms > 0)
    if np.count_nonzero(np.abs(scales - 1) > SCALED) < max(len(a) / 10, MOVED_LINES):
        return None
    after = float(squared(b.sketches * scales[:, None] - a.sketches).sum())
    before = min(float(line_distances(a, b).sum()), float(squared(a.norms).sum()))
    return after if after < SCALE_SHARE * before else None


def _values(model: Fingerprint, piece: Piece) -> Doubles:
    values = model.values(piece.name).astype(np.float64)
    values = values if piece.index is None else values[piece.index]
    return values if piece.signs is None else values * piece.signs


def _measure_vectors(a: Fingerprint, b: Fingerprint, link: Link, disguised: bool) -> Measure:
    x, y = a.tensors[link.a.name], b.tensors[link.b.name]
    left, right = _values(a, link.a), _values(b, link.b)
    errors = np.abs(right - left)
    squared_distance = float(errors @ errors)
    state: State = "changed"
    if squared_distance == 0 and not link.is_plain:
        state = "equal"
    elif x.name != y.name and (
        is_round_trip(left, y.name, right) or is_round_trip(right, x.name, left)
    ):
        state, squared_distance = "equal", 0.0
    elif x.storage == y.storage and x.storage in FLOAT_BITS:
        pass
    elif {x.storage, y.storage} <= FLOAT_BITS.keys():
        _, exponents = np.frexp(np.maximum(np.abs(left), np.abs(right)))
        half_steps = sum(2.0 ** -(SIGNIFICANT_BITS[t.storage] + 1) for t in (x, y))
        if (errors <= np.ldexp(half_steps, exponents) + SMALLEST_STEP).all():
            state = "rounded"
    elif squared_distance <= LINE_TOLERANCE**2 * (x.noise**2 + y.noise**2):
        state = "rounded"
    # Under a disguise, values in another order say nothing of how far the vector moved.
    lined_up = (
        not disguised
        or state != "changed"
        or squared_distance < 0.25 * len(left) * float(left.var())
    )
    squared_norms = float(left @ left), float(right @ right)
    if not lined_up:
        return Measure(link, state, *squared_norms, None, 1, None)
    return Measure(link, state, *squared_norms, squared_distance, 1, int(state == "changed"))
