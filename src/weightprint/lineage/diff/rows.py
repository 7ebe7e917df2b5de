"""What changed between two related models: by tensor, head, row and token."""

import heapq
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from weightprint.formats.roles import Role, role_of
from weightprint.lineage import thresholds as th
from weightprint.lineage.match.links import Link
from weightprint.lineage.pair.alignment import Alignment
from weightprint.lineage.pair.distance import Measure, total_drift
from weightprint.lineage.pair.moves import Moves
from weightprint.lineage.statistics import Doubles, squared
from weightprint.results import Pair, RowChange, TensorChange

from .heads import Anatomy, Section
from .shifts import RowCount, tally

TOP_ROWS = 20
LISTED_ROWS = 64


def line_drifts(squared_distances: Doubles, squared_norms: Doubles) -> Doubles:
    """Each line's drift. A nearly empty line is held against a share of the mean norm instead."""
    floor = _floor(np.array(squared_norms.mean()), np.array(squared_distances.mean()))
    return np.sqrt(squared_distances / np.maximum(squared_norms, floor))


def _floor(mean_norm: Doubles, mean_distance: Doubles) -> Doubles:
    typical = np.where(mean_norm > 0, mean_norm, np.where(mean_distance > 0, mean_distance, 1))
    return th.FAINT_ROW**2 * typical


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

    By default a row counts as shifted if its drift exceeds that of all the matrices together.
    """
    matrices = [m for m in found.measures if _has_lines(m)]
    if shift_threshold is None:
        shift_threshold = total_drift(matrices) or 0.0
    survey = _Survey(found)
    tensors = [survey.summary(m) for m in found.measures if not _has_lines(m)]
    by_link = {m.link: m for m in matrices}
    for moves, links in found.moves.of(by_link):
        measures = [by_link[link] for link in links]
        batch = _Batch(moves, measures, shift_threshold)
        tensors += [survey.describe(measure, batch) for measure in measures]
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


def _has_lines(measure: Measure) -> bool:
    return measure.lines > 1 and measure.squared_distance is not None


def _place(tensor: TensorChange) -> tuple[str, int, str, str]:
    return tensor.stack, -1 if tensor.layer is None else tensor.layer, tensor.b, tensor.a


class _Batch:
    """What the survey needs of each line of some moves, and of each run."""

    def __init__(self, moves: Moves, measures: list[Measure], threshold: float) -> None:
        self.moves, self.changed = moves, moves.changed.copy()
        for measure in (measure for measure in measures if measure.calibration):
            runs = [self.changed[moves.lines(run)] for run in moves.runs[measure.link]]
            for changed in runs:
                changed[:] = False
            runs[0][list(measure.edited_lines)] = True
        self.squared_distances = moves.squared_distances * moves.differ
        self.squared_norms = squared(moves.norms[0])
        distances, norms = (
            moves.by_run(each) / moves.counts
            for each in (self.squared_distances, self.squared_norms)
        )
        floors = _floor(norms, distances).repeat(moves.counts)
        self.drifts = np.sqrt(self.squared_distances / np.maximum(self.squared_norms, floors))
        self.shifted = self.changed & (self.drifts > threshold)
        self.shifted_in: list[int] = moves.by_run(self.shifted).tolist()
        self.most_drift: list[float] = moves.by_run(self.drifts * self.changed, np.maximum).tolist()


class _Survey:
    """Walks the links once, keeping only counts and the most changed rows."""

    def __init__(self, found: Alignment) -> None:
        self.found = found
        self.anatomy = Anatomy.of(found.b if found.b.hints.heads else found.a)
        self.counts: list[RowCount] = []
        self.top_rows: list[RowChange] = []
        self.top_tokens: list[RowChange] = []

    def summary(
        self, measure: Measure, rows: tuple[int, ...] = (), heads: tuple[float, ...] = ()
    ) -> TensorChange:
        role = self._role(measure.link)
        return TensorChange(
            a=measure.link.a.name,
            b=measure.link.b.name,
            drift=measure.drift,
            rows_changed=measure.lines_changed,
            rows=measure.lines,
            changed_rows=rows,
            stack=role.stack,
            layer=role.layer,
            projection=role.projection,
            head_drift=heads,
        )

    def describe(self, measure: Measure, batch: _Batch) -> TensorChange:
        link, role = measure.link, self._role(measure.link)
        runs = batch.moves.runs[link]
        is_listed = measure.lines_changed and link.b.axis == "rows"
        rows = self._note_rows(measure, role, batch) if is_listed else ()

        own_axis = link.b.axis == self.anatomy.axis(role.projection)
        run = runs[0] if own_axis else runs[-1]
        count = batch.moves.counts[run]
        length = self.found.b.tensors[link.b.name].size // count
        sections = self.anatomy.sections(link.b.name, role.projection, count, length)
        if measure.calibration == "smoothed":  # A head's distance would be mostly the scales'.
            sections = []
        if len(sections) > 1:
            self.counts += [_count(role, section, batch, run) for section in sections]
        else:
            # The tensor's own estimate, so that a heat map agrees with the table of tensors.
            sums = measure.squared_distance or 0.0, measure.squared_norm_a
            counts = measure.lines, batch.shifted_in[runs[0]]
            self.counts.append(RowCount(role.stack, role.layer, role.projection, *counts, *sums))
        by_head = link.is_plain or (own_axis and link.b.index is None) or role.projection != "o"
        return self.summary(measure, rows, _head_drift(sections, batch, run) if by_head else ())

    def _role(self, link: Link) -> Role:
        """Layers are numbered as in `b`; the more specific name gives the projection."""
        role, other = role_of(link.b.name), role_of(link.a.name)
        if role.projection == "other" and other.projection != "other":
            return other
        return role if link.b.index is None else replace(role, projection=other.projection)

    def _note_rows(self, measure: Measure, role: Role, batch: _Batch) -> tuple[int, ...]:
        link, run = measure.link, batch.moves.runs[measure.link][0]
        least = self.top_rows[-1].drift if len(self.top_rows) == TOP_ROWS else -1
        is_table = role.projection == "embedding" and measure.lines > LISTED_ROWS
        is_top = is_table or batch.most_drift[run] > least
        if not is_top and (measure.lines_changed or 0) > LISTED_ROWS:
            return ()
        lines = batch.moves.lines(run)
        rows = link.b.positions(self.found.b)[batch.changed[lines]]
        if is_top:
            drifts = batch.drifts[lines][batch.changed[lines]]
            top = [
                RowChange(tensor=link.b.name, row=int(rows[i]), drift=float(drifts[i]))
                for i in np.argsort(-drifts, kind="stable")[:TOP_ROWS]
            ]
            self.top_rows = heapq.nlargest(TOP_ROWS, self.top_rows + top, key=lambda row: row.drift)
            if is_table and not self.top_tokens:
                self.top_tokens = top
        return tuple(sorted(rows.tolist())) if len(rows) <= LISTED_ROWS else ()


def _count(role: Role, section: Section, batch: _Batch, run: int) -> RowCount:
    lines = batch.moves.lines(run).start + section.lines
    sums = float(batch.squared_distances[lines].sum()), float(batch.squared_norms[lines].sum())
    counts = len(lines), int(np.count_nonzero(batch.shifted[lines]))
    return RowCount(role.stack, role.layer, section.projection, *counts, *sums)


def _head_drift(sections: list[Section], batch: _Batch, run: int) -> tuple[float, ...]:
    """In a fused QKV, each query head counts with the key and value head that it reads."""
    heads = sections[0].heads if sections else 0
    if not (heads and all(section.heads and heads % section.heads == 0 for section in sections)):
        return ()
    lines = batch.moves.lines(run)
    moved, sizes = np.zeros((2, heads))
    for s in sections:
        for total, values in ((moved, batch.squared_distances), (sizes, batch.squared_norms)):
            by_head = values[lines][s.lines].reshape(s.heads, -1).sum(axis=1)
            total += by_head.repeat(heads // s.heads)
    return tuple(np.sqrt(moved / np.where(sizes > 0, sizes, 1)).tolist())
