"""What changed between two related models: by tensor, head, row and token."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from weightprint.formats.roles import Role, role_of
from weightprint.lineage import thresholds as th
from weightprint.lineage.match.links import Link
from weightprint.lineage.pair.alignment import Alignment
from weightprint.lineage.pair.distance import Measure, changed_lines, total_drift
from weightprint.lineage.statistics import Doubles, line_distances, squared
from weightprint.results import Pair, RowChange, TensorChange

from .heads import Anatomy, Section
from .shifts import RowCount, tally

TOP_ROWS = 20
LISTED_ROWS = 64


@dataclass(frozen=True, slots=True)
class _Moves:
    """How far each line of a link moved."""

    squared_distances: Doubles
    squared_norms: Doubles
    changed: NDArray[np.bool_]

    @property
    def drifts(self) -> Doubles:
        return line_drifts(self.squared_distances, self.squared_norms)


def line_drifts(squared_distances: Doubles, squared_norms: Doubles) -> Doubles:
    """Each line's drift. A nearly empty line is held against a share of the mean norm instead."""
    floor = th.FAINT_ROW**2 * (squared_norms.mean() or squared_distances.mean() or 1)
    return np.sqrt(squared_distances / np.maximum(squared_norms, floor))


def most_changed(
    rows: list[RowChange], tables: set[str], vocabulary: Sequence[str]
) -> tuple[RowChange, ...]:
    """The top rows by drift. Those of a token table get their tokens."""
    return tuple(
        replace(row, token=vocabulary[row.row])
        if row.tensor in tables and row.row < len(vocabulary)
        else row
        for row in heapq.nlargest(TOP_ROWS, rows, key=lambda row: row.drift)
    )


def with_details(pair: Pair, found: Alignment, shift_threshold: float | None) -> Pair:
    """Fill in the fields that only `compare` gives.

    By default a row counts as shifted
    if its drift exceeds that of all the matrices together.
    """
    matrices = [m for m in found.measures if m.lines > 1 and m.squared_distance is not None]
    if shift_threshold is None:
        shift_threshold = total_drift(matrices) or 0.0
    survey = _Survey(found, shift_threshold)
    tensors = [survey.describe(measure) for measure in found.measures]
    touched = {m.link.b.name for m in found.measures if m.state == "changed"}
    vocabulary = (found.b.tokens() or found.a.tokens()) if survey.top_tokens else ()
    tables = {row.tensor for row in survey.top_tokens}
    return replace(
        pair,
        tensors=tuple(sorted(tensors, key=_place)),
        frozen=tuple(sorted({link.b.name for link in found.links} - touched)),
        top_rows=most_changed(survey.top_rows, tables, vocabulary),
        top_tokens=most_changed(survey.top_tokens, tables, vocabulary),
        diff=tally(survey.counts, [shift_threshold]),
    )


def _place(tensor: TensorChange) -> tuple[str, int, str, str]:
    return tensor.stack, -1 if tensor.layer is None else tensor.layer, tensor.b, tensor.a


