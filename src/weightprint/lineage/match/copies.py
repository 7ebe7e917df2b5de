"""A second copy of a network, such as its moving average, is an addition and not a change."""

from weightprint.fingerprint.model import Fingerprint
from weightprint.grouping import grouped
from weightprint.lineage import thresholds as th

from .links import Link, Matching, swapped


def drop_second_copies(matching: Matching) -> None:
    """Unlink the tensors that repeat others under a new prefix, such as `model_ema.`."""
    links = matching.links
    if not any(link.is_renamed for link in links):
        return
    dropped = _repeats(links, matching.b) | _repeats(swapped(links), matching.a)
    if dropped:
        matching.keep(link for place, link in enumerate(links) if place not in dropped)


def _prefix(name: str) -> str:
    return name.partition(".")[0]


def _repeats(links: list[Link], b: Fingerprint) -> set[int]:
    """The places of the links that only repeat tensors of `b`, under a prefix that `b` lacks."""
    named = {link.b.name for link in links if not link.is_renamed}
    shared = set(map(_prefix, b.tensors))
    by_prefix = grouped(range(len(links)), lambda place: _prefix(links[place].a.name))
    return {
        place
        for prefix, places in by_prefix.items()
        # Fewer may be an output head that began as the embedding.
        if prefix not in shared and len(places) >= th.SEVERAL
        if all(links[each].b.name in named for each in places)
        for place in places
    }
