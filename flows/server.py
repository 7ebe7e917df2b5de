"""The Prefect API that a command talks to: the user's own, or one started on loopback."""

import logging
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import copy_context

from prefect import get_client
from prefect.settings import get_current_settings, temporary_settings

from weightprint.errors import UsageError
from weightprint.sources.spec import public_form

log = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
# Open dashboard tabs hold web sockets, which would otherwise keep the server from stopping.
SHUTDOWN_SECONDS = 5


def require_api() -> None:
    """Raise `UsageError` unless the server at `PREFECT_API_URL` answers."""
    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            address = public_form(str(client.api_url))
            raise UsageError(
                f"The Prefect API at {address} does not answer ({type(error).__name__}). "
                "Start that server, or unset PREFECT_API_URL to have one started for you."
            )


@contextmanager
def prefect_server(port: int) -> Iterator[None]:
    """Use the server at `PREFECT_API_URL`, or run one with its dashboard until the block ends.

    It runs in a thread, so no way of ending this process can leave it behind.
    """
    if get_current_settings().api.url:
        require_api()
        yield
        return

    with ExitStack() as stack:
        listener = stack.enter_context(_listen(port))
        api = f"http://{LOOPBACK}:{listener.getsockname()[1]}/api"
        stack.enter_context(temporary_settings({"api.url": api}))
        import uvicorn
        from prefect.server.api.server import create_app

        try:
            from weightprint.flows.database import writers_take_turns
        except ImportError:  # It builds on names that a later Prefect is free to drop.
            log.warning("With this version of Prefect, a busy server may refuse to submit a run.")
        else:
            stack.enter_context(writers_take_turns())
        server = uvicorn.Server(
            uvicorn.Config(
                create_app(final=True),
                log_config=None,
                access_log=False,
                timeout_graceful_shutdown=SHUTDOWN_SECONDS,
            )
        )
        thread = threading.Thread(
            target=copy_context().run, args=(server.run, [listener]), daemon=True
        )
        thread.start()
        try:
            while not server.started:
                time.sleep(0.1)
                if not thread.is_alive():
                    raise UsageError("The Prefect server did not start. Its log above says why.")
            yield
        finally:
            server.should_exit = True
            thread.join()


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((LOOPBACK, port))
    except OSError as error:
        raise UsageError(
            f"Cannot listen on port {port}: {error.strerror}. Choose another with --port, or, if "
            f"a Prefect server runs there, set PREFECT_API_URL=http://{LOOPBACK}:{port}/api."
        ) from error
