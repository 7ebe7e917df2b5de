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
from weightprint.lineage.search.identify import hold_against, ranked_references
from weightprint.lineage.thresholds import SEVERAL, UNREAD_LIMIT
from weightprint.pipeline.unread import UNTESTABLE, mostly_unread
from weightprint.results import Match, Reference
from weightprint.sources.credentials import Credentials
from weightprint.sources.resolve import open_source
from weightprint.sources.spec import public_form
from weightprint.store.store import Store

from .samples import Sample, Shape, sample_of

UNSETTLED = "The samples do not settle it. Use: weightprint compare"
CONNECTIONS = 32
"""Unless the user has chosen. The usual number is bound by memory, and these requests are small."""


@dataclass(frozen=True, slots=True)
class _Question:
    """What is known of the model to identify."""

    shapes: Set[Shape]
    sampled_shapes: Set[Shape]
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
    sampled_shapes: Set[Shape],
    corners: Mapping[str, Floats],
    credentials: Credentials | None,
) -> tuple[list[Match], list[Reference]]:
    """The matches, and what came of each reference. One that fails does not stop the others."""
    asked = _Question(shapes, sampled_shapes, corners, fingerprint_arrays(corners))
    settings = store.settings
    if "connections" not in settings.model_fields_set:
        settings = settings.model_copy(update={"connections": CONNECTIONS})

    async def look(spec: str) -> _Finding:
        try:
            async with open_source(spec, credentials, settings=settings) as source:
                sample, bytes_read = await sample_of(store, source, shapes)
        except (SourceError, FormatError, UsageError) as error:
            shown = public_form(spec)
            return _Finding(shown, Reference(name=shown, status="unchecked", reason=str(error)))
        reference = Reference(name=source.default_name, status="no-match", bytes_read=bytes_read)
        return _judged(_Finding(source.location, reference, sample), sample, asked)

    # A reference's headers take one request after another, so it fills one connection at most.
    looked = await map_at_once(look, specs, 2 * settings.connections)
    findings = _named(looked)
    samples = {name: finding.sample for name, finding in findings.items() if finding.sample}
    matches = [
        replace(match, license=samples[match.name].license, reference=samples[match.name].pinned)
        for match in ranked_references({name: each.cosines for name, each in findings.items()})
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
    # Samples without a shape in common have tested nothing, though the models have several.
    is_alike = len(asked.shapes & set(sample.shapes)) >= SEVERAL
    if is_alike and asked.sampled_shapes.isdisjoint(sample.sampled_shapes):
        doubt = UNSETTLED
    if sample.unread_share > UNREAD_LIMIT:
        doubt = mostly_unread(reference.name, sample.unread_share).reason
    elif not sample.shapes:
        doubt = UNTESTABLE
    if doubt:
        reference = replace(reference, status="unchecked", reason=doubt)
    return replace(found, reference=reference)


def _named(findings: Sequence[_Finding]) -> dict[str, _Finding]:
    """One for each location. Two that would share a name go by their locations."""
    distinct = {finding.location: finding for finding in findings}.values()
    counts = Counter(finding.reference.name for finding in distinct)
    return {f.reference.name if counts[f.reference.name] == 1 else f.location: f for f in distinct}
