"""Gather the facts that the verdict and the kind rest on."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

from weightprint.fingerprint.model import Fingerprint
from weightprint.grouping import grouped
from weightprint.lineage import thresholds as th
from weightprint.lineage.evidence import Differences, Matches
from weightprint.lineage.match.links import Link, Matching
from weightprint.lineage.match.narrowed import is_narrowed_by_norms
from weightprint.lineage.statistics import (
    agreement,
    is_learned,
    matrices_of,
    relative,
    unread_share,
)

from .alignment import Alignment

COARSEST_FLOAT_STEP = 2**-8
"""The largest relative error of a cast to BF16, the coarsest of the 16-bit floats.

It is given as the smallest visible change when no matrix has a margin of its own to give: when
every matrix is equal, and only vectors were rounded.
"""


def count_matches(matching: Matching) -> Matches:
    a, b = matching.a, matching.b
    proofs = list(islice(_proofs(matching), th.SEVERAL))
    by_norms = [link for link in matching.links if link.basis != "sketch"]
    strong = [link for link, z in proofs if z > th.LONE_Z]
    strong += [link for link in by_norms if link.cosine > th.LONE_PROFILE]
    in_a, in_b = (
        bool(proofs) or any(is_learned(x, t.name) for t in matrices_of(x)) for x in (a, b)
    )
    return Matches(
        matrices=(len(matrices_of(a)), len(matrices_of(b))),
        unread=(unread_share(a), unread_share(b)),
        is_testable=(in_a, in_b),
        scores=tuple(z for _, z in proofs),
        strong=tuple(link.b.name for link in strong),
        linked=len({link.b.name for link in matching.links}),
        by_norms=len({a.tensors[link.a.name].hash for link in by_norms}),
        narrowed=sum(is_narrowed_by_norms(a, b, link) for link in by_norms),
        unconfirmed=len({link.b.name for link in matching.unconfirmed}),
        same_values=bool(a.tensors) and _hashes(a) == _hashes(b),
    )


def _hashes(model: Fingerprint) -> Counter[str]:
    return Counter(tensor.hash for tensor in model.tensors.values())


def _proofs(matching: Matching) -> Iterator[tuple[Link, float]]:
    """Matches of distinct learned matrices, with their scores."""
    a, b = matching.a, matching.b
    seen: set[str] = set()
    for link in sorted(matching.links, key=lambda link: -link.cosine):
        x, y = link.tensors(a, b)
        if link.basis == "sketch" and not seen & {x.hash, y.hash}:
            z = agreement(*link.load(a, b)).z
            if z > th.MATCH_Z and is_learned(a, x.name) and is_learned(b, y.name):
                seen |= {x.hash, y.hash}
                yield link, z


def count_differences(found: Alignment) -> Differences:
    states = Counter(measure.state for measure in found.measures)
    by_type = grouped(found.measures, lambda m: found.b.tensors[m.link.b.name].storage).values()
    is_complete = not unread_share(found.a) + unread_share(found.b)
    is_moved = found.is_rearranged or bool(set(found.changes) - {"renamed"})
    margins = (relative(m.hidden, m.squared_norm_a) for m in found.measures)
    return Differences(
        equal=states["equal"],
        rounded=states["rounded"],
        requantized=states["requantized"],
        changed=tuple(m.link.b.name for m in found.measures if m.state == "changed"),
        is_reproducible=any({"equal", "requantized"} <= {m.state for m in ms} for ms in by_type),
        is_in_place=not is_moved and (min(found.coverage) == 1 or not is_complete),
        is_complete=is_complete,
        smallest_visible=max(filter(None, margins), default=COARSEST_FLOAT_STEP),
    )
