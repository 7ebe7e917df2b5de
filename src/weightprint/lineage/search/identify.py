"""Recognise a model from the first rows of a few of its matrices."""

import math
from collections.abc import Callable, Iterable, Mapping
from heapq import nlargest

from weightprint.fingerprint.model import Fingerprint
from weightprint.lineage.match.in_order import match_matrices
from weightprint.lineage.match.links import Matching
from weightprint.lineage.pair.verdict import count_matches
from weightprint.lineage.rules import judge_kinship
from weightprint.lineage.statistics import cosine, line_distances, squared
from weightprint.lineage.thresholds import FULL_MATCH_SHARE
from weightprint.results import Match, Verdict

from .signature import NEAREST, lead, screen


def recognize(
    sample: Fingerprint,
    catalogue: Iterable[tuple[str, bytes]],
    load: Callable[[str], Fingerprint | None],
) -> list[Match]:
    """The catalogued relatives of a sample, best first. `load` gives None to leave one out.

    Similarity is the mean cosine of the sampled matrices that any relative has. A relative that
    lacks one of them scores 0 on it, so a model ranks above its own pruned copy.
    """
    codes = [lead(sample.rows(name), tensor.columns) for name, tensor in sample.tensors.items()]
    passed = nlargest(NEAREST, screen(codes, catalogue), key=lambda entry: entry[1])
    models = ((name, load(name)) for name, *_ in passed)
    cosines = {name: hold_against(model, sample)[1] for name, model in models if model}
    return _ranked(cosines, len(set().union(*cosines.values())))


def ranked_references(cosines: Mapping[str, Mapping[str, float]]) -> list[Match]:
    """Rank sampled references by the cosines of their matching matrices, best first.

    A matrix that a reference lacks may only be unsampled. So a reference scores 0 only on as many
    matrices as it falls short of a full match.
    """
    return _ranked(cosines, FULL_MATCH_SHARE * max(map(len, cosines.values()), default=0))


def _ranked(cosines: Mapping[str, Mapping[str, float]], least: float) -> list[Match]:
    """The models that have any cosine, by the sum of those over their count, or over `least`."""
    matches = (
        Match(name=name, similarity=math.fsum(found.values()) / max(len(found), least))
        for name, found in cosines.items()
        if found
    )
    return sorted(matches, key=lambda match: (-match.similarity, match.name))


def hold_against(model: Fingerprint, sample: Fingerprint) -> tuple[Verdict, dict[str, float]]:
    """The verdict and, if they are related, the cosine of each sampled matrix that matches."""
    matching = Matching(model, sample)
    match_matrices(matching)
    if (verdict := judge_kinship(count_matches(matching)).outcome) != "related":
        return verdict, {}
    cosines: dict[str, float] = {}
    for link in matching.links:
        a, b = link.load(model, sample)
        found = cosine(
            squared(a.sketches).sum(), squared(b.sketches).sum(), line_distances(a, b).sum()
        )
        cosines[link.b.name] = max(found, cosines.get(link.b.name, -1))
    return verdict, cosines
