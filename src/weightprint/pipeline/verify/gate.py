"""The gate: hold a model against the parent that it claims, and say whether it passes."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import get_args

from weightprint.errors import SourceNotFoundError, UsageError, first_few
from weightprint.formats import encodings
from weightprint.formats.checkpoint.reader import read_checkpoint
from weightprint.formats.model import Checkpoint
from weightprint.lineage import sentences
from weightprint.lineage.assertion import Assertion
from weightprint.lineage.evidence import Differences
from weightprint.lineage.pair.alignment import Alignment, search
from weightprint.lineage.pair.verdict import count_differences, count_matches
from weightprint.lineage.rules import classify, judge_kinship
from weightprint.pipeline.claims import NameResolver
from weightprint.pipeline.family import TracedFamily
from weightprint.pipeline.index.steps import index_model
from weightprint.pipeline.index.types import IndexRequest
from weightprint.pipeline.lineage import compare_models
from weightprint.pipeline.resolve import find_model, opened
from weightprint.pipeline.session import Session, wait_for
from weightprint.results import Kind, Pair, Verification
from weightprint.sources.base import Source

from .values import OpenModel, ValueCheck, check_values

log = logging.getLogger(__name__)

LISTED_TENSORS = 5


@dataclass(frozen=True, slots=True)
class _Subject:
    name: str
    source: str | None
    """Where its weights are now. None if only the fingerprint is left."""


def verify(
    session: Session, model: str, base: str | None, expect: str | None, exact: bool
) -> Verification:
    """Without `base`, every parent on the card must pass. The pair is the first that does not."""
    if expect not in (None, *get_args(Kind)):
        raise UsageError(f"Expect one of {', '.join(get_args(Kind))}, not {expect!r}.")
    child = _refresh(session, model)
    card = session.store.version(child.name).model
    parents = (
        [base] if base is not None else _card_parents(session, card.name, card.claimed_parents)
    )
    relation = card.claimed_relation if base is None and expect is None else None
    results = [
        _against(session, _refresh(session, parent), child, relation, expect, exact)
        for parent in parents
    ]
    return next((result for result in results if not result.ok), results[0])


def _card_parents(session: Session, name: str, claimed: Sequence[str]) -> list[str]:
    if not claimed:
        raise UsageError(f"{name} names no base_model in its card. Give its parent with --base.")
    resolver = NameResolver(session.store.catalogue.entries())
    return [resolver.find(parent, name) or parent for parent in claimed]


def _refresh(session: Session, model: str) -> _Subject:
    """Index a MODEL as its source is now. Only what changed since the last time is read."""
    store = session.store
    found = wait_for(lambda: find_model(store, model, session.credentials))
    if isinstance(found, str):
        version = store.version(found)
        if not version.current or not wait_for(lambda: _exists(session, version.model.source)):
            log.warning("%s is judged by its fingerprint of %s.", found, version.model.indexed_at)
            return _Subject(found, None)
        entries = store.catalogue.entries(version.model.source)
        found = IndexRequest.recheck(next(one for one in entries if one.name == version.model.name))
    request = found
    indexed = wait_for(lambda: index_model(store, request, session.credentials, session.progress))
    return _Subject(indexed.name, request.source)


async def _exists(session: Session, spec: str) -> bool:
    try:
        async with opened(session.store, spec, session.credentials):
            return True
    except SourceNotFoundError as error:
        log.warning("%s", error)
        return False


def _against(
    session: Session,
    base: _Subject,
    model: _Subject,
    relation: str | None,
    expect: str | None,
    exact: bool,
) -> Verification:
    if base.name == model.name:
        raise UsageError(f"{model.name} is given as its own base. Give its parent with --base.")
    pair = compare_models(session.store, base.name, model.name)
    reasons: list[str] = []
    is_checked = exact and pair.verdict == "related"
    if is_checked:
        pair, reasons = wait_for(lambda: _check_exactly(session, base, model, pair))
    values_fit = not is_checked or pair.kind in ("identical", "quantized")
    claim = TracedFamily.around(session.store, model.name, base.name).judge(
        Assertion(model.name, base.name, relation=relation), pair
    )
    ok = claim.status == "confirmed" and (pair.kind == expect if expect else values_fit)
    if expect and pair.verdict == "related":
        found = pair.kind or "not known"
        reasons.insert(0, f"Expected {expect}, and the kind is {found}.")
    return Verification(ok=ok, pair=pair, reasons=(*reasons, claim.reason))


async def _check_exactly(
    session: Session, base: _Subject, model: _Subject, pair: Pair
) -> tuple[Pair, list[str]]:
    """The pair with the kind that every value shows, and why."""
    store, credentials = session.store, session.credentials
    if base.source is None or model.source is None:
        raise UsageError(
            "--exact reads the weights, and only a fingerprint of "
            f"{(model if base.source else base).name} is left. Give the path or URL of its files."
        )
    matching = search(store.fingerprint(base.name), store.fingerprint(model.name))
    matches = count_matches(matching)
    aligned = Alignment.complete(matching)
    async with (
        opened(store, base.source, credentials) as base_files,
        opened(store, model.source, credentials) as model_files,
    ):
        (original, before), (copy, after) = await _read(base_files), await _read(model_files)
        total = sum(matrix.stored_bytes for matrix in after.matrices)
        on_bytes = session.progress(f"checking {model.name}", total) if session.progress else int
        check = await check_values(original, copy, aligned.links, on_bytes)
        for files, checkpoint in ((base_files, before), (model_files, after)):
            for name in checkpoint.files:
                await (await files.open(name)).ensure_unchanged()
    edited = [name for name, excuse in _caveats(check, copy).items() if not excuse]
    doubts, sketched = list(_doubts(check, copy, before, after)), count_differences(aligned)
    # Where not every value could be checked, what the sketches show still stands.
    found = replace(sketched, changed=tuple(edited) or sketched.changed, is_complete=False)
    if not doubts:
        rounded = sum(bool(tally.unequal) for tally in check.tallies.values())
        found = Differences(changed=tuple(edited), rounded=rounded, is_in_place=found.is_in_place)
    kind, rule = classify(found)
    count = sum(tally.checked for tally in check.tallies.values())
    summaries = {
        "rearranged": [sentences.kind(found, rule)],
        "rounded": [f"All {count:,} values lie within a rounding of the base's."],
        "equal": [f"All {count:,} values equal the base's."],
    }
    reasons = [*_misfits(check, edited), *doubts, *summaries.get(rule, ())]
    kinship = sentences.kinship(matches, judge_kinship(matches).rule, (pair.a, pair.b))
    hidden = pair.smallest_visible_change if kind == "quantized" else None
    pair = replace(pair, kind=kind, smallest_visible_change=hidden, evidence=(kinship, *reasons))
    return pair, reasons


async def _read(source: Source) -> tuple[OpenModel, Checkpoint]:
    checkpoint = await read_checkpoint(source)
    if checkpoint.adapter:
        raise UsageError(f"{source.location} is an adapter. --exact needs the merged weights.")
    return OpenModel(source, {matrix.name: matrix for matrix in checkpoint.matrices}), checkpoint


def _caveats(check: ValueCheck, copy: OpenModel) -> dict[str, str]:
    """For each tensor out of bounds, the honest method that could be the cause, if there is one.

    A quantizer treats the tensors of one type alike, so it explains only a majority of them.
    """
    kinds = {name: copy.matrices[name].encoding.kind for name in check.tallies}
    misfits = {name: kind for name, kind in kinds.items() if check.tallies[name].outside}
    every, failed = Counter(kinds.values()), Counter(misfits.values())
    return {
        name: encodings.DECODERS[kind].caveat if 2 * failed[kind] > every[kind] else ""
        for name, kind in misfits.items()
    }


def _misfits(check: ValueCheck, names: Sequence[str]) -> Iterator[str]:
    for name in names[:LISTED_TENSORS]:
        tally = check.tallies[name]
        row, column = tally.first or (0, 0)
        yield (
            f"{name}: {tally.outside:,} of {tally.checked:,} values differ by more than rounding, "
            f"such as that at row {row}, column {column}."
        )
    if rest := names[LISTED_TENSORS:]:
        yield f"So do values in {len(rest)} more tensors."


def _doubts(check: ValueCheck, copy: OpenModel, *checkpoints: Checkpoint) -> Iterator[str]:
    """What could not be checked, or could be the quantizer's own doing."""
    caveats = {name: why for name, why in _caveats(check, copy).items() if why}
    yield from _misfits(check, list(caveats))
    for caveat in sorted(set(caveats.values())):
        yield f"An edit does that. So does {caveat}, which sets no bound on a single value."
    unread = [entry.name for one in checkpoints for entry in one.skipped if entry.unread_values]
    for names, problem in (
        (check.unbounded, "Not checked, as a codebook sets no bound on a single value"),
        (check.added, "Not checked, as nothing indexed of the base matches all of"),
        (check.removed, "In the base, but not all found in the model"),
        (unread, "Not checked, as they cannot be decoded"),
    ):
        if names:
            yield f"{problem}: {first_few(names)}."
