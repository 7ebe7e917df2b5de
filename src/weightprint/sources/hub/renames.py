"""What a repository is called now."""

from collections.abc import Iterable
from contextlib import suppress
from typing import get_args

import anyio
from huggingface_hub import constants

from weightprint.errors import AccessDeniedError, SourceError, SourceNotFoundError
from weightprint.settings import Settings
from weightprint.sources.credentials import Credentials
from weightprint.sources.retries import Cause, RetryPolicy
from weightprint.sources.spec import HubAddress

from .client import open_client

# Nothing waits for these answers, so a Hub that is slow or away gets little time.
SECONDS = 10.0
_ONE_TRY = RetryPolicy(dict.fromkeys(get_args(Cause), 1), 0.0, (SECONDS,))


async def current_ids(
    repositories: Iterable[str], credentials: Credentials, settings: Settings
) -> dict[str, str]:
    """The present id of each repository that the Hub answers for."""
    found: dict[str, str] = {}
    if constants.HF_HUB_OFFLINE:
        return found
    async with open_client(credentials, settings) as client:
        with suppress(SourceError), anyio.move_on_after(SECONDS):
            for repository in repositories:
                with suppress(SourceNotFoundError, AccessDeniedError):
                    pinned = await client.pin(HubAddress(repository), _ONE_TRY)
                    found[repository] = pinned.repository
    return found
