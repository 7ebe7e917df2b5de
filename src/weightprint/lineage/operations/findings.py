"""What the change to one tensor looks like, taken alone."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from weightprint.fingerprint.model import Fingerprint
from weightprint.formats.encodings.base import Floats
from weightprint.formats.roles import role_of
from weightprint.lineage.match.links import Link
from weightprint.lineage.pair.distance import Measure
from weightprint.results import Side

from .directions import Removal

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
    "smoothed",
    "noise",
    "replaced",
    "unaligned",
]
"""`sentences.UNKNOWN` says what the last eight mean."""
SIDES: tuple[Side, Side] = ("a", "b")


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
    share: float = 0
    """What the singular values above rounding hold of the change."""
    is_scaled: bool = False
    """Whether the rank is what is left without a scale for each line."""
    pattern: str | None = None
    sparse: Side | None = None
    """The side that has the zeros."""
    upstream: Side | None = None
    removal: Removal | None = None

    @property
    def is_table(self) -> bool:
        return is_table(self.link)


def is_table(link: Link) -> bool:
    """Whether its rows stand for tokens or positions, of which training sees only some."""
    return any(role_of(x.name).projection in ("embedding", "head") for x in link.ends)


def line_noise(a: Fingerprint, b: Fingerprint, link: Link) -> tuple[Floats, Floats]:
    """The rounding of both sides together, in the linked lines and in those across them."""
    along, across = (np.hypot(x.a.load(a).noise, x.b.load(b).noise) for x in (link, link.across()))
    return along, across


def from_fingerprints(b: Fingerprint, measure: Measure) -> Finding:
    """The finding for a tensor that is not read: a vector, or a matrix that does not line up."""
    link, distance = measure.link, measure.squared_distance
    if distance is None or not b.tensors[link.b.name].is_vector:
        return Finding(link, "unaligned" if measure.state == "changed" else "rounded")
    sums = measure.squared_norm_a, measure.squared_norm_b, distance
    return Finding(link, "small" if measure.state == "changed" else "rounded", sums)
