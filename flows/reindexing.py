"""The `reindex-catalog` flow."""

from functools import partial

from prefect import flow, get_run_logger

from weightprint.errors import SourceError, first_causes
from weightprint.flows.frame import framed
from weightprint.flows.indexing import index_one
from weightprint.flows.parameters import Text, Texts
from weightprint.pipeline.watch.recheck import Outcome
from weightprint.reports.wording import printable
from weightprint.tasks.artifacts import publish_outcomes
from weightprint.tasks.rechecks import list_sources, recheck_sources
from weightprint.tasks.runners import LOCAL


@flow(name="reindex-catalog", persist_result=False, result_serializer="json")
async def reindex_catalog(
    force: bool = False,
    *,
    watch: Texts = (),
    runner: Text = LOCAL,
    store: Text = "",
    credentials: Text = "",
) -> list[Outcome]:
    """Recheck every catalogued source and the watch list, and index what is new or changed.

    Args:
        force: Read every model again, even if it has not changed.
        watch: Folders, bucket prefixes or Hub ids to search for models, beside the watch list.
        runner: Where shards are read: local, dask (a cluster on this machine),
            or a Dask scheduler's address such as tcp://HOST:8786.
        store: The name of a Weightprint Store block. By default the environment's store.
        credentials: The name of a Weightprint Source Credentials block.
    """
    index = partial(index_one, runner=runner, store=store, credentials=credentials)

    async with framed(store, credentials, anew=True) as run:
        where, secrets = run.store, run.credentials
        sources = await list_sources(watch, force, store=where, credentials=secrets)
        outcomes = await recheck_sources(sources, index, store=where, credentials=secrets)
        run.verdict = await publish_outcomes(outcomes, store=where)
        failed = [f"{o.name or o.source}: {o.detail}" for o in outcomes if o.status == "failed"]
        if failed:
            get_run_logger().info("%s", printable(run.verdict))
            raise SourceError(f"{len(failed)} of {len(outcomes)} failed.\n{first_causes(failed)}")
        return outcomes
