"""Undo the scales that AWQ and SmoothQuant move between tensors before they round.

Both multiply each input column of a matrix by a scale, and divide by it whatever makes that input:
a norm's gain, or a row of the matrix before. The layer computes what it did. Roles say which
tensors must share a scale; the scale is read from one of them, and the others are held to it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from weightprint.fingerprint.model import Fingerprint
from weightprint.fingerprint.projection import BINS, signs
from weightprint.formats.roles import Role, roles_of
from weightprint.grouping import grouped
from weightprint.lineage import thresholds as th
from weightprint.lineage.match.layers import layer_of
from weightprint.lineage.match.links import Link, swapped
from weightprint.lineage.statistics import Doubles, squared

ATTENTION_READERS = ("q", "k", "v", "qkv")
MLP_READERS = ("gate", "up", "gate_up", "router")
KNOWN = {*ATTENTION_READERS, *MLP_READERS, "o", "down", "norm"}


@dataclass(frozen=True, slots=True)
class Unsmoothed:
    """What is left of a tensor's difference. Squares are shares of its squared norm, as scaled."""

    distance: float
    noise: float
    cells: int
    """How many sums the distance was estimated from. 0 if it is exact."""
    rows: Doubles = field(default_factory=lambda: np.zeros(0))
    """For each row, the error that the scales cannot account for, in units of its rounding."""
    magnified: float = 1
    """How many times larger a share the squared rounding is, once the scales are undone."""


def unsmooth(a: Fingerprint, b: Fingerprint, links: list[Link]) -> dict[Link, Unsmoothed]:
    """The links that took part in a smoothing, whichever side is the quantized one."""
    found: dict[Link, Unsmoothed] = {}
    for original, copy, turned in ((a, b, links), (b, a, swapped(links))):
        if all(tensor.decoder.is_float for tensor in copy.tensors.values()):
            continue
        roles, given = roles_of(original.tensors), dict(zip(turned, links, strict=True))
        for members in grouped(turned, lambda link: layer_of(link.a.name)).values():
            layer = _Layer(original, copy, {link: roles[link.a.name] for link in members})
            if layer.is_understood():
                found |= {given[link]: rest for link, rest in layer.unsmoothed()}
    return found


