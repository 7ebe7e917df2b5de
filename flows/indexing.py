"""The `index-model` flow."""

from dataclasses import asdict, replace

from anyio.to_thread import run_sync
from prefect import flow, get_run_logger
from prefect.runtime import flow_run

from weightprint.errors import UsageError, first_few
from weightprint.flows.frame import Run, framed
from weightprint.flows.parameters import Text, Texts, load_blocks, require_filled
from weightprint.flows.requests import by_source_or_name, handed_over, handing_over
from weightprint.pipeline.index.packs import each_member
from weightprint.pipeline.index.types import IndexRequest
from weightprint.pipeline.unread import unread_among
from weightprint.reports.verdicts import replacement_sentence
from weightprint.reports.wording import printable
from weightprint.results import Indexed, Model
from weightprint.sources.spec import public_form
from weightprint.tasks.artifacts import publish_summary
from weightprint.tasks.events import announce_model
from weightprint.tasks.fanout import fingerprint_shards
from weightprint.tasks.naming import run_name
from weightprint.tasks.policy import open_store, reveal
from weightprint.tasks.runners import LOCAL
from weightprint.tasks.steps import (
    declare_parents,
    find_model,
    merge_shards,
    plan_model,
    record_lineage,
)


@flow(
    name="index-model",
    flow_run_name=lambda: run_name(flow_run.parameters["model"]),
    persist_result=False,
    # Even so, Prefect stores the error of a failed run, by default as a pickle.
    result_serializer="json",
)
async def index_model(
    model: Text,
    name: Text = "",
    include: Texts = (),
    exclude: Texts = (),
    force: bool = False,
    bgz7: Text = "",
    runner: Text = LOCAL,
    *,
    store: Text = "",
    credentials: Text = "",
    require: Texts = (),
    max_tensor_bytes: int = 0,
    allow_nonfinite: bool = False,
    sha256: bool = False,
    parents: Texts = (),
    base: Text = "",
    member: Text = "",
) -> Indexed:
    """Fingerprint a checkpoint and record its lineage against the catalogue.

    Args:
        model: A Hub id such as HuggingFaceTB/SmolLM2-135M, a file, a folder or a URL; or
            else a name in the catalogue, to index its source again.
            Prefect stores what you type here, so do not give a signed URL.
        name: The model's name in the catalogue. By default its Hub id, folder or file name.
        include: Read only the tensors that match these globs. If the model is catalogued, this
            selection replaces its current version: give it a name of its own to keep both.
        exclude: Leave out the tensors that match these globs. As with include, the selection
            replaces a catalogued model's current version.
        force: Read every shard again, even if it has not changed. With a name that belongs to
            another model, this source replaces that model's current version.
        bgz7: A folder in which to write a bgz7 file for each shard.
        runner: Where shards are read: local, dask (a cluster on this machine),
            or a Dask scheduler's address such as tcp://HOST:8786.
        store: The name of a Weightprint Store block. By default the environment's store.
        credentials: The name of a Weightprint Source Credentials block.
        require: Fail unless each of these globs matches a tensor.
        max_tensor_bytes: Skip any larger tensor, with a warning. 0 means no limit.
        allow_nonfinite: Take NaN and Inf as 0, with a warning, rather than fail.
        sha256: Also record the SHA-256 of each weight file.
        parents: Declare what it was made from: names in the catalogue, or sources to index first.
        base: The model to apply an adapter to, in place of any that it names.
        member: Index only the model that has this name in a pack. By default, all of them.
    """
    typed = IndexRequest(
        model,
        name=name or None,
        include=include,
        exclude=exclude,
        force=force,
        bgz7=bgz7 or None,
        require=require,
        max_tensor_bytes=max_tensor_bytes or None,
        allow_nonfinite=allow_nonfinite,
        sha256=sha256,
        base=base or None,
        member=member or None,
    )
    async with framed(store, credentials, anew=force) as run:
        opened = open_store(run.store)
        if (request := handed_over()) is None:
            require_filled(model=model)
            request = await by_source_or_name(opened, typed, reveal(run.credentials))
        members = await each_member(opened, request, reveal(run.credentials))
        if len(members) <= 1:
            declared = [await _name_of(parent, runner, store, credentials) for parent in parents]
            return await _index(run, request, declared, runner)
        if parents:
            raise UsageError("Parents are for one model. Choose one of the pack's with `member`.")
        indexed = _joined([await run_request(each, runner, store, credentials) for each in members])
        run.verdict = f"Indexed the pack's models: {first_few(m.name for m in indexed.models)}."
        return indexed


async def _index(run: Run, request: IndexRequest, parents: list[str], runner: str) -> Indexed:
    where, secrets, opened = run.store, run.credentials, open_store(run.store)
    plan = await plan_model(request, store=where, credentials=secrets)
    results = await fingerprint_shards(plan, store=where, credentials=secrets, runner=runner)
    before = await run_sync(opened.catalogue.survey, [plan.name])
    model = await merge_shards(plan, results, store=where, credentials=secrets)
    replaced = [note for old in before.versions if (note := replacement_sentence(old.model, model))]
    for note in replaced:
        get_run_logger().warning("%s", printable(note))
    pairs = await record_lineage(model, store=where)
    if parents:
        await declare_parents(model.name, parents, store=where)
    await announce_model(model, pairs, store=where)
    noted = replace(model, warnings=(*replaced, *model.warnings))
    run.verdict = await publish_summary(noted, pairs, store=where)
    unread = await run_sync(lambda: tuple(unread_among(opened, [model])))
    return Indexed(models=(model,), pairs=tuple(pairs), unread=unread)


def _joined(runs: list[Indexed]) -> Indexed:
    pairs = {frozenset((pair.a, pair.b)): pair for run in runs for pair in run.pairs}
    return Indexed(
        models=tuple(model for run in runs for model in run.models),
        pairs=tuple(pairs.values()),
        unread=tuple(each for run in runs for each in run.unread),
    )


async def _name_of(model: str, runner: str, store: str, credentials: str) -> str:
    """The catalogue's name for a model. A source is indexed first, in a subflow."""
    where, secrets = await load_blocks(store, credentials)
    found = await find_model(model, store=where, credentials=secrets)
    if isinstance(found, IndexRequest):
        return (await index_one(found, runner, store, credentials)).name
    return found


async def index_one(
    request: IndexRequest, runner: str = LOCAL, store: str = "", credentials: str = ""
) -> Model:
    """`run_request`, for a request that stands for one model."""
    return (await run_request(request, runner, store, credentials)).models[0]


async def run_request(
    request: IndexRequest, runner: str = LOCAL, store: str = "", credentials: str = ""
) -> Indexed:
    """Run `index-model` for a request, without showing Prefect the signature of its URL."""
    options = {name: value for name, value in asdict(request).items() if value is not None}
    model, base = public_form(options.pop("source")), public_form(options.pop("base", ""))
    with handing_over(request):
        indexed: Indexed = await index_model(
            model, runner=runner, store=store, credentials=credentials, base=base, **options
        )
    return indexed
