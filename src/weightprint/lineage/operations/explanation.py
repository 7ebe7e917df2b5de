"""Put the findings together as an `Explanation`, from either side."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from weightprint.fingerprint.model import Fingerprint
from weightprint.formats.roles import role_of
from weightprint.lineage import thresholds as th
from weightprint.lineage.diff.rows import LISTED_ROWS, TOP_ROWS, line_drifts, most_changed
from weightprint.lineage.match.links import Link, Piece
from weightprint.lineage.pair.alignment import Alignment
from weightprint.lineage.pair.distance import Measure
from weightprint.lineage.pair.moves import are_floats, tolerance_of
from weightprint.lineage.statistics import relative, squared
from weightprint.results import OTHER_SIDE, Explanation, Operation, Pair, RowChange, Side

from . import sentences
from .delta import Delta
from .examination import Examination
from .findings import SIDES, Finding, line_noise
from .naming import Group, name_operations


@dataclass(frozen=True, slots=True)
class Examined:
    """What is kept of a matrix that was read."""

    finding: Finding
    top_rows: dict[Side, list[RowChange]]
    """Of each side, with their drift from the other."""


def examine(a: Fingerprint, b: Fingerprint, measure: Measure, delta: Delta | None) -> Examined:
    link = measure.link
    finding = Examination(a, b, measure, delta).finding() if delta else Finding(link, "unaligned")
    if delta is None or finding.sign == "rounded":
        return Examined(finding, {"a": [], "b": []})
    return Examined(finding, {side: _top_rows((a, b), measure, delta, side) for side in SIDES})


def _top_rows(
    models: tuple[Fingerprint, Fingerprint], measure: Measure, delta: Delta, side: Side
) -> list[RowChange]:
    """Drift is as in `compare`. Rows that differ by no more than rounding are left out."""
    link = measure.link
    piece: Piece = getattr(link, side)
    axis = int(piece.axis != "rows")
    moved, sizes = delta.lines[axis].moved, getattr(delta.lines[axis], OTHER_SIDE[side])
    drifts = line_drifts(moved, sizes)
    x, y = link.tensors(*models)
    if measure.calibration:
        drifts *= np.isin(np.arange(len(moved)), () if axis else measure.edited_lines)
    elif x.storage != y.storage and 2 * np.count_nonzero(moved) > len(moved):
        noise = squared(line_noise(*models, link)[axis])
        noise = noise if are_floats(x, y) else noise.clip(noise.mean())
        bound = th.LINE_TOLERANCE * tolerance_of(x, y)
        drifts[moved <= bound**2 * noise] = 0
    rows = np.arange(len(moved)) if axis else piece.positions(models[SIDES.index(side)])
    return [
        RowChange(tensor=piece.name, row=int(rows[place]), drift=float(drifts[place]))
        for place in np.argsort(-drifts, kind="stable")[:TOP_ROWS]
        if drifts[place]
    ]


class Account:
    """Everything that was found of a pair."""

    def __init__(
        self,
        aligned: Alignment,
        pair: Pair,
        read: Sequence[Examined],
        others: Sequence[Finding],
        unread: Sequence[Link],
    ) -> None:
        self.models, self.pair = (aligned.a, aligned.b), pair
        self.read, self.unread = read, unread
        self.evidence = tuple(sentences.scope(pair, aligned, len(read), len(unread)))
        self.names: dict[Side, str] = {"a": pair.a, "b": pair.b}
        self.groups = name_operations(*self.models, [*(each.finding for each in read), *others])

    def towards(self, side: Side) -> Explanation:
        """The explanation with this side as `b`."""
        tables = {
            piece.name
            for piece in (getattr(each.finding.link, side) for each in self.read)
            if self._is_token_table(piece.name, side)
        }
        rows = [row for each in self.read for row in each.top_rows[side]]
        own, other = self.models[:: 1 if side == "a" else -1]
        vocabulary = (own.tokens() or other.tokens()) if tables else ()
        first = min(tables, default=None)
        tokens = [row for row in rows if row.tensor == first]
        return Explanation(
            a=self.names[OTHER_SIDE[side]],
            b=self.names[side],
            operations=tuple(self._operation(group, side) for group in self.groups),
            top_rows=most_changed(rows, tables, vocabulary),
            top_tokens=most_changed(tokens, tables, vocabulary),
            upstream=_seen_from(self._upstream(), side),
            unread=_names(self.unread, side),
            evidence=self.evidence,
        )

    def _is_token_table(self, name: str, side: Side) -> bool:
        rows = self.models[SIDES.index(side)].tensors[name].rows
        return role_of(name).projection == "embedding" and rows > LISTED_ROWS

    def _operation(self, group: Group, side: Side) -> Operation:
        sums = np.sum([each.sums for each in group.findings if each.sums] or [(0, 0, 1)], axis=0)
        return Operation(
            type=group.type,
            tensors=_names([each.link for each in group.findings], side),
            rank=group.rank,
            pattern=group.pattern,
            drift=relative(float(sums[2]), float(sums[SIDES.index(OTHER_SIDE[side])])),
            upstream=_seen_from(group.upstream, side),
            evidence=sentences.evidence(group, self.names),
        )

    def _upstream(self) -> Side | None:
        """The upstream side that every operation shows, or else the pair's unless one disagrees.

        The pair's direction assumes that the change is independent of the weights, or is rounding.
        Where that is in doubt, an operation must confirm it.
        """
        shown = {group.upstream for group in self.groups}
        if len(shown) == 1 and None not in shown:
            return shown.pop()
        signs = {group.sign for group in self.groups} - {"rounded"}
        is_doubtful = (
            signs & {"projected", "scaled"}
            or any(each.finding.is_scaled for each in self.read)
            or (signs and self.pair.kind == "quantized")
        )
        expected = {self.pair.upstream}
        is_agreed = shown - {None} == expected if is_doubtful else shown - {None} <= expected
        return self.pair.upstream if is_agreed else None


def _names(links: Sequence[Link], side: Side) -> tuple[str, ...]:
    return tuple(sorted({getattr(link, side).name for link in links}))


def _seen_from(upstream: Side | None, side: Side) -> Side | None:
    return OTHER_SIDE[upstream] if upstream and side == "a" else upstream
