"""The `compare-models` flow."""

from functools import partial

from prefect import flow
from prefect.runtime import flow_run

from weightprint.flows.frame import framed
from weightprint.flows.indexing import index_one
from weightprint.flows.parameters import Text, require_filled
from weightprint.pipeline.resolve import resolve_all
from weightprint.reports.verdicts import pair_sentence
from weightprint.results import Pair
from weightprint.tasks.artifacts import publish_pair
from weightprint.tasks.naming import run_name
from weightprint.tasks.policy import open_store
from weightprint.tasks.runners import LOCAL
from weightprint.tasks.steps import compare_pair, explain_pair, find_model


@flow(
    name="compare-models",
    flow_run_name=lambda: run_name(flow_run.parameters["model_a"], flow_run.parameters["model_b"]),
    persist_result=False,
    result_serializer="json",
)
async def compare_models(
    model_a: Text,
    model_b: Text,
    *,
    runner: Text = LOCAL,
    store: Text = "",
    credentials: Text = "",
    explain: bool = False,
) -> Pair:
    """Tell how two models are related, and what changed from the first to the second.

    Args:
        model_a: A name in the catalogue, or a Hub id, file, folder or URL to index first.
            NAME@1 is the first version of NAME.
        model_b: The same, for the other model.
        runner: Where shards are read: local, dask (a cluster on this machine),
            or a Dask scheduler's address such as tcp://HOST:8786.
        store: The name of a Weightprint Store block. By default the environment's store.
        credentials: The name of a Weightprint Source Credentials block.
        explain: Also read a sample of the weights, to name what was done: LoRA, pruning and so on.
    """
    index = partial(index_one, runner=runner, store=store, credentials=credentials)

    require_filled(model_a=model_a, model_b=model_b)
    async with framed(store, credentials) as run:
        find = partial(find_model, store=run.store, credentials=run.credentials)
        a, b = await resolve_all(open_store(run.store), [model_a, model_b], find, index)
        if explain:
            await explain_pair(a, b, store=run.store, credentials=run.credentials)
        pair = await compare_pair(a, b, store=run.store)
        await publish_pair(pair, store=run.store)
        run.verdict = pair_sentence(pair)
        return pair
