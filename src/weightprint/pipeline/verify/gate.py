"""The gate: hold a model against the parent that it claims, and say whether it passes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import get_args

from weightprint.errors import UsageError, first_few
from weightprint.lineage.assertion import Assertion
from weightprint.pipeline.family import TracedFamily
from weightprint.pipeline.lineage import compare_models
from weightprint.pipeline.session import Session, wait_for
from weightprint.results import Failure, Kind, Pair, SideFileChange, Verification

from .ancestry import NamedBases, ancestry_failures
from .exact import check_exactly
from .policy import Policy
from .rules import pair_failures
from .sameness import loading_differences
from .side_files import side_file_changes
from .subjects import Subject, Subjects

COPIES = ("identical", "quantized")


def verify(
    session: Session,
    model: str,
    base: str | None,
    expect: str | None,
    exact: bool,
    policy: Policy | None = None,
) -> Verification:
    """Without `base`, every parent on the card must pass. The pair is the first that does not."""
    if expect not in (None, *get_args(Kind)):
        raise UsageError(f"Expect one of {', '.join(get_args(Kind))}, not {expect!r}.")
    subjects = Subjects(session)
    try:
        return _judge(subjects, subjects.read(model), base, expect, exact, policy)
    except UsageError:
        subjects.confirm_standing()  # A name may be unknown because it was just removed.
        raise


def _judge(
    subjects: Subjects,
    child: Subject,
    base: str | None,
    expect: str | None,
    exact: bool,
    given: Policy | None,
) -> Verification:
    session, policy = subjects.session, given or Policy()
    card = session.store.version(child.name).model
    if base is not None:
        parents = [subjects.read(base)]
    elif named_parents := card.claimed_parents or session.store.declarations.all().get(card.name):
        parents = [subjects.read_parent(name, card.name) for name in named_parents]
    else:
        raise UsageError(
            f"{card.name} names no base_model in its card. Give its parent with --base."
        )
    # The policy's bases are read before anything is judged, since each may change the tree.
    named = NamedBases.read(policy, subjects, child.name, [parent.name for parent in parents])
    relation = card.claimed_relation if base is None and expect is None else None
    results = [_against(session, parent, child, relation, expect, exact) for parent in parents]
    confirmed = [r.pair.a for r in results if all(f.rule != "parent" for f in r.failures)]
    shared = [
        *_unread_model(session, child, must_be_read=expect in COPIES or given is not None),
        *ancestry_failures(policy, session.store, named, child, confirmed),
    ]
    results = [
        _failing(result, [*pair_failures(policy, result, parent, child), *shared])
        for parent, result in zip(parents, results, strict=True)
    ]
    result = next((result for result in results if not result.ok), results[0])
    others = (s.reading for s in subjects.by_name.values() if s.reading not in result.read)
    return replace(result, read=(*result.read, *others))


def _unread_model(session: Session, model: Subject, *, must_be_read: bool) -> Iterator[Failure]:
    """A verdict is worth nothing if it is not of the weights that a user would load."""
    yield from (Failure(rule="loader", reason=reason) for reason in model.misloads)
    if must_be_read and not model.inventory:
        version = session.store.version(model.name)
        if version.current or version.model.imported:
            fate = "were never seen" if version.model.imported else "are gone"
            reason = f"The files of {model.name} {fate}, and only its fingerprint was judged."
            yield Failure(rule="stored", reason=reason)


def _failing(result: Verification, more: Sequence[Failure]) -> Verification:
    return replace(
        result,
        ok=result.ok and not more,
        failures=(*result.failures, *more),
        reasons=(*result.reasons, *(failure.reason for failure in more)),
    )


def _against(
    session: Session,
    base: Subject,
    model: Subject,
    relation: str | None,
    expect: str | None,
    exact: bool,
) -> Verification:
    if base.name == model.name:
        raise UsageError(f"{model.name} is given as its own base. Give its parent with --base.")
    pair, reasons = _measure(session, base, model, exact)
    claim = TracedFamily.around(session.store, model.name, base.name).judge(
        Assertion(model.name, base.name, relation=relation), pair
    )
    failures = [] if claim.status == "confirmed" else [Failure(rule="parent", reason=claim.reason)]
    kind = f"the kind is {pair.kind or 'not known'}"
    if expect:
        reasons.insert(0, f"Expected {expect}, and {kind}.")
        if pair.kind != expect:
            failures.append(Failure(rule="expect", reason=reasons[0]))
    elif exact and pair.kind not in COPIES:
        reasons.append(f"An exact check passes only a copy or a rounding, and {kind}.")
        failures.append(Failure(rule="exact", reason=reasons[-1]))
    if (expect in COPIES or exact) and (code := sorted(model.code - base.code)):
        names = first_few(map(ascii, code))
        reasons.append(f"Loading the model's pickle would run code that its base lacks: {names}.")
        failures.append(Failure(rule="loader", reason=reasons[-1]))
    return Verification(
        ok=not failures,
        pair=pair,
        reasons=(*reasons, claim.reason),
        failures=tuple(failures),
        read=(base.reading, model.reading),
        side_files=_side_files(base, model),
    )


def _side_files(base: Subject, model: Subject) -> tuple[SideFileChange, ...]:
    if not (base.inventory and model.inventory):
        return ()
    before, after = base.inventory.side_files, model.inventory.side_files
    return tuple(side_file_changes(before, after, is_adapter=model.inventory.is_adapter))


def _measure(
    session: Session, base: Subject, model: Subject, exact: bool
) -> tuple[Pair, list[str]]:
    """The pair, and the reasons for its kind that go beyond the fingerprints."""
    pair = compare_models(session.store, base.name, model.name)
    reasons: list[str] = []
    if exact and pair.verdict == "related":
        pair, reasons = wait_for(lambda: check_exactly(session, base, model, pair))
    if pair.kind in COPIES:
        rounded = pair.kind == "quantized"
        if others := list(loading_differences(base, model, rounded=rounded)):
            evidence = (*pair.evidence[:1], *others)
            pair = replace(pair, kind="modified", smallest_visible_change=None, evidence=evidence)
            reasons = others
    return pair, reasons
