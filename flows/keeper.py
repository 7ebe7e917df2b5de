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
from weightprint.sources.spec import public_form
from weightprint.tasks.catalogue import catalogue_state, refresh_catalogue
from weightprint.tasks.policy import open_store

log = logging.getLogger(__name__)

LOOK_SECONDS = 10


async def keep_catalogues_current(deployments: Collection[UUID]) -> NoReturn:
    """Those of the stores that these deployments use. Others may be on another machine."""
    shown: dict[str, str] = {}
    told: dict[str, str] = {}
    while True:
        for block in await _store_blocks(deployments):
            try:
                store = open_store((await load_blocks(block, None))[0])
                state = await run_sync(catalogue_state, store, abandon_on_cancel=True)
                if shown.get(store.database.label) != state:
                    shown[store.database.label] = await refresh_catalogue(store)
                told.pop(block, None)
            except Exception as error:  # One bad store must stop neither the others nor `serve`.
                if told.get(block) != (reason := public_form(str(error))):
                    log.warning("A catalogue's artifact was not updated: %s", reason)
                told[block] = reason
        await anyio.sleep(LOOK_SECONDS)


async def _store_blocks(deployments: Collection[UUID]) -> set[str]:
    """An empty name is the environment's store. There are none while the server does not answer."""
    served = DeploymentFilter(id=DeploymentFilterId(any_=list(deployments)))
    try:
        async with get_client() as client:
            found = await client.read_deployments(deployment_filter=served)
    except httpx.HTTPError:
        return set()
    return {str(each.parameters.get("store") or "").strip() for each in found}
