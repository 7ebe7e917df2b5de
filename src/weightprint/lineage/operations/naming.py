"""From the finding of each tensor to the operations that were done to the model."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from weightprint.fingerprint.model import Fingerprint
from weightprint.grouping import grouped
from weightprint.results import OperationType, Side

from . import thresholds as th
from .findings import Finding, Sign

TYPES: dict[Sign, OperationType] = {
    "gridded": "quantized",
    "zeroed": "pruned",
    "lines": "rows-edited",
    "projected": "direction-removed",
    "low-rank": "low-rank",
    "structured": "trained",
}
BESIDE_TRAINING: set[Sign] = {"small", "shrunk", "faint", "smoothed"}
"""Signs that tell nothing alone, and that training leaves."""


@dataclass(frozen=True, slots=True)
class Group:
    """The tensors of one operation."""

    type: OperationType
    sign: Sign
    findings: Sequence[Finding]
    rank: int | None = None
    pattern: str | None = None

    @property
    def upstream(self) -> Side | None:
        sides = {each.upstream for each in self.findings if each.sign == self.sign} - {None}
        return sides.pop() if len(sides) == 1 else None


def name_operations(a: Fingerprint, b: Fingerprint, findings: Sequence[Finding]) -> list[Group]:
    """Group the findings by operation. Quantization comes last."""
    changed = [each for each in findings if each.sign != "rounded"]
    groups = list(_changes(a, b, changed))
    return [*groups, *_storage(a, b, findings, is_all=not groups)]


def _changes(a: Fingerprint, b: Fingerprint, findings: list[Finding]) -> Iterator[Group]:
    is_training = _is_training(findings)
    signs = _signs(a, b, findings, is_training)
    for sign, members in grouped(findings, lambda each: signs[id(each)]).items():
        kind = TYPES.get(sign, "unknown")
        own = [each for each in members if each.sign == sign]
        if sign == "low-rank":
            yield from _by_rank(members)
        elif sign == "zeroed":
            pattern = ", ".join(sorted({each.pattern or "" for each in own}))
            yield Group(kind, sign, members, pattern=pattern)
        elif sign == "projected":
            counts = Counter(each.count for each in own)
            yield Group(kind, sign, members, rank=counts.most_common(1)[0][0])
        else:
            yield Group(kind, sign, members)


def _is_training(findings: list[Finding]) -> bool:
    """Whether most of the changed matrices were trained in full.

    Under coarse rounding only the first few singular values of such a change show, as those of a
    LoRA may. But a LoRA leaves the vectors and the token table as they were, and gives no wide
    matrix a change of full rank.
    """
    inner = [each for each in findings if each.sign not in ("small", "unaligned")]
    inner = [each for each in inner if not each.is_table] or inner
    structured = sum(each.sign == "structured" for each in inner)
    fading = sum(
        each.sign == "low-rank" and not (each.is_clear or each.is_scaled) for each in inner
    )
    faint = sum(each.sign == "faint" for each in inner)
    widest = max((each.width for each in inner), default=0)
    is_no_lora = any(
        each.sign == "small" or each.is_table or (each.sign, each.width) == ("structured", widest)
        for each in findings
    )
    if is_no_lora and structured + fading:
        structured += fading + faint
    return 2 * structured >= max(len(inner), 1)


def _signs(
    a: Fingerprint, b: Fingerprint, findings: list[Finding], is_training: bool
) -> dict[int, Sign]:
    """The sign that each finding counts under, by its `id`, in the light of the others."""
    seen = {each.sign for each in findings}
    ranked = [each for each in findings if each.sign == "low-rank" and not each.is_table]
    is_firm = any(each.is_clear or each.is_scaled or each.share > th.LEAST_SHARE for each in ranked)
    rank = max(each.count for each in ranked) if is_firm else 0
    removals = [each.removal.basis for each in findings if each.removal]
    firm = (each for each in findings if each.is_clear or not is_training)
    modules = {_module(each): each.sign for each in firm if each.sign != "small"}

    def sign_of(each: Finding) -> Sign:
        if each.sign == "small" and b.tensors[each.link.b.name].is_vector:
            shift = _shift(a, b, each)
            within = (u.T @ shift for u in removals if len(u) == len(shift))
            if any(part @ part > th.PARALLEL**2 * (shift @ shift) for part in within):
                return "projected"
            beside = modules.get(_module(each))
            is_sparse = np.mean(shift != 0) < 1 / 2
            if beside == "scaled" or (beside in ("lines", "zeroed") and is_sparse):
                return beside
        if is_training:
            is_part = each.sign in {*BESIDE_TRAINING, "noise"} or not each.is_clear
            if each.sign == "low-rank":
                is_part = each.count > th.FEW_DIRECTIONS or each.gap < th.WIDE_GAP
            return "structured" if is_part else each.sign
        if rank and not each.is_table:
            # A matrix may be too narrow for that rank to count as low.
            is_narrow = each.sign == "structured" and rank > th.FADING_RANK * each.width
            if is_narrow or each.sign == "faint":
                return "low-rank"
        sign = each.sign
        if sign == "low-rank" and each.is_table:
            is_trained = not each.is_clear or ("structured" in seen and each.gap < th.WIDE_GAP)
            return "structured" if is_trained and each.count > rank else sign
        sign = "faint" if sign == "low-rank" and not is_firm else sign
        return "structured" if sign in BESIDE_TRAINING and "structured" in seen else sign

    return {id(each): sign_of(each) for each in findings}


def _module(finding: Finding) -> str:
    return finding.link.b.name.rpartition(".")[0]


def _shift(a: Fingerprint, b: Fingerprint, finding: Finding) -> np.typing.NDArray[np.float32]:
    """The change to a vector."""
    before, after = (
        model.values(piece.name)[slice(None) if piece.index is None else piece.index]
        for model, piece in ((a, finding.link.a), (b, finding.link.b))
    )
    return after - before


def _by_rank(findings: list[Finding]) -> Iterator[Group]:
    """One operation of the usual rank. An exact higher one stands apart: it may hold an edit.

    A small update is lost on the larger weights, and that can add a weak singular value. So a rank
    that ends in a gap counts for more than one that does not.
    """
    own = [each for each in findings if each.sign == "low-rank"]
    exact = Counter(each.count for each in own if each.gap > th.WIDE_GAP)
    usual = max(exact, key=lambda rank: (exact[rank], rank), default=0)
    if 2 * exact[usual] <= len(own):
        clear = [each for each in own if each.is_clear]
        usual = max(each.count for each in (clear if 2 * len(clear) > len(own) else own))

    def rank_of(each: Finding) -> int:
        return max(each.count if each.gap > th.WIDE_GAP else 0, usual)

    for rank, members in sorted(grouped(findings, rank_of).items()):
        yield Group("low-rank", "low-rank", members, rank=rank)


def _storage(
    a: Fingerprint, b: Fingerprint, findings: Sequence[Finding], *, is_all: bool
) -> Iterator[Group]:
    """Quantization. Saving in a coarser float counts only where nothing else was done."""
    stored, floats = [], set()
    sizes: Counter[str] = Counter()
    for each in findings:
        x, y = each.link.tensors(a, b)
        coarser = min((y, x), key=lambda tensor: tensor.decoder.bits)
        is_rounded = each.sign == "rounded"
        if is_all or (not coarser.decoder.is_float and (is_rounded or x.storage != y.storage)):
            stored.append(each)
            sizes[coarser.storage] += coarser.size
            floats |= {coarser.storage} if coarser.decoder.is_float else set()
    types = [storage for storage, _ in sizes.most_common()]
    if stored:
        pattern = ", ".join([storage for storage in types if storage not in floats] or types)
        yield Group("quantized", "rounded", stored, pattern=pattern)
