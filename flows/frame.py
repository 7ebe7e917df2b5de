"""What every flow does around its own work."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import httpx
from prefect import get_run_logger

from weightprint.blocks import SourceCredentials, WeightprintStore
from weightprint.errors import WeightprintError
from weightprint.flows.parameters import load_blocks
from weightprint.reports.wording import printable
from weightprint.sources.spec import public_form
from weightprint.tasks.catalogue import catalogue_address, catalogue_key, refresh_catalogue
from weightprint.tasks.failures import advising_the_form
from weightprint.tasks.policy import open_store

_is_subflow = ContextVar("is_subflow", default=False)


@dataclass
class Run:
    store: WeightprintStore | None
    credentials: SourceCredentials | None
    verdict: str = ""
    """The last line that the run logs. For one that fails, that is its error."""


@asynccontextmanager
async def framed(store: str, credentials: str) -> AsyncIterator[Run]:
    """Load the blocks. Afterwards update the catalogue's artifact, and log the verdict."""
    with advising_the_form():
        run = Run(*await load_blocks(store, credentials))
        is_subflow, token = _is_subflow.get(), _is_subflow.set(True)
        try:
            yield run
        except WeightprintError:  # It may have indexed models before it failed.
            await _point_to_catalogue(run, refresh=not is_subflow)
            raise
        finally:
            _is_subflow.reset(token)
    await _point_to_catalogue(run, refresh=not is_subflow)
    get_run_logger().info("%s", printable(run.verdict))


async def _point_to_catalogue(run: Run, *, refresh: bool) -> None:
    """What the run found still stands if this fails."""
    try:
        store = open_store(run.store)
        if refresh:
            await refresh_catalogue(store)
        place = catalogue_address(store) or f"the artifact {catalogue_key(store)}"
        get_run_logger().info("The whole catalogue: %s", place)
    except (WeightprintError, httpx.HTTPError) as error:
        reason = printable(public_form(str(error)))
        get_run_logger().warning("The catalogue's artifact was not updated: %s", reason)
