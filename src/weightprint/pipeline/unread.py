"""The models that cannot be said to have no relatives, since too little of them was read."""

from collections.abc import Iterable, Iterator

from weightprint.errors import DamagedStoreError
from weightprint.lineage import thresholds as th
from weightprint.lineage.statistics import matrices_of, unread_share
from weightprint.results import Model, Unread
from weightprint.store.store import Store

UNTESTABLE = "It has no matrix large enough to test."
SURELY_TESTABLE = 100_000
"""A model of this many weights, with none skipped, has a matrix. Its manifest is not opened."""


def unread_among(store: Store, models: Iterable[Model]) -> Iterator[Unread]:
    for model in models:
        if model.skipped or model.parameters < SURELY_TESTABLE:
            fingerprint = store.fingerprint(model.name)
            if (share := unread_share(fingerprint)) > th.UNREAD_LIMIT:
                yield mostly_unread(model.name, share)
            elif not matrices_of(fingerprint):
                yield Unread(name=model.name, reason=UNTESTABLE)


def unread_in_catalogue(store: Store) -> Iterator[Unread]:
    """For a question to all models, in which damage to one must not silence the others."""
    survey = store.catalogue.survey()
    damage = dict(survey.damaged)
    for version in survey.versions:
        try:
            yield from unread_among(store, [version.model])
        except DamagedStoreError as error:
            damage[version.label] = error
    yield from (Unread(name=name, reason=str(e), damaged=True) for name, e in damage.items())


def mostly_unread(name: str, share: float) -> Unread:
    return Unread(name=name, reason=f"{share:.0%} of its weights could not be read.")
