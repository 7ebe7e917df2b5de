"""`verify --exact`: the kind of a pair by every one of its values, and the reasons for it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from weightprint.errors import UsageError, first_few
from weightprint.formats import encodings
from weightprint.formats.encodings.scaled import CALIBRATION
from weightprint.formats.model import Checkpoint
from weightprint.lineage import sentences
from weightprint.lineage.evidence import Differences
from weightprint.lineage.pair.alignment import Alignment, search
from weightprint.lineage.pair.distance import State
from weightprint.lineage.pair.verdict import count_differences, count_matches
from weightprint.lineage.rules import classify, judge_kinship
from weightprint.pipeline.index.shard import ignore_bytes
from weightprint.pipeline.regions import OpenModel
from weightprint.pipeline.resolve import opened
from weightprint.pipeline.session import Session
from weightprint.results import Pair

from .subjects import Subject
from .values import Tally, ValueCheck, check_values

LISTED_TENSORS = 5


async def check_exactly(
    session: Session, base: Subject, model: Subject, pair: Pair
) -> tuple[Pair, list[str]]:
    """The pair with the kind that every value shows, and why."""
    store, credentials, progress = session.store, session.credentials, session.progress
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
        original = await OpenModel.read(base_files, "--exact")
        copy = await OpenModel.read(model_files, "--exact")
        total = sum(matrix.stored_bytes for matrix in copy.checkpoint.matrices)
        on_bytes = progress(f"checking {model.name}", total) if progress else ignore_bytes
        check = await check_values(original, copy, aligned.links, on_bytes)
        await original.ensure_unchanged()
        await copy.ensure_unchanged()

    caveats = _caveats(check, copy, aligned)
    edited = [name for name, excuse in caveats.items() if not excuse]
    finer = _below_float32(check, aligned)
    changed = (*edited, *(name for name, state in finer.items() if state == "changed"))
    doubts = list(_doubts(check, caveats, original.checkpoint, copy.checkpoint))
    sketched = count_differences(aligned)
    # Where not every value could be checked, what the sketches show still stands.
    found = replace(sketched, changed=changed or sketched.changed, is_complete=False)
    if not doubts:
        rounded = sum(bool(tally.unequal) for tally in check.tallies.values()) + len(finer)
        found = Differences(changed=changed, rounded=rounded, is_in_place=found.is_in_place)
    kind, rule = classify(found)
    count = sum(tally.checked for tally in check.tallies.values())
    listed = [f"Changes: {', '.join(pair.changes)}."] if pair.changes else []
    summaries = {
        "rearranged": [sentences.kind(found, rule), *listed],
        "changed": [] if edited else [sentences.kind(found, rule)],
        "rounded": [f"All {count:,} values lie within a rounding of the base's."],
        "equal": [f"All {count:,} values equal the base's."],
    }
    reasons = [*_misfits(check, edited), *doubts, *summaries.get(rule, ())]
    reasons = reasons or [sentences.kind(found, rule)]
    kinship = sentences.kinship(matches, judge_kinship(matches).rule, (pair.a, pair.b))
    hidden = pair.smallest_visible_change if kind == "quantized" else None
    pair = replace(pair, kind=kind, smallest_visible_change=hidden, evidence=(kinship, *reasons))
    return pair, reasons


def _below_float32(check: ValueCheck, aligned: Alignment) -> dict[str, State]:
    """Values are checked as float32. Only the hashes see the further bits of a wider type."""
    a, b = aligned.a.tensors, aligned.b.tensors
    return {
        m.link.b.name: m.state
        for m in aligned.measures
        if m.state != "equal"
        and "F64" in (a[m.link.a.name].storage, b[m.link.b.name].storage)
        and not check.tallies.get(m.link.b.name, Tally()).unequal
    }


def _caveats(check: ValueCheck, copy: OpenModel, aligned: Alignment) -> dict[str, str]:
    """For each tensor out of bounds, the honest method that could be the cause, if there is one.

    A quantizer treats the tensors of one type alike, so it explains only a majority of them.
    A smoothing also moves tensors that are not quantized, and the sketches show which.
    """
    kinds = {name: copy.matrices[name].encoding.kind for name in check.tallies}
    misfits = {name: kind for name, kind in kinds.items() if check.tallies[name].outside}
    every, failed = Counter(kinds.values()), Counter(misfits.values())
    by_type = {
        name: encodings.DECODERS[kind].caveat if 2 * failed[kind] > every[kind] else ""
        for name, kind in misfits.items()
    }
    smoothed = (m for m in aligned.measures if m.calibration == "smoothed" and m.state != "changed")
    return by_type | {m.link.b.name: CALIBRATION for m in smoothed if m.link.b.name in misfits}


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


def _doubts(check: ValueCheck, caveats: dict[str, str], *checkpoints: Checkpoint) -> Iterator[str]:
    """What could not be checked, or could be the quantizer's own doing."""
    yield from _misfits(check, [name for name, why in caveats.items() if why])
    for caveat in sorted(set(caveats.values()) - {""}):
        yield f"An edit does that. So does {caveat}, which sets no bound on a single value."
    unread = [entry.name for one in checkpoints for entry in one.skipped if entry.unread_values]
    for names, problem in (
        (
            check.unbounded,
            "Not checked, as a codebook or a rotation sets no bound on a single value",
        ),
        (check.added, "Not checked, as nothing indexed of the base matches all of"),
        (check.removed, "In the base, but not all found in the model"),
        (unread, "Not checked, as they cannot be decoded"),
    ):
        if names:
            yield f"{problem}: {first_few(names)}."
