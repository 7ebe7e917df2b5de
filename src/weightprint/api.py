"""The Python API. Every function blocks, and may be called inside a running event loop.

A *source* is a path, a URL or a Hub id. A *model* is a name in the catalogue, `name@N` for an
older version, or a source, which is then indexed first. Bad input raises a `WeightprintError`.

The functions share three keywords: `settings` chooses the store (by default the environment's),
`credentials` opens private sources, and `progress` is called with a model's name and its bytes,
and returns what to call with each advance.
"""

import math
import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TypeAlias

from weightprint.base17.compare import are_bgz7, compare_bgz7
from weightprint.errors import UsageError
from weightprint.formats.inspection import Inspection, inspect_source
from weightprint.formats.selection import Globs, Selection, as_globs
from weightprint.lineage.diff.shifts import revise
from weightprint.pipeline import lineage
from weightprint.pipeline.index.steps import Progress
from weightprint.pipeline.index.types import IndexRequest
from weightprint.pipeline.session import Session, spec_of, wait_for
from weightprint.results import (
    Declaration,
    Descendants,
    Diff,
    Explanation,
    Identification,
    Indexed,
    Kind,
    Lineage,
    Merge,
    Model,
    Packed,
    Pair,
    Verification,
)
from weightprint.settings import Settings
from weightprint.sources.credentials import Credentials
from weightprint.sources.resolve import open_source
from weightprint.sources.spec import PACK_SUFFIX
from weightprint.store.records import IndexOptions
from weightprint.store.store import Store

Spec: TypeAlias = str | os.PathLike[str]


def index(
    *sources: Spec,
    name: str | None = None,
    recursive: bool = False,
    include: Globs = (),
    exclude: Globs = (),
    require: Globs = (),
    max_tensor_bytes: int | None = None,
    allow_nonfinite: bool = False,
    sha256: bool = False,
    base: Spec | None = None,
    member: str | None = None,
    force: bool = False,
    settings: Settings | None = None,
    credentials: Credentials | None = None,
    progress: Progress | None = None,
) -> Indexed:
    """Fingerprint checkpoints and record their lineage against the catalogue.

    If a source fails, the others are still recorded, and then the first error is raised.

    Args:
        name: In place of the default name, for a single source.
        recursive: Index every model under each folder or prefix. `skipped` lists the rest.
        include: Read only the tensors that match these globs.
        exclude: Leave out the tensors that match these.
        require: Fail unless each of these matches a tensor.
        max_tensor_bytes: Skip any larger tensor, with a warning.
        allow_nonfinite: Take NaN and Inf as 0, with a warning, rather than fail.
        sha256: Also record the SHA-256 of each weight file, in a second pass.
        base: The model to apply an adapter to, in place of any that it names.
        member: Index only the model that has this name in a pack.
        force: Read every shard again, even if it has not changed.
    """
    from weightprint.pipeline.watch.recursive import index_recursively

    options = IndexOptions(
        include=as_globs(include),
        exclude=as_globs(exclude),
        require=as_globs(require),
        max_tensor_bytes=max_tensor_bytes,
        allow_nonfinite=allow_nonfinite,
        sha256=sha256,
        base=None if base is None else spec_of(base),
        member=member,
    )
    requests = IndexRequest.for_each(list(map(spec_of, sources)), options, name=name, force=force)
    run = index_recursively if recursive else Session.index
    indexed, failures = run(Session(Store.open(settings), credentials, progress), requests)
    if failures:
        first, *others = failures
        for other in others:
            first.add_note(f"Also: {other}")
        raise first
    return indexed


def compare(
    a: Spec,
    b: Spec,
    *,
    shift_threshold: float | None = None,
    settings: Settings | None = None,
    credentials: Credentials | None = None,
    progress: Progress | None = None,
) -> Pair:
    """How two models are related, and what changed from `a` to `b`. Both may be bgz7 files.

    Args:
        shift_threshold: The drift above which a row counts as shifted in `Pair.diff`.
            By default it follows the pair's own drift.
    """
    if shift_threshold is not None and not 0 <= shift_threshold < math.inf:
        raise UsageError(f"The shift threshold must be a drift of 0 or more: {shift_threshold}")
    files = spec_of(a), spec_of(b)
    if are_bgz7(*files):
        return wait_for(lambda: compare_bgz7(*files, credentials, settings, shift_threshold))
    session = Session(Store.open(settings), credentials, progress)
    names = session.resolve_all(a, b)
    return lineage.compare_models(session.store, *names, shift_threshold=shift_threshold)


def explain(
    a: Spec,
    b: Spec,
    *,
    everything: bool = False,
    settings: Settings | None = None,
    credentials: Credentials | None = None,
    progress: Progress | None = None,
) -> Explanation:
    """What was done to get from `a` to `b`. It reads both again, and the pair keeps the answer.

    Args:
        everything: Read every matrix that differs, where a large model would be sampled.
    """
    from weightprint.pipeline.explain import explain_models

    store, specs = Store.open(settings), (spec_of(a), spec_of(b))
    return wait_for(lambda: explain_models(store, *specs, credentials, everything, progress))


def get_lineage(
    model: Spec | None = None,
    *,
    settings: Settings | None = None,
    credentials: Credentials | None = None,
    progress: Progress | None = None,
) -> Lineage:
    """The catalogue's families, or that of one model."""
    session = Session(Store.open(settings), credentials, progress)
    return lineage.get_lineage(session.store, None if model is None else session.resolve(model))


