"""Compare two bgz7 files by L1 distance. That gives a verdict, but no kind or direction."""

import math
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from urllib.parse import urlsplit

import numpy as np
from numpy.typing import NDArray

from weightprint.base17.bgz7 import Record, read_records, read_rows
from weightprint.errors import UsageError
from weightprint.formats.roles import role_of
from weightprint.lineage import thresholds as th
from weightprint.lineage.diff.shifts import RowCount, sums_by_rows, tally
from weightprint.lineage.evidence import Matches
from weightprint.lineage.rules import judge_kinship
from weightprint.results import Pair, TensorChange, Verdict
from weightprint.settings import Settings
from weightprint.sources.base import File, Source
from weightprint.sources.credentials import Credentials
from weightprint.sources.resolve import open_source
from weightprint.sources.spec import public_form, scheme_of

BLOCK_ROWS = 1 << 15
TELLING_Z = 2 * th.MATCH_Z
"""A record that scores less even against itself is too faint to rule anything out."""
LIMITS = (
    "Base17 keeps 17 rounded means a row and skips norms, so it cannot tell identical, quantized "
    "and modified apart, or give a direction. Compare the checkpoints for that.",
    "Drift here is the L1 distance over A's L1 norm. Both files must have the same stride. "
    "Base17 does not see through reordered rows or layers.",
)

Rows = NDArray[np.float64]


@dataclass(slots=True)
class _RecordPair:
    """Sums over the rows of two records that hold the same tensor."""

    a: Record
    b: Record
    distance: float = 0.0
    """The L1 distance."""
    size: float = 0.0
    """The L1 norm of `a`."""
    rows_changed: int = 0
    product: float = 0.0
    squared_norm_a: float = 0.0
    squared_norm_b: float = 0.0
    agreement: float = 0.0
    variance: float = 0.0
    filled_a: int = 0
    """How many bins have a sign, and so take part in the sign test."""
    filled_b: int = 0

    def add(self, a: Rows, b: Rows) -> None:
        distances = np.abs(b - a).sum(axis=1)
        self.distance += float(distances.sum())
        self.size += float(np.abs(a).sum())
        self.rows_changed += int(np.count_nonzero(distances))
        self.product += float(np.vdot(a, b))
        self.squared_norm_a += float(np.vdot(a, a))
        self.squared_norm_b += float(np.vdot(b, b))
        signs_a, signs_b = _signs(a), _signs(b)
        votes = (signs_a - signs_a.mean(axis=0)) * (signs_b - signs_b.mean(axis=0))
        self.agreement += float(votes.sum())
        self.variance += float(np.vdot(votes, votes))
        self.filled_a += int(np.count_nonzero(signs_a))
        self.filled_b += int(np.count_nonzero(signs_b))

    @property
    def drift(self) -> float | None:
        if not self.size:
            return None if self.distance else 0.0
        return self.distance / self.size

    @property
    def z(self) -> float:
        """Of a sign test: Σv / √Σv², where v is the product of the two sides' centred signs."""
        return self.agreement / math.sqrt(self.variance or 1)

    @property
    def is_telling(self) -> bool:
        return min(self.filled_a, self.filled_b) > TELLING_Z**2


def are_bgz7(a: str, b: str) -> bool:
    """Whether two MODEL arguments are bgz7 files. One alone cannot be compared with anything."""
    paths = (urlsplit(spec).path if scheme_of(spec) else spec for spec in (a, b))
    first, second = (path.lower().endswith(".bgz7") for path in paths)
    if first != second:
        raise UsageError(
            f"{public_form(a if first else b)} can be compared only with another bgz7 file. "
            "Make one with: weightprint bgz7 SOURCE OUT"
        )
    return first


async def compare_bgz7(
    a: str,
    b: str,
    credentials: Credentials | None,
    settings: Settings | None,
    shift_threshold: float | None,
) -> Pair:
    """Compare two bgz7 files in two passes of bounded memory.

    The first measures the drift, and the second counts the rows that moved by more.
    """
    async with AsyncExitStack() as stack:
        sources = (open_source(spec, credentials, settings=settings) for spec in (a, b))
        files = [await _selected(await stack.enter_async_context(source)) for source in sources]
        records = [await read_records(file) for file in files]
        matches = _paired(*records)
        for match in matches:
            async for left, right in _blocks(files, match):
                match.add(left, right)
        size = sum(match.size for match in matches)
        drift = sum(match.distance for match in matches) / size if size else None
        threshold = (drift or 0.0) if shift_threshold is None else shift_threshold
        counts = [await _count_shifted(files, match, threshold) for match in matches]

    coverage = (
        _share([m.a for m in matches], records[0]),
        _share([m.b for m in matches], records[1]),
    )
    verdict, reason = _judge(matches, coverage)
    in_a, in_b = {match.a for match in matches}, {match.b for match in matches}
    return Pair(
        a=public_form(a),
        b=public_form(b),
        verdict=verdict,
        similarity=_cosine(matches),
        drift=drift,
        evidence=(reason, *LIMITS),
        added=tuple(record.name for record in records[1] if record not in in_b),
        removed=tuple(record.name for record in records[0] if record not in in_a),
        coverage=coverage,
        tensors=tuple(map(_change, matches)),
        frozen=tuple(match.b.name for match in matches if not match.distance),
        diff=tally(counts, [threshold]),
    )


