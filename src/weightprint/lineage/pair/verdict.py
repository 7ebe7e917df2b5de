"""Weigh the matches: related or not, and if so, identical, quantized or modified."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

import numpy as np

from weightprint.errors import first_few
from weightprint.fingerprint.model import Fingerprint
from weightprint.lineage.match.links import Link, Matching
from weightprint.lineage.pair.alignment import SEVERAL, Alignment
from weightprint.lineage.pair.distance import State, relative
from weightprint.lineage.statistics import MATCH_Z, agreement, is_learned, matrices_of
from weightprint.results import Kind, Verdict

LONE_Z = 12.0
"""One or two matches cast doubt on `unrelated` only when far beyond what strangers reach."""
PROFILE_QUORUM = (4, 12)
PROFILE_SHARE = 0.25
"""Norms must agree in this share of the matrices, within these bounds. Token and position tables
have like norms in strangers, and a model has up to three of those."""
LONE_PROFILE = 0.95
"""The token norms of strangers that were trained on the same data reach 0.8."""
UNREAD_LIMIT = 0.5
"""With more of a model unread than read, finding nothing shows nothing."""
COARSEST_FLOAT_STEP = 2**-8
"""BF16's: what could hide where only vectors were rounded."""


def unread_share(model: Fingerprint) -> float:
    unread = sum(tensor.unread_values for tensor in model.skipped)
    return unread / max(unread + sum(tensor.size for tensor in model.tensors.values()), 1)


def judge_kinship(matching: Matching, names: tuple[str, str]) -> tuple[Verdict, str]:
    """The verdict, and the sentence that says why."""
    a, b = matching.a, matching.b
    counts = [len(matrices_of(model)) for model in (a, b)]
    whole = max(unread_share(a), unread_share(b)) <= UNREAD_LIMIT
    proofs = list(islice(_proofs(matching), SEVERAL))
    by_sketch = [link for link in matching.links if link.basis == "sketch"]
    by_norms = len({a.tensors[x.a.name].hash for x in matching.links if x.basis != "sketch"})

    quorum = np.clip(PROFILE_SHARE * min(counts), *PROFILE_QUORUM)
    if by_norms >= quorum:
        return "related", (
            f"{len(matching.links)} of {min(counts)} matrices match under a disguise, "
            f"{by_norms} of them by their norms."
        )
    if len(proofs) == SEVERAL or (whole and 2 * len(proofs) > max(counts)):
        linked = len({link.b.name for link in matching.links})
        return "related", (
            f"{linked} of the {counts[1]} matrices of {names[1]} match by content "
            f"(z = {min(z for _, z in proofs):.0f} or more in those checked; "
            f"chance stays under {MATCH_Z:.0f})."
        )
    if a.tensors and _hashes(a) == _hashes(b) and not unread_share(a) + unread_share(b):
        return "related", "Both hold the same values."
    lone = [link.b.name for link, z in proofs if z > LONE_Z]
    lone += [x.b.name for x in matching.links if x.basis != "sketch" and x.cosine > LONE_PROFILE]
    if lone:
        return "inconclusive", f"Only {first_few(lone)} matched: too little to call them related."
    if (alike := by_norms + len({link.b.name for link in matching.unconfirmed})) >= quorum:
        return "inconclusive", (
            f"The norms of {alike} matrices agree line by line, but no values do. "
            "That is a heavy disguise, or a model made to look related."
        )
    for model, name in zip((a, b), names, strict=True):
        if (unread := unread_share(model)) > UNREAD_LIMIT:
            return "inconclusive", f"No match, but {unread:.0%} of {name} could not be read."
        if not any(is_learned(model, t) for t in matrices_of(model)):
            return "inconclusive", f"{name} has no learned matrix large enough to test."
    reason = (
        f"No learned matrix matches, of {counts[0]} in {names[0]} and {counts[1]} in {names[1]}."
    )
    if by_sketch:
        reason += f" {len(by_sketch)} constant or computed tables agree, which shows nothing."
    return "unrelated", reason


def _hashes(model: Fingerprint) -> Counter[str]:
    return Counter(tensor.hash for tensor in model.tensors.values())


def _proofs(matching: Matching) -> Iterator[tuple[Link, float]]:
    """Matches of distinct learned matrices, with their scores."""
    a, b = matching.a, matching.b
    seen: set[str] = set()
    for link in sorted(matching.links, key=lambda link: -link.cosine):
        x, y = a.tensors[link.a.name], b.tensors[link.b.name]
        if link.basis == "sketch" and not seen & {x.hash, y.hash}:
            z = agreement(link.a.load(a), link.b.load(b)).z
            if z > MATCH_Z and is_learned(a, x) and is_learned(b, y):
                seen |= {x.hash, y.hash}
                yield link, z


def judge_kind(found: Alignment) -> tuple[Kind | None, str]:
    """The kind of a related pair, and the sentence that says why."""
    states = Counter(measure.state for measure in found.measures)
    total = len(found.measures)
    unread = unread_share(found.a) + unread_share(found.b) > 0
    changed = [m.link.b.name for m in found.measures if m.state == "changed"]
    if changed:
        which = f": {first_few(changed)}" if len(changed) <= SEVERAL else ""
        return "modified", f"{len(changed)} of {total} tensors differ beyond rounding{which}."
    reshaped = set(found.changes) - {"renamed"}
    if reshaped or found.is_rearranged or (not unread and min(found.coverage) < 1):
        return "modified", "The shared weights are unchanged, but not all are shared or in place."
    if states["requantized"]:
        # A quantizer that reproduced some matrices exactly would have reproduced the others.
        if _types(found, "equal") & _types(found, "requantized"):
            return (
                "modified",
                f"{states['requantized']} tensors differ; others of their type do not.",
            )
        return None, (
            f"{states['requantized']} tensors have one quantized type but other values. "
            "Another quantizer and a small change look alike; compare with the unquantized model."
        )
    if unread:
        return None, "What was read agrees, but some weights went unread."
    if not states["rounded"]:
        return "identical", f"All {total} tensors hold the same values."
    return "quantized", (
        f"{states['rounded']} tensors differ by no more than their storage rounds, and "
        f"{states['equal']} not at all. A change of less than {smallest_visible(found):.2%} to a "
        "matrix could hide in that; `verify --exact` checks every value."
    )


def _types(found: Alignment, state: State) -> set[str]:
    return {found.b.tensors[m.link.b.name].storage for m in found.measures if m.state == state}


def smallest_visible(found: Alignment) -> float:
    """The drift that would have pushed any one matrix beyond its rounding."""
    margins = (
        relative(m.allowed - (m.squared_distance or 0), m.squared_norm_a)
        for m in found.measures
        if m.allowed
    )
    return max((margin for margin in margins if margin), default=COARSEST_FLOAT_STEP)