class _Survey:
    """Walks the links once, keeping only counts and the most changed rows."""

    def __init__(self, found: Alignment, threshold: float) -> None:
        self.found, self.threshold = found, threshold
        self.anatomy = Anatomy.of(found.b if found.b.hints.heads else found.a)
        self.counts: list[RowCount] = []
        self.top_rows: list[RowChange] = []
        self.top_tokens: list[RowChange] = []

    def describe(self, measure: Measure) -> TensorChange:
        link, role = measure.link, self._role(measure.link)
        change = TensorChange(
            a=link.a.name,
            b=link.b.name,
            drift=measure.drift,
            rows_changed=measure.lines_changed,
            rows=measure.lines,
            stack=role.stack,
            layer=role.layer,
            projection=role.projection,
        )
        if measure.lines == 1 or measure.squared_distance is None:
            return change
        moves = self._moves(measure, link)
        if measure.lines_changed and link.b.axis == "rows":
            change = replace(change, changed_rows=self._note_rows(link, role, moves))

        own_axis = link.b.axis == self.anatomy.axis(role.projection)
        across = moves if own_axis or not link.is_plain else self._moves(measure, link.across())
        count = len(across.changed)
        length = self.found.b.tensors[link.b.name].size // count
        sections = self.anatomy.sections(link.b.name, role.projection, count, length)
        if measure.calibration == "smoothed":  # A head's distance would be mostly the scales'.
            sections = []
        if len(sections) > 1:
            self.counts += [self._count(role, section, across) for section in sections]
        else:
            whole = Section(role.projection, np.arange(len(moves.squared_distances)))
            # The tensor's own estimate, so that a heat map agrees with the table of tensors.
            counted = self._count(role, whole, moves)
            distance, norm = measure.squared_distance, measure.squared_norm_a
            self.counts.append(replace(counted, squared_distance=distance, squared_norm=norm))
        by_head = link.is_plain or (own_axis and link.b.index is None) or role.projection != "o"
        return replace(change, head_drift=tuple(_head_drift(sections, across)) if by_head else ())

    def _role(self, link: Link) -> Role:
        """Layers are numbered as in `b`; the more specific name gives the projection."""
        role, other = role_of(link.b.name), role_of(link.a.name)
        if role.projection == "other" and other.projection != "other":
            return other
        return role if link.b.index is None else replace(role, projection=other.projection)

    def _moves(self, measure: Measure, link: Link) -> _Moves:
        a, b = self.found.a, self.found.b
        left, right = link.a.load(a), link.b.load(b)
        moved = line_distances(left, right)
        if measure.calibration:
            edited = measure.edited_lines if link is measure.link else ()
            changed = np.isin(np.arange(len(moved)), edited)
        else:
            changed = changed_lines((a, b), link, left, right, moved)
        return _Moves(moved * (left.hashes != right.hashes), squared(left.norms), changed)

    def _note_rows(self, link: Link, role: Role, moves: _Moves) -> tuple[int, ...]:
        rows = link.b.positions(self.found.b)[moves.changed]
        drifts = moves.drifts[moves.changed]
        least = self.top_rows[-1].drift if len(self.top_rows) == TOP_ROWS else -1
        is_table = role.projection == "embedding" and len(moves.squared_distances) > LISTED_ROWS
        if is_table or drifts.max() > least:
            top = [
                RowChange(tensor=link.b.name, row=int(rows[i]), drift=float(drifts[i]))
                for i in np.argsort(-drifts, kind="stable")[:TOP_ROWS]
            ]
            self.top_rows = heapq.nlargest(TOP_ROWS, self.top_rows + top, key=lambda row: row.drift)
            if is_table and not self.top_tokens:
                self.top_tokens = top
        return tuple(sorted(rows.tolist())) if len(rows) <= LISTED_ROWS else ()

    def _count(self, role: Role, section: Section, moves: _Moves) -> RowCount:
        lines = section.lines
        shifted = moves.changed[lines] & (moves.drifts[lines] > self.threshold)
        sums = float(moves.squared_distances[lines].sum()), float(moves.squared_norms[lines].sum())
        counts = len(lines), int(np.count_nonzero(shifted))
        return RowCount(role.stack, role.layer, section.projection, *counts, *sums)


def _head_drift(sections: list[Section], moves: _Moves) -> Iterator[float]:
    """In a fused QKV, each query head counts with the key and value head that it reads."""
    heads = sections[0].heads if sections else 0
    if heads and all(section.heads and heads % section.heads == 0 for section in sections):
        moved, sizes = (
            sum(
                np.repeat(values[s.lines].reshape(s.heads, -1).sum(axis=1), heads // s.heads)
                for s in sections
            )
            + np.zeros(heads)
            for values in (moves.squared_distances, moves.squared_norms)
        )
        yield from np.sqrt(moved / np.where(sizes > 0, sizes, 1)).tolist()
