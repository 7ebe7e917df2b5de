"""Look for a sample's relatives among references: models that were never indexed."""

from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

from weightprint.concurrency import map_at_once
from weightprint.errors import FormatError, SourceError, UsageError
from weightprint.fingerprint.arrays import fingerprint_arrays
from weightprint.fingerprint.model import Fingerprint
from weightprint.formats.encodings.base import Floats
from weightprint.lineage.search.corners import may_share
from weightprint.lineage.search.identify import hold_against, ranked
from weightprint.lineage.thresholds import UNREAD_LIMIT
from weightprint.pipeline.resolve import opened
from weightprint.pipeline.unread import mostly_unread
from weightprint.results import Match, Reference
from weightprint.sources.credentials import Credentials
from weightprint.sources.spec import public_form
from weightprint.store.store import Store

from .samples import Sample, Shape, sample_of

UNSETTLED = "The samples do not settle it. Use: weightprint compare"


@dataclass(frozen=True, slots=True)
class _Question:
    """What is known of the model to identify."""

    shapes: Set[Shape]
    corners: Mapping[str, Floats]
    fingerprint: Fingerprint


@dataclass(frozen=True, slots=True)
class _Finding:
    location: str
    reference: Reference
    sample: Sample | None = None
    cosines: dict[str, float] = field(default_factory=dict)


async def search_references(
    store: Store,
    specs: Sequence[str],
    shapes: Set[Shape],
    corners: Mapping[str, Floats],
    credentials: Credentials | None,
) -> tuple[list[Match], list[Reference]]:
    """The matches, and what came of each reference. One that fails does not stop the others."""
    asked = _Question(shapes, corners, fingerprint_arrays(corners))

    async def look(spec: str) -> _Finding:
        try:
            async with opened(store, spec, credentials) as source:
                sample, bytes_read = await sample_of(store, source, shapes)
        except (SourceError, FormatError, UsageError) as error:
            shown = public_form(spec)
            return _Finding(shown, Reference(name=shown, status="unchecked", reason=str(error)))
        reference = Reference(name=source.default_name, status="no-match", bytes_read=bytes_read)
        return _judged(_Finding(source.location, reference, sample), sample, asked)

    # A reference's headers take one request after another, so it fills one connection at most.
    looked = await map_at_once(look, specs, 2 * store.settings.connections)
    findings = _named(looked)
    samples = {name: finding.sample for name, finding in findings.items() if finding.sample}
    matches = [
        replace(match, license=samples[match.name].license, reference=samples[match.name].pinned)
        for match in ranked({name: finding.cosines for name, finding in findings.items()})
    ]
    return matches, [replace(finding.reference, name=name) for name, finding in findings.items()]


def _judged(found: _Finding, sample: Sample, asked: _Question) -> _Finding:
    reference, doubt = found.reference, ""
    if not sample.could_match(asked.shapes):
        reference = replace(reference, status="other-shapes")
    elif may_share(asked.corners.values(), (corners := sample.corners()).values()):
        verdict, cosines = hold_against(fingerprint_arrays(corners), asked.fingerprint)
        if cosines:
            return replace(found, reference=replace(reference, status="matched"), cosines=cosines)
        doubt = "" if verdict == "unrelated" else UNSETTLED
    if sample.unread_share > UNREAD_LIMIT:
        doubt = mostly_unread(reference.name, sample.unread_share).reason
    elif not sample.shapes:
        doubt = "It has no matrix large enough to test."
    if doubt:
        reference = replace(reference, status="unchecked", reason=doubt)
    return replace(found, reference=reference)


def _named(findings: Sequence[_Finding]) -> dict[str, _Finding]:
    """One for each location. Two that would share a name go by their locations."""
    distinct = {finding.location: finding for finding in findings}.values()
    counts = Counter(finding.reference.name for finding in distinct)
    return {f.reference.name if counts[f.reference.name] == 1 else f.location: f for f in distinct}
