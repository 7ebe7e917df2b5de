"""What a run found, in a sentence or two: the end of its log, and the top of its artifact."""

from collections import Counter
from collections.abc import Iterable

from weightprint.reports import wording
from weightprint.reports.families import IN_DOUBT, worst_first
from weightprint.reports.operations import labels
from weightprint.reports.wording import counted, figure
from weightprint.results import Claim, Lineage, Model, Pair


def in_doubt(claims: Iterable[Claim]) -> list[Claim]:
    return worst_first(claim for claim in claims if claim.status in IN_DOUBT)


def doubts_sentence(claims: Iterable[Claim]) -> str:
    """Empty if none is in doubt."""
    counts = Counter(claim.status for claim in in_doubt(claims))
    tally = " and ".join(counted(count, f"{status} claim") for status, count in counts.items())
    return tally and f"{tally}."


def claim_sentence(claim: Claim) -> str:
    return f"The claim that {claim.model} comes from {claim.parent} is {claim.status}."


def pair_sentence(pair: Pair) -> str:
    done = labels(pair.explanation.operations) if pair.explanation else ""
    drift = (
        f"Drift: about {figure(pair.drift, 2)}." if pair.drift and pair.verdict == "related" else ""
    )
    return " ".join(
        filter(None, (wording.verdict_sentence(pair), drift, done and f"Operations: {done}."))
    )


def relatives_sentence(model: Model, lineage: Lineage) -> str:
    """For a model that has no known relative."""
    unread = (f"{wording.UNREAD}. {u.reason}" for u in lineage.unread if u.name == model.name)
    return next(unread, "No relative had been found in the catalogue when it was indexed.")


def indexed_sentence(model: Model, lineage: Lineage, nearest: Pair | None) -> str:
    """`nearest` is its closest pair."""
    found = pair_sentence(nearest) if nearest else relatives_sentence(model, lineage)
    doubts = in_doubt(claim for claim in lineage.claims if claim.model == model.name)
    return " ".join((f"Indexed {wording.marked(model)}.", found, *map(claim_sentence, doubts)))


def replacement_sentence(old: Model, new: Model) -> str:
    """Empty unless a name now stands for other weights, or for another source."""
    if old.name != new.name or (old.version, old.source) == (new.version, new.source):
        return ""
    if old.version == new.version:
        return f"{new.source} replaces {old.source} as the source of {new.name}."
    return (
        f"This replaces the current version of {new.name} ({counted(old.tensors, 'tensor')} from "
        f"{old.source}) with {counted(new.tensors, 'tensor')} from {new.source}. "
        f"The old one is kept as {old.name}@{old.version}."
    )
