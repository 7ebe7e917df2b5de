"""What was measured of a pair, as plain numbers. The rules read these and `thresholds` alone."""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from weightprint.results import Fork, Side

T = TypeVar("T", covariant=True)


class Ruling(NamedTuple, Generic[T]):
    outcome: T
    rule: str
    """Which rule gave it. `sentences` has the words for each."""


@dataclass(frozen=True, kw_only=True)
class Matches:
    """What the searches found. A tuple of two is for `a`, then `b`."""

    matrices: tuple[int, int]
    """How many are large enough to test."""
    unread: tuple[float, float] = (0, 0)
    """The share of the weights."""
    is_testable: tuple[bool, bool] = (True, True)
    """Whether any of those matrices is learned, and not a computed table."""
    scores: tuple[float, ...] = ()
    """The z-scores of the first few matches between distinct learned matrices."""
    strong: tuple[str, ...] = ()
    """The matrices whose match alone is far beyond chance."""
    linked: int = 0
    """Matrices of `b` with a match of any kind."""
    by_norms: int = 0
    """Distinct matrices whose norms agree, and for which a second signal confirms that."""
    unconfirmed: int = 0
    """Those with no second signal."""
    narrowed: int = 0
    """Matrices of two sizes whose norms agree, in the lines that another matrix gave away."""
    same_values: bool = False
    """Whether both hold the same tensors, under whatever names."""


@dataclass(frozen=True, kw_only=True)
class Differences:
    """How the tensors of two related models differ, by their sketches or value by value."""

    equal: int = 0
    rounded: int = 0
    """They differ by no more than their storage types round."""
    requantized: int = 0
    """They have one quantized type and other values, within its rounding."""
    changed: tuple[str, ...] = ()
    is_reproducible: bool = False
    """Whether other tensors of a requantized type came out equal."""
    is_in_place: bool = True
    """False if weights were added, dropped, swapped, transposed or disguised."""
    is_complete: bool = True
    """False if some weights could not be checked."""
    smallest_visible: float = 0
    """The least drift of a matrix that rounding would not hide."""


@dataclass(frozen=True, kw_only=True)
class OneWayChanges:
    """Changes that cannot be undone, or that nobody undoes."""

    extra_bits: tuple[float, ...] = ()
    """Where tensors were rounded, the float width in `a` less that in `b`. Quantized is 0."""
    rounding_seen: float = 1
    """Their squared distance, as a share of what rounding is expected to give."""
    vocabularies: tuple[int, int] = (0, 0)
    extra_rows_trained: bool = False
    """Whether the larger vocabulary's own rows may be trained ones, which the other model cut."""
    deeper: Side | None = None
    """The only model with layers that the other lacks."""
    repeated_layers: int = 0
    unmatched_layers: int = 0
    silent_layers: int = 0
    """Those of the unmatched that write almost nothing to the residual stream."""
    untrained_layers: bool = False
    """Whether the unmatched layers are as initialised, or were trained with another model."""
    wider: Side | None = None
    """The only model with hidden dimensions, neurons or heads that the other lacks."""
    is_crossed: bool = False
    """Whether each has some that the other lacks, as when both were cut from a third."""
    trained_extras: float = 0
    """The share of its matrices in which those lines look like the others, and not like padding."""
    copied_extras: float = 0
    """The share in which they repeat the others."""
    upcycled: Side | None = None
    """The model whose experts are copies of the other's dense matrices."""
    unit_gains: tuple[int, int] = (0, 0)
    """Under a rotation, how many norm gains of each are all ones."""
    pruned: Side | None = None
    """The side that lacks the other's small weights, and nothing else."""
    only_shrank: Side | None = None
    """The side on which no line has a larger norm, along one axis of each matrix."""
    expected_rises: float = 0
    """How many lines would have by chance, if the other side had been trained from it."""


@dataclass(frozen=True, kw_only=True)
class Training:
    """What the difference between two models shows, taken as the work of an optimizer."""

    fork: Fork | None = None
    rough_fork: Fork | None = None
    """From too few matrices to show a direction, but enough to cast doubt on one."""
    drift: float = 0
    """Of the median changed matrix."""
    similarity: float = 1
