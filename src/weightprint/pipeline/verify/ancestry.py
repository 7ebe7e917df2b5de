"""The rules of a policy that concern where a model comes from. What cannot be shown fails."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from weightprint.errors import AccessDeniedError, SourceNotFoundError
from weightprint.lineage.rules import are_siblings
from weightprint.lineage.tree.ancestry import Ancestry
from weightprint.lineage.tree.families import trace
from weightprint.pipeline.family import TracedFamily
from weightprint.results import Failure
from weightprint.sources.spec import public_form
from weightprint.store.store import Store

from .policy import Policy
from .subjects import Subjects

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
        def read(base: str) -> str | None:
            # Not matched loosely, as on a card: a folder of the same name is not the base.
            try:
                return subjects.read(base).name
            except (SourceNotFoundError, AccessDeniedError) as error:
                log.warning("A base in the policy cannot be read: %s", error)
                return None

        # If a parent is itself on the list, the rest of a long list need not be read.
        listed = policy.allowed_bases or ()
        likely = [base for base in listed if subjects.catalogued(base) in parents]
        wanted = [base for base in likely if read(base) in parents] or listed
        denied = {base: read(base) for base in policy.denied_bases}
        return cls(
            # A model cannot allow itself by taking the name of an allowed base.
            allowed=[name for name in map(read, wanted) if name and name != model],
            denied=[name for name in denied.values() if name],
            missing=[public_form(base) for base, name in denied.items() if not name],
        )


def ancestry_failures(
    policy: Policy, store: Store, named: NamedBases, model: str, confirmed: Sequence[str]
) -> Iterator[Failure]:
    """`confirmed` are the parents that the tree has just confirmed for the gate."""
    if policy.allowed_bases is None and not policy.denied_bases and not policy.claim_confirmed:
        return
    family = TracedFamily.around(store, *dict.fromkeys((model, *confirmed, *named.denied)))
    tree = family.ancestry
    line = {up for name in (model, *confirmed) for up in (tree.original(name), *tree.paths(name))}
    if policy.claim_confirmed:
        yield from (Failure(rule="claim_confirmed", reason=r) for r in _unconfirmed(family, model))
    if policy.allowed_bases is not None and line.isdisjoint(map(tree.original, named.allowed)):
        reason = f"No allowed base is an ancestor or a confirmed parent of {model}."
        yield Failure(rule="allowed_bases", reason=reason)
    for base in named.missing:
        reason = f"{base} cannot be read, so it cannot be ruled out."
        yield Failure(rule="denied_bases", reason=reason)
    if named.denied:
        # Claims can put a denied base into the model's line. Only the weights can rule it out.
        measured = trace(tree.names, family.pairs, tree.load)
        for base in named.denied:
            if denial := _denial(measured, model, base, line):
                yield Failure(rule="denied_bases", reason=denial)


def _unconfirmed(family: TracedFamily, model: str) -> Iterator[str]:
    claims = [claim for claim in family.claims(model) if claim.model == model]
    if not claims:
        yield f"{model} claims no parent."
    for claim in claims:
        if claim.status != "confirmed":
            yield f"The claim of {claim.parent} is {claim.status}. {claim.reason}"


def _denial(measured: Ancestry, model: str, base: str, line: set[str]) -> str | None:
    """`line` is the model and all that stand above it, by the weights or by a claim."""
    if measured.original(base) == measured.original(model):
        return f"{model} holds the same weights as {base}."
    if measured.original(base) in line or measured.descends(model, base):
        return f"{base} is an ancestor of {model}."
    verdict = measured.pair(base, model).verdict
    if verdict == "inconclusive":
        return f"{base} cannot be ruled out: its comparison with {model} is inconclusive."
    # A distant ancestor may share weights only with the models in between.
    for name in [model] if verdict == "related" else sorted(line):
        if measured.pair(base, name).verdict == "related" and not _is_aside(measured, name, base):
            return (
                f"{base} is related to {name}, and the weights do not rule it out as an ancestor."
            )
    return None


def _is_aside(measured: Ancestry, name: str, base: str) -> bool:
    """Whether the weights show that a relative came later than a model, or on another branch."""
    if measured.descends(base, name):
        return True
    fork = measured.pair(base, name).fork
    above = measured.paths(name)
    # An indirect edge leaves room for the base in between.
    branches = (above[common] for common in above.keys() & measured.paths(base).keys())
    is_branched = any(all(edge.direct for edge in path) for path in branches)
    return is_branched or (fork is not None and are_siblings(fork))
