"""Rechecking a catalogue. A model that has not changed costs Prefect no task and no run."""

from collections.abc import Sequence
from dataclasses import replace

import anyio
from prefect import get_run_logger

from weightprint.blocks import SourceCredentials, WeightprintStore
from weightprint.concurrency import map_at_once
from weightprint.pipeline.index.types import IndexRequest
from weightprint.pipeline.watch import recheck
from weightprint.pipeline.watch.recheck import Indexer, Outcome, Rechecks, confirm_unchanged
from weightprint.reports.wording import printable
from weightprint.results import Model
from weightprint.sources.spec import public_form
from weightprint.tasks.failures import for_the_form
from weightprint.tasks.policy import open_store, reveal, step

# A recheck mostly waits for headers. More at once would eat into the Hub's request quota.
RECHECKS_AT_ONCE = 4


@step()
async def list_sources(
    watch: Sequence[str],
    force: bool,
    *,
    store: WeightprintStore | None = None,
    credentials: SourceCredentials | None = None,
) -> Rechecks:
    """Every catalogued source, then the new ones under the watch list and `watch`."""
    rechecks = await recheck.list_rechecks(
        open_store(store), reveal(credentials), force=force, watch=watch
    )
    for warning in rechecks.warnings:
        get_run_logger().warning("%s", printable(warning))
    return rechecks


async def recheck_sources(
    rechecks: Rechecks,
    index: Indexer,
    *,
    store: WeightprintStore | None = None,
    credentials: SourceCredentials | None = None,
) -> list[Outcome]:
    """What became of each source. Only new and changed ones are given to `index`."""
    opened, secrets, log = open_store(store), reveal(credentials), get_run_logger()
    one_at_a_time = anyio.Lock()  # One model already uses every core.

    async def index_if_changed(request: IndexRequest) -> Model:
        if model := await confirm_unchanged(opened, request, secrets):
            return model
        async with one_at_a_time:
            return await index(request)

    async def attempt(request: IndexRequest) -> Outcome:
        try:
            return await recheck.recheck(opened, request, secrets, index_if_changed)
        except Exception as error:  # Whatever one model does, the others get their turn.
            source = public_form(request.source)
            log.exception("Rechecking %s failed", printable(source))
            return Outcome(source=source, name=request.name, status="failed", detail=repr(error))

    done = await map_at_once(attempt, rechecks.requests, RECHECKS_AT_ONCE)
    outcomes = (*rechecks.problems, *done)
    advised = (replace(outcome, detail=for_the_form(outcome.detail)) for outcome in outcomes)
    return sorted(advised, key=lambda outcome: outcome.name or outcome.source)
