"""The answer of `identify`, for a terminal: relatives, licences, and what was searched."""

import re
from collections import Counter
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from weightprint.grouping import grouped
from weightprint.reports.licenses import UNDECLARED, difference
from weightprint.reports.wording import IMPORTED, cosine, counted
from weightprint.results import Identification

from .views import NO_RELATIVES, STYLES, safe, table, unread_view

OUTCOMES = {
    "matched": "matched",
    "no-match": "sampled without a match",
    "other-shapes": "of other shapes",
    "unchecked": "unchecked",
}


def identification_view(found: Identification, *, public: bool = False) -> RenderableType:
    """`public`: whether the shipped list was searched."""
    unchecked = {each.name: each.reason for each in found.references if each.reason}
    views = [*(_matches(found) if found.matches else _no_match(found))]
    views += unread_view([each for each in found.unread if unchecked.get(each.name) != each.reason])
    if unchecked:
        views.append(Text("Unchecked, so not ruled out", STYLES["inconclusive"]))
        views += (Padding.indent(safe(line), 2) for line in _by_reason(unchecked))
    views.append(Text(_searched(found), "dim"))
    views.append(Text(f"From a sample of {counted(found.bytes_read, 'byte')}.", "dim"))
    if not found.matches:
        views += ["Try next:", *(Padding.indent(Text(step), 2) for step in _steps(found, public))]
    return Group(*views)


def _by_reason(unchecked: dict[str, str]) -> Iterator[str]:
    """Dozens of a long list may be gated, or all unreachable. Each reason is told once."""
    for names in grouped(unchecked, lambda name: _unnamed(unchecked[name], name)).values():
        first, *others = names
        yield unchecked[first] if first in unchecked[first] else f"{first}: {unchecked[first]}"
        if others:
            yield f"The same holds for {', '.join(others)}."


def _unnamed(reason: str, name: str) -> str:
    """Without the reference's own address, or that of one of its files."""
    return re.sub(rf"(?<!\S)(hf://)?{re.escape(name)}([/:]\S*)?(?!\S)", "", reason)


def _matches(found: Identification) -> Iterator[RenderableType]:
    rows = (
        (
            match.name,
            "reference" if match.reference else "imported" if match.imported else "catalogue",
            match.license or UNDECLARED,
            cosine(match.similarity),
        )
        for match in found.matches
    )
    yield table(["relative", "found as", "licence", "similarity"], rows, words=3)
    yield from (safe(f"{m.name} was {IMPORTED}.", "dim") for m in found.matches if m.imported)
    own = f"Its own licence: {found.license or UNDECLARED}"
    if others := difference(found.license, ((m.name, m.license) for m in found.matches)):
        yield safe(f"{own}, but its relatives have {others}.", STYLES["doubtful"])
    else:
        yield safe(f"{own}.")


def _no_match(found: Identification) -> Iterator[RenderableType]:
    if not found.unread:
        yield Text("No relatives found." if found.references else NO_RELATIVES)
    elif any(each.status != "unchecked" for each in found.references):
        yield Text("No match among those that could be checked.")
    if found.license:
        yield safe(f"Its own licence: {found.license}.")


def _searched(found: Identification) -> str:
    catalogue = f"Searched {counted(found.catalogued, 'catalogued model')}"
    if not found.references:
        return f"{catalogue}."
    counts = Counter[str](each.status for each in found.references)
    outcomes = ", ".join(f"{counts[key]} {words}" for key, words in OUTCOMES.items() if counts[key])
    return f"{catalogue} and {counted(len(found.references), 'reference')}: {outcomes}."


def _steps(found: Identification, public: bool) -> Iterator[str]:
    if not public:
        yield "--public looks among widely used base models on the Hub."
    yield "--against SOURCE looks at a model that you suspect, or at each one in a text file."
    if found.references or found.catalogued:
        yield "weightprint compare reads two models whole, and sees through reordered weights."