def declare(
    model: Spec,
    *,
    parents: Spec | Sequence[Spec] = (),
    root: bool = False,
    forget: bool = False,
    settings: Settings | None = None,
    credentials: Credentials | None = None,
    progress: Progress | None = None,
) -> Declaration:
    """Record what you know of a model's origin, in place of what was declared before.

    It is held against the weights like any claim, and never overrides them.

    Args:
        parents: One model, or those of a merge.
        root: The model has no parent.
        forget: Withdraw the declaration.
    """
    from weightprint.pipeline.declare import declare as record

    given = _listed(parents)
    if bool(given) + root + forget != 1:
        raise UsageError("Declare one of these: its parents (--parent), --root or --forget.")
    session = Session(Store.open(settings), credentials, progress)
    name, *names = session.resolve_all(model, *given)
    return record(session.store, name, None if forget else names)


def descendants(
    model: Spec,
    *,
    settings: Settings | None = None,
    credentials: Credentials | None = None,
    progress: Progress | None = None,
) -> Descendants:
    """The catalogued models that descend from one, and those that cannot be ruled out."""
    session = Session(Store.open(settings), credentials, progress)
    return lineage.descendants(session.store, session.resolve(model))


def list_models(*, all_versions: bool = False, settings: Settings | None = None) -> list[Model]:
    """The current version of each model, or every version, in the order of the names."""
    return Store.open(settings).catalogue.models(all_versions=all_versions)


def identify(
    source: Spec,
    *,
    against: Spec | Sequence[Spec] = (),
    public: bool = False,
    settings: Settings | None = None,
    credentials: Credentials | None = None,
) -> Identification:
    """A checkpoint's nearest relatives, from a small sample. Nothing is added to the catalogue.

    Args:
        against: Also look among these uncatalogued models: sources, or text files of them.
        public: Also look among widely used base models on the Hub.
    """
    from weightprint.pipeline.identify import identify_source
    from weightprint.pipeline.identify.lists import list_references

    references = list_references(map(spec_of, _listed(against)), public=public)
    store = Store.open(settings)
    return wait_for(lambda: identify_source(store, spec_of(source), credentials, references))


def inspect(
    source: Spec,
    *,
    include: Globs = (),
    exclude: Globs = (),
    require: Globs = (),
    max_tensor_bytes: int | None = None,
    settings: Settings | None = None,
    credentials: Credentials | None = None,
) -> Inspection:
    """A checkpoint's tensors, and what `index` would fetch with these options, from headers."""
    selection = Selection(as_globs(include), as_globs(exclude), as_globs(require), max_tensor_bytes)

    async def read() -> Inspection:
        async with open_source(spec_of(source), credentials, settings=settings) as opened:
            return await inspect_source(opened, selection)

    return wait_for(read)


def pack(
    *models: Spec,
    output: Spec,
    settings: Settings | None = None,
    credentials: Credentials | None = None,
    progress: Progress | None = None,
) -> Packed:
    """Write the models' fingerprints to one file, which any catalogue can index as a source.

    Args:
        output: A local path that ends in `.wprint`.
    """
    from weightprint.pipeline.pack import write_pack

    path = os.fspath(output)
    if not models or re.match(r"\w\w+:/", path) or not path.lower().endswith(PACK_SUFFIX):
        raise UsageError(f"Give one or more models, and a local file that ends in {PACK_SUFFIX}.")
    session = Session(Store.open(settings), credentials, progress)
    return write_pack(session.store, session.resolve_all(*models), Path(path))


def decompose(
    model: Spec,
    *parents: Spec,
    settings: Settings | None = None,
    credentials: Credentials | None = None,
    progress: Progress | None = None,
) -> Merge:
    """Which of the given models a merge was made from, by which method, and with what weights."""
    from weightprint.lineage.tree.decompose import decompose as fit

    session = Session(Store.open(settings), credentials, progress)
    name, *names = session.resolve_all(model, *parents)
    if not names or len({name, *names}) <= len(names):
        raise UsageError(f"Give one or more parents of {name}, each once, and not itself.")
    fingerprints = {parent: session.store.fingerprint(parent) for parent in names}
    return fit(name, session.store.fingerprint(name), fingerprints)


def diff(
    *pairs: tuple[Spec, Spec],
    shift_threshold: float | None = None,
    settings: Settings | None = None,
    credentials: Credentials | None = None,
    progress: Progress | None = None,
) -> Diff:
    """The reasoning diff, revised over pairs of models, each given as (before, after)."""
    if not pairs:
        raise UsageError("A diff needs at least one pair of models.")
    measure = partial(compare, settings=settings, credentials=credentials, progress=progress)
    diffs = []
    for a, b in pairs:
        pair = measure(a, b, shift_threshold=shift_threshold)
        if pair.diff is None:
            raise UsageError(f"{pair.a} and {pair.b} have no rows to line up ({pair.verdict}).")
        diffs.append(pair.diff)
    return revise(diffs)


def verify(
    model: Spec,
    *,
    base: Spec | None = None,
    expect: Kind | None = None,
    exact: bool = False,
    policy: Spec | None = None,
    settings: Settings | None = None,
    credentials: Credentials | None = None,
    progress: Progress | None = None,
) -> Verification:
    """Hold a model against its claimed parent, as both are now. A mismatch is not an error.

    Args:
        base: The parent. By default, each one that the model's card names.
        expect: Pass only if the pair is of this kind.
        exact: Also read both, and hold every value against the rounding of its storage type.
        policy: A TOML file of further rules.
    """
    from weightprint.pipeline.verify import gate
    from weightprint.pipeline.verify.policy import read_policy

    rules = None if policy is None else read_policy(os.fspath(policy))
    session = Session(Store.open(settings), credentials, progress)
    parent = None if base is None else spec_of(base)
    return gate.verify(session, spec_of(model), parent, expect, exact, rules)


def _listed(specs: Spec | Sequence[Spec]) -> list[Spec]:
    return [specs] if isinstance(specs, str | os.PathLike) else list(specs)
