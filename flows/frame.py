"""What every flow does around its own work."""

from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass

import httpx
from prefect import get_run_logger

from weightprint.blocks import SourceCredentials, WeightprintStore
from weightprint.errors import DamagedStoreError, WeightprintError
from weightprint.flows.parameters import load_blocks
from weightprint.reports.wording import printable
from weightprint.tasks.catalogue import (
    IS_PUT_OFF,
    catalogue_page,
    dashboard_address,
    update_catalogue,
)
from weightprint.tasks.failures import advising_the_form
from weightprint.tasks.policy import open_store


@dataclass
class Run:
    store: WeightprintStore | None
    credentials: SourceCredentials | None
    verdict: str = ""
    """The last line that the run logs. For one that fails, that is its error."""


@asynccontextmanager
async def framed(store: str, credentials: str, *, anew: bool = False) -> AsyncIterator[Run]:
    """Load the blocks. Afterwards update the catalogue's artifact, and log the verdict.

    Args:
        anew: As for `refresh_catalogue`.
    """
    with advising_the_form():
        run = Run(*await load_blocks(store, credentials))
        try:
            with ExitStack() as stack:
                stack.callback(IS_PUT_OFF.reset, IS_PUT_OFF.set(True))
                yield run
        except WeightprintError as error:  # It may have indexed models before it failed.
            await _lead_to_catalogue(run, anew=isinstance(error, DamagedStoreError) or anew)
            raise
    await _lead_to_catalogue(run, anew=anew)
    get_run_logger().info("%s", printable(run.verdict))


async def _lead_to_catalogue(run: Run, *, anew: bool) -> None:
    with suppress(WeightprintError, httpx.HTTPError):  # The run has told of either already.
        await update_catalogue(store := open_store(run.store), anew=anew)
        if address := dashboard_address(await catalogue_page(store)):
            get_run_logger().info("The whole catalogue: %s", address)
