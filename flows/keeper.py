"""Keeps the catalogues' artifacts current when a command, and no flow, changes a store."""

import logging
from collections.abc import Collection
from typing import NoReturn
from uuid import UUID

import anyio
import httpx
from anyio.to_thread import run_sync
from prefect import get_client
from prefect.client.schemas.filters import DeploymentFilter, DeploymentFilterId

from weightprint.flows.parameters import load_blocks
from weightprint.tasks.catalogue import reason_for, refresh_catalogue
from weightprint.tasks.policy import open_store

log = logging.getLogger(__name__)

LOOK_SECONDS = 10
# It shares its process with the server, which a large store that keeps changing must not slow.
REST_RATIO = 4


async def keep_catalogues_current(deployments: Collection[UUID]) -> NoReturn:
    """Those of the stores that these deployments use. Others may be on another machine."""
    told: dict[str, str] = {}
    while True:
        start = anyio.current_time()
        for block in await _store_blocks(deployments):
            try:
                saved, _ = await load_blocks(block, None)
                await refresh_catalogue(await run_sync(open_store, saved, abandon_on_cancel=True))
                told.pop(block, None)
            except Exception as error:  # One bad store must stop neither the others nor `serve`.
                if told.get(block) != (reason := reason_for(error)):
                    log.warning("A catalogue's artifact was not updated: %s", reason)
                told[block] = reason
        await anyio.sleep(max(LOOK_SECONDS, REST_RATIO * (anyio.current_time() - start)))


async def _store_blocks(deployments: Collection[UUID]) -> set[str]:
    """An empty name is the environment's store. There are none while the server does not answer."""
    served = DeploymentFilter(id=DeploymentFilterId(any_=list(deployments)))
    try:
        async with get_client() as client:
            found = await client.read_deployments(deployment_filter=served)
    except httpx.HTTPError:
        return set()
    return {str(each.parameters.get("store") or "").strip() for each in found}
