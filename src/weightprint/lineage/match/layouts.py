"""Link the matrices that two libraries keep in different orders of rows.

A layout is no disguise: it moves no weight that a loader would notice. So one is accepted only
where the names on one side, and not on the other, are those of a library that uses it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from weightprint.fingerprint.model import Fingerprint, TensorSummary
from weightprint.formats.encodings.base import Indices
from weightprint.formats.encodings.transforms import logical_indices
from weightprint.formats.roles import role_of
from weightprint.formats.roles.names import BY_HEAD, ROTARY_PAIRS
from weightprint.grouping import grouped
from weightprint.lineage import thresholds as th
from weightprint.lineage.statistics import agreement, matrices_of

from .links import Link, Matching, Piece, dimensions, swapped, without_strays

FUSED = ("q", "k", "v")
SHIFT_FIRST = ("adaLN_modulation.1.weight",)
SCALE_FIRST = ("norm_out.linear.weight", "norm1_context.linear.weight")
"""A diffusion transformer's last modulation, as its publisher names it and as diffusers does."""

Attention = dict[str, TensorSummary]
"""One layer's matrices, by projection."""


def match_layouts(matching: Matching) -> None:
    """Link like-numbered layers whose rows agree best in another library's order."""
    a, b = matching.a, matching.b
    matching.offer(without_strays([*_links(a, b), *swapped(_links(b, a))]))


def is_laid_out_unevenly(links: Sequence[Link]) -> bool:
    """Whether some layers, or the keys but not the queries, were left in the other order."""
    if not any(link.a.layout or link.b.layout for link in links):
        return False
    layouts: dict[tuple[str, bool, bool], set[str]] = {}
    for link in links:
        x, y = role_of(link.a.name), role_of(link.b.name)
        projections = {x.projection, y.projection}
        if not x.is_bias and ("qkv" in projections or projections <= {"q", "k"}):
            key = x.stack, x.is_cross, "qkv" in projections
            layouts.setdefault(key, set()).add(link.a.layout or link.b.layout)
    return any(len(found) > 1 for found in layouts.values())


def _links(a: Fingerprint, b: Fingerprint) -> Iterator[Link]:
    """The links in which `a` has the other library's layout."""
    for x, y in product(_modulations(a, SHIFT_FIRST), _modulations(b, SCALE_FIRST)):
        if x.columns == y.columns:
            halves = np.roll(np.arange(x.rows), x.columns)
            yield from _best(a, b, [[_link(x, halves, "shift first", y)]])
    if not any(ROTARY_PAIRS.search(name) or BY_HEAD.search(name) for name in a.tensors):
        return
    in_b = _attention(b)
    for layer, stacks in _attention(a).items():
        for ours, theirs in product(stacks, in_b.get(layer, ())):
            # A config describes the language model, not a vision tower beside it.
            is_main = len(stacks) == 1 or not role_of(next(iter(ours.values())).name).stack
            hints = next((m.hints for m in (b, a) if m.hints.heads and is_main), None)
            heads, groups = (hints.heads, hints.kv_heads) if hints else (None, None)
            options = [*_rotary(ours, theirs, heads), *_by_head(ours, theirs, groups)]
            yield from _best(a, b, options)


def _modulations(model: Fingerprint, endings: tuple[str, ...]) -> list[TensorSummary]:
    """The modulation matrices with these endings that give only a shift and a scale."""
    named = (tensor for name, tensor in model.tensors.items() if name.endswith(endings))
    return [tensor for tensor in named if tensor.rows == 2 * tensor.columns][: len(SCALE_FIRST)]


def _attention(model: Fingerprint) -> dict[tuple[int | None, bool], list[Attention]]:
    """For each layer number, the attention of every stack that has such a layer."""
    roles = [(role_of(t.name), t) for t in matrices_of(model)]
    roles = [(role, t) for role, t in roles if role.projection in (*FUSED, "qkv")]
    return {
        layer: [
            {role.projection: tensor for role, tensor in stack}
            for stack in grouped(found, lambda entry: entry[0].stack).values()
        ]
        for layer, found in grouped(roles, lambda e: (e[0].layer, e[0].is_cross)).items()
    }