async def _selected(source: Source) -> File:
    if source.selected is None:
        raise UsageError(f"{source.location} is a folder. Name one of the bgz7 files in it.")
    return await source.open(source.selected)


def _paired(left: Sequence[Record], right: Sequence[Record]) -> list[_RecordPair]:
    """Records of one shape with the same name, or else the same role, as in a GGUF copy."""
    roles = Counter(role_of(record.name) for record in right)
    by_role = {role: r for r in right if roles[role := role_of(r.name)] == 1}
    unpaired = {record.name: record for record in right}
    named = {record.name: unpaired.pop(record.name, None) for record in left}
    matches = []
    for record in left:
        other, alike = named[record.name], by_role.get(role_of(record.name))
        if other is None and alike is not None:
            other = unpaired.pop(alike.name, None)
        if other and (other.rows, other.columns) == (record.rows, record.columns):
            matches.append(_RecordPair(record, other))
    return matches


async def _blocks(files: Sequence[File], match: _RecordPair) -> AsyncIterator[tuple[Rows, Rows]]:
    for start in range(0, match.a.rows, BLOCK_ROWS):
        stop = min(start + BLOCK_ROWS, match.a.rows)
        left = await read_rows(files[0], match.a, start, stop)
        right = await read_rows(files[1], match.b, start, stop)
        yield left.astype(np.float64), right.astype(np.float64)


def _signs(rows: Rows) -> Rows:
    """The sign of each bin after one step of median polish, by row and then by bin.

    Unrelated models may share what a whole row or a whole bin has in common.
    """
    rows = rows - np.median(rows, axis=1, keepdims=True)
    return np.sign(rows - np.median(rows, axis=0))


async def _count_shifted(files: Sequence[File], match: _RecordPair, threshold: float) -> RowCount:
    """Count the rows that moved by over `threshold` times the record's mean L1 norm of a row.

    A row's own norm will not do, since its bins may all round to 0.
    """
    shifted = 0
    async for left, right in _blocks(files, match):
        distances = np.abs(right - left).sum(axis=1)
        shifted += int(np.count_nonzero(distances > threshold * match.size / match.a.rows))
    role, rows = role_of(match.b.name), match.b.rows
    sums = sums_by_rows(match.drift, rows)
    return RowCount(role.stack, role.layer, role.projection, rows, shifted, *sums)


def _judge(matches: Sequence[_RecordPair], coverage: tuple[float, float]) -> tuple[Verdict, str]:
    agreeing = {match.b.name: match.z for match in matches if match.z > th.MATCH_Z}
    telling = sum(match.is_telling for match in matches)
    found = Matches(
        matrices=(len(matches), len(matches)),
        # A file may be one shard. Unpaired records can hide a match, but do not weaken one.
        unread=(0, 0) if agreeing else (1 - coverage[0], 1 - coverage[1]),
        is_testable=(telling >= th.SEVERAL, telling >= th.SEVERAL),
        scores=tuple(agreeing.values()),
        strong=tuple(agreeing),
    )
    equal = (
        " Every paired row is equal." if agreeing and not any(m.distance for m in matches) else ""
    )
    return judge_kinship(found).outcome, (
        f"{len(matches)} records could be paired by name or role and by shape; {telling} of them "
        f"hold enough to tell by, and {len(agreeing)} agree beyond chance.{equal}"
    )


def _share(paired: Sequence[Record], records: Sequence[Record]) -> float:
    part, whole = (sum(r.rows * r.columns for r in some) for some in (paired, records))
    return part / whole if whole else 0.0


def _cosine(matches: Sequence[_RecordPair]) -> float | None:
    squared_norm = sum(m.squared_norm_a for m in matches) * sum(m.squared_norm_b for m in matches)
    return sum(m.product for m in matches) / math.sqrt(squared_norm) if squared_norm else None


def _change(match: _RecordPair) -> TensorChange:
    role = role_of(match.b.name)
    return TensorChange(
        a=match.a.name,
        b=match.b.name,
        drift=match.drift,
        rows_changed=match.rows_changed,
        rows=match.b.rows,
        stack=role.stack,
        layer=role.layer,
        projection=role.projection,
    )
