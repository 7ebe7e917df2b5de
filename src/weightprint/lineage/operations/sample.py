"""Which of the changed matrices to read, when there are too many to read them all."""

from collections.abc import Sequence

from weightprint.fingerprint.model import Fingerprint
from weightprint.formats.roles import role_of
from weightprint.grouping import grouped
from weightprint.lineage.match.links import even_order
from weightprint.lineage.pair.distance import Measure
from weightprint.results import Pair

from . import thresholds as th
from .findings import is_table

SAMPLED_VALUES = 1 << 28
"""Of each model: half a gigabyte of BF16, and some seconds."""


def choose(b: Fingerprint, measures: Sequence[Measure], pair: Pair) -> list[Measure]:
    """The token tables and the most changed matrix of each role, whatever their size.

    Then, up to `SAMPLED_VALUES` more: those with few changed rows or with the most changed rows,
    and a sample of each role from all depths.
    """
    pointed = {row.tensor for row in pair.top_rows}
    turns: list[tuple[int, Measure]] = []

    def role(measure: Measure) -> tuple[str, str, str]:
        found = role_of(measure.link.b.name)
        return found.stack, found.projection, measure.state

    for peers in grouped(measures, role).values():
        furthest = max(peers, key=lambda measure: measure.drift or 0)
        for turn, place in enumerate(even_order(len(peers)), 2):
            measure = peers[place]
            is_sparse = 0 < (measure.lines_changed or 0) <= th.FEW_LINES * measure.lines
            if measure is furthest or is_table(measure.link):
                turns.append((0, measure))
            else:
                turns.append((1 if is_sparse or measure.link.b.name in pointed else turn, measure))
    chosen, room = set(), SAMPLED_VALUES
    for turn, measure in sorted(turns, key=lambda entry: entry[0]):
        if (cost := b.tensors[measure.link.b.name].size if turn else 0) <= room:
            room -= cost
            chosen.add(measure.link)
    return [measure for measure in measures if measure.link in chosen]