class _Layer:
    """The links of one layer, with the original as `a` and the quantized copy as `b`."""

    def __init__(self, original: Fingerprint, copy: Fingerprint, roles: dict[Link, Role]) -> None:
        self.original, self.copy, self.roles = original, copy, roles
        self.weights = {link: role for link, role in roles.items() if not role.is_bias}

    def is_understood(self) -> bool:
        """Whether every tensor has a known role. Another might read a scaled channel."""
        return (
            len(set(self.roles.values())) == len(self.roles)
            and all(x.is_plain and r.projection in KNOWN for x, r in self.roles.items())
            and not any(role.is_cross for role in self.roles.values())
            and all(self.original.tensors[x.a.name].decoder.is_float for x in self.roles)
            and not all(self.copy.tensors[x.b.name].decoder.is_float for x in self.roles)
        )

    def unsmoothed(self) -> Iterator[tuple[Link, Unsmoothed]]:
        inputs: dict[Link, Doubles] = {}
        outputs: dict[Link, tuple[Doubles, Doubles]] = {}
        for maker, readers in self._channels():
            scales = self._scales(maker, readers)
            if scales is None or not any(self._shows(scales, link) for link in readers):
                continue
            inputs |= dict.fromkeys(readers, scales)
            error = th.SMOOTHING_ROUNDING * th.LINE_TOLERANCE
            if self.roles[maker].projection == "norm":
                yield maker, self._vector(maker, scales, error)
            else:
                reader = self.copy.tensors[readers[0].b.name]
                outputs[maker] = scales, self._scale_errors(readers[0])
                error = max(error, reader.noise / reader.norm)
            for link, role in self.roles.items():
                if role.is_bias and _place(role) == _place(self.roles[maker]):
                    yield link, self._vector(link, scales, error)
        for link in inputs | outputs:
            yield link, self._matrix(link, inputs.get(link), outputs.get(link))

    def _channels(self) -> Iterator[tuple[Link, list[Link]]]:
        """Each tensor whose outputs can be scaled, with all the matrices that read them."""
        by_place = {_place(role): link for link, role in self.weights.items()}
        # Where attention and the MLP run side by side, one norm may serve both.
        shared = () if ("ffn_norm", None) in by_place else MLP_READERS
        by_norm = {"attn_norm": (*ATTENTION_READERS, *shared), "ffn_norm": MLP_READERS}
        for link, role in self.weights.items():
            if role.part in by_norm:
                projections = by_norm[role.part]
                yield link, [x for x, r in self.weights.items() if r.projection in projections]
            elif role.projection == "v":
                yield link, [x for x, r in self.weights.items() if r.projection == "o"]
            elif role.projection == "up":
                # Only in a gated MLP does no activation stand between `up` and `down`.
                gate, down = (
                    by_place.get((role.part.replace("up", other), role.expert))
                    for other in ("gate", "down")
                )
                yield link, [down] if gate and down else []

    def _scales(self, maker: Link, readers: list[Link]) -> Doubles | None:
        is_norm, tensor = self.roles[maker].projection == "norm", self.copy.tensors[maker.b.name]
        matrices = [self.copy.tensors[link.b.name] for link in readers]
        widths = {0 if matrix.is_vector else matrix.columns for matrix in matrices}
        if is_norm != tensor.is_vector or widths != {tensor.size if is_norm else tensor.rows}:
            return None
        if is_norm:
            above, below = self.original.values(maker.a.name), self.copy.values(maker.b.name)
        else:
            columns = _by_rows(readers[0]).across()
            above, below = columns.b.load(self.copy).norms, columns.a.load(self.original).norms
        scales = np.divide(above, below, out=np.ones(len(above)), where=below != 0, dtype=float)
        return scales if np.isfinite(scales).all() and scales.min() >= 0 < scales.max() else None

    def _scale_errors(self, reader: Link) -> Doubles:
        """The relative error of each scale: rounding can move a column's norm by all its error."""
        norms = _by_rows(reader).across().a.load(self.original).norms
        noise = self.copy.tensors[reader.b.name].noise / np.sqrt(len(norms))
        errors: Doubles = np.divide(noise, norms, out=np.ones(len(norms)), where=norms > 0)
        return errors

    def _shows(self, scales: Doubles, reader: Link) -> bool:
        """Whether undoing the scales brings a reader nearer, as it does not after training."""
        columns = _by_rows(reader).across()
        x, y = columns.a.load(self.original).sketches, columns.b.load(self.copy).sketches
        after = np.square(y - x * scales[:, None]).sum()
        return bool(after < th.SMOOTHED_SHARE * squared(y - x).sum())

    def _vector(self, link: Link, scales: Doubles, error: float) -> Unsmoothed:
        x, y = self.original.values(link.a.name), self.copy.values(link.b.name)
        if len(y) != len(scales):
            return Unsmoothed(1, 0, 0)
        distance = float(np.square(y * scales - x).sum())
        return Unsmoothed(distance / (float(squared(x).sum()) or distance or 1), error**2, 0)

    def _matrix(
        self, link: Link, inputs: Doubles | None, outputs: tuple[Doubles, Doubles] | None
    ) -> Unsmoothed:
        """Compare diag(outputs)·B with A·diag(inputs). The outputs' scales come with errors."""
        rows, columns = _by_rows(link), _by_rows(link).across()
        a, b = rows.load(self.original, self.copy)
        a_columns = columns.a.load(self.original)
        across = np.ones(len(a_columns)) if inputs is None else inputs
        down, doubt = outputs or (np.ones(len(b)), np.zeros(len(b)))
        expected, restored = a_columns.sketches * across[:, None], b.sketches * down[:, None]
        if outputs is None:
            errors = columns.b.load(self.copy).sketches - expected
        else:
            # A line's sketch mixes the other axis's scales. Summed along both axes, each side can
            # be scaled before it is summed, and the two give the same 16 × 16 table.
            errors = _summed(restored) - _summed(expected).T
        norms = b.norms * down
        noise = np.square(b.noise * down) + np.square(th.SMOOTHING_ROUNDING * norms)
        size = float(np.square(a_columns.norms * across).sum()) or 1

        # Of a row, only the range of the scales is known: ‖a·diag(s) − m·a‖ ≤ max|s − m|·‖a‖.
        middle, reach = (across.max() + across.min()) / 2, np.ptp(across) / 2 * a.norms
        by_norm = (np.abs(norms - middle * a.norms) - reach) / th.LINE_TOLERANCE
        by_sketch = np.linalg.norm(restored - middle * a.sketches, axis=1) / th.LINE_TOLERANCE
        unit = np.sqrt(noise.clip(noise.mean() or 1)) + doubt * b.norms
        excess = np.maximum(by_norm, by_sketch - reach) / unit
        distance = float(np.square(errors).sum())
        # The layer multiplies a column that was scaled down, and any error in it, up again.
        whole = float(squared(a.norms).sum()) or 1
        magnified = float(np.mean(across[across > 0] ** -2.0)) * size / whole
        shares = distance / size, float(noise.sum()) / size
        return Unsmoothed(*shares, errors.size, excess, max(magnified, 1))


def _place(role: Role) -> tuple[str, int | None]:
    return role.part, role.expert


def _by_rows(link: Link) -> Link:
    return link if link.b.axis == "rows" else link.across()


def _summed(sketches: Doubles) -> Doubles:
    """The sketches of the bins, as if each were a line."""
    table = np.zeros((BINS, BINS))
    np.add.at(table, np.arange(len(sketches)) % BINS, sketches * signs(len(sketches))[:, None])
    return table