def _divisors(*sizes: int) -> list[int]:
    common = math.gcd(*sizes)
    return [n for n in range(1, common + 1) if common % n == 0]


def _link(x: TensorSummary, index: Indices, layout: str, y: TensorSummary) -> Link:
    return Link(Piece(x.name, index=index, layout=layout), Piece(y.name), "sketch")


def _rotary(ours: Attention, theirs: Attention, heads: int | None) -> Iterator[list[Link]]:
    """For each possible head size, the links that undo interleaved rotary pairs in Q and K."""
    pairs = [(ours[p], theirs[p]) for p in "qk" if p in ours and p in theirs]
    if len(pairs) < 2 or not all(
        ROTARY_PAIRS.search(x.name)
        and not ROTARY_PAIRS.search(y.name)
        and dimensions(x) == dimensions(y)
        for x, y in pairs
    ):
        return
    yield [Link.whole(x, y, "sketch") for x, y in pairs]  # as in Llama 4
    for size in _divisors(*(x.rows for x, _ in pairs)):
        if size > 2 and size % 2 == 0 and heads in (None, ours["q"].rows // size):
            yield [
                _link(x, _stored((x.rows // size, size // 2, 2, 1)), f"rotary {size}", y)
                for x, y in pairs
            ]


def _stored(row_order: tuple[int, ...]) -> Indices:
    return np.argsort(logical_indices(row_order))


def _by_head(ours: Attention, theirs: Attention, groups: int | None) -> Iterator[list[Link]]:
    """For each possible number of groups, the links that take apart a QKV stored by head."""
    fused = ours.get("qkv")
    parts = [theirs[p] for p in FUSED if p in theirs] or [theirs["qkv"]]
    if not fused or not BY_HEAD.search(fused.name) or BY_HEAD.search(parts[0].name):
        return
    if sum(t.rows for t in parts) != fused.rows or {t.columns for t in parts} != {fused.columns}:
        return
    if len(parts) == len(FUSED):
        splits = [[part.rows for part in parts]]
    elif "qkv" not in theirs:
        return
    else:  # All queries, then all keys, then all values, in one tensor too.
        sizes = (size for size in _divisors(fused.rows) if 3 * size <= fused.rows)
        splits = [[fused.rows - 2 * size, size, size] for size in sizes if size >= th.MIN_LINES]
    for split in splits:
        for count in _divisors(*split):  # One group is plain concatenation, as in ChatGLM.
            if count == 1 or groups in (None, count):
                rows = np.arange(fused.rows).reshape(count, -1)
                cuts = [cut.ravel() for cut in np.split(rows, np.cumsum(split[:2]) // count, 1)]
                cuts = cuts if len(parts) > 1 else [np.concatenate(cuts)]
                layout = f"by head {count}" if count > 1 else ""
                yield [_link(fused, cut, layout, y) for cut, y in zip(cuts, parts, strict=False)]


def _best(a: Fingerprint, b: Fingerprint, options: list[list[Link]]) -> list[Link]:
    """The option that fits best, if it is a layout and beyond chance for each of its matrices."""
    if not options:
        return []
    names = {(link.a.name, link.b.name) for option in options for link in option}
    ours, theirs = {x: a.rows(x) for x, _ in names}, {y: b.rows(y) for _, y in names}
    best: list[Link] = []
    least = 0.0
    for option in options:
        found = []
        for link in option:
            lines = ours[link.a.name]
            lines = lines if link.a.index is None else lines[link.a.index]
            cosine, z = agreement(lines, theirs[link.b.name])
            if z <= th.MATCH_Z or cosine <= least:
                break
            found.append(replace(link, cosine=cosine))
        else:
            best, least = found, min(link.cosine for link in found)
    return best if best and best[0].a.layout else []
