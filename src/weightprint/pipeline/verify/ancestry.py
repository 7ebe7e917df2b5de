"""The rules of a policy that concern where a model comes from. What cannot be shown fails."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from weightprint.errors import AccessDeniedError, SourceNotFoundError, first_few
from weightprint.lineage.tree.families import trace
from weightprint.pipeline.family import TracedFamily
from weightprint.results import Failure
from weightprint.sources.spec import public_form
from weightprint.store.store import Store

from .denial import Denial
from .licenses import license_denials
from .policy import Policy
from .subjects import Subject, Subjects

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class NamedBases:
    """The bases that a policy names, by their names in the catalogue."""

    allowed: list[str]
    denied: list[str]
    missing: list[str]
    """Denied bases that could not be read."""

    @classmethod
    def read(
        cls, policy: Policy, subjects: Subjects, model: str, parents: Sequence[str]
    ) -> "NamedBases":
        allowed = _read_allowed(subjects, policy.allowed_bases or (), parents)
        denied = {base: _read_base(subjects, base) for base in policy.denied_bases}
        return cls(
            # A model cannot allow itself by taking the name of an allowed base.
            allowed=[name for name in allowed if name != model],
            denied=[name for name in denied.values() if name],
            missing=[public_form(base) for base, name in denied.items() if not name],
        )


def _read_allowed(subjects: Subjects, bases: Sequence[str], parents: Sequence[str]) -> list[str]:
    """If a parent is itself on the list, the rest of a long list need not be read."""
    likely = (_read_base(subjects, base) for base in bases if subjects.catalogued(base) in parents)
    if listed_parents := [name for name in likely if name and name in parents]:
        return listed_parents
    return [name for base in bases if (name := _read_base(subjects, base))]


def _read_base(subjects: Subjects, base: str) -> str | None:
    """It is not matched loosely, as on a card: a folder of the same name is not the base."""
    try:
        return subjects.read(base).name
    except (SourceNotFoundError, AccessDeniedError) as error:
        log.warning("A base in the policy cannot be read: %s", error)
        return None


def ancestry_failures(
    policy: Policy, store: Store, named: NamedBases, subject: Subject, confirmed: Sequence[str]
) -> Iterator[Failure]:
    """`confirmed` are the parents that the tree has just confirmed for the gate."""
    denies = policy.denied_bases or policy.denied_licenses
    if policy.allowed_bases is None and not denies and not policy.claim_confirmed:
        return
    model = subject.name
    family = TracedFamily.around(store, *dict.fromkeys((model, *confirmed, *named.denied)))
    tree = family.ancestry
    line = {up for name in (model, *confirmed) for up in (tree.original(name), *tree.paths(name))}
    if policy.claim_confirmed:
        yield from (Failure(rule="claim_confirmed", reason=r) for r in _unconfirmed(family, model))
    if policy.allowed_bases is not None and line.isdisjoint(map(tree.original, named.allowed)):
        reason = f"No allowed base is an ancestor or a confirmed parent of {model}."
        yield Failure(rule="allowed_bases", reason=reason)
    if not denies:
        return
    # Claims can put a denied base into the model's line. Only the weights can rule it out.
    denial = Denial(trace(tree.names, family.pairs, tree.load), model, line, confirmed)
    unread = []
    if files := first_few(subject.reading.adapter_files):
        unread.append(f"The adapter beside the weights was not read, and may be denied: {files}.")
    if policy.denied_bases:
        denials = [f"{base} cannot be read, so it cannot be ruled out." for base in named.missing]
        denials += (*unread, *filter(None, map(denial.reason, named.denied)))
        yield from (Failure(rule="denied_bases", reason=reason) for reason in denials)
    if policy.denied_licenses:
        denials = [*unread, *license_denials(policy.denied_licenses, store, family, denial)]
        yield from (Failure(rule="denied_licenses", reason=reason) for reason in denials)


def _unconfirmed(family: TracedFamily, model: str) -> Iterator[str]:
    claims = [claim for claim in family.claims(model) if claim.model == model]
    if not claims:
        yield f"{model} claims no parent."
    for claim in claims:
        if claim.status != "confirmed":
            yield f"The claim of {claim.parent} is {claim.status}. {claim.reason}"
