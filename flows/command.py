"""What `weightprint index --prefect` does."""

import logging
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NoReturn

from prefect import get_client
from prefect.logging.configuration import ensure_logging_setup
from prefect.settings import get_current_settings, temporary_settings

from weightprint.errors import WeightprintError
from weightprint.flows.indexing import index_one
from weightprint.flows.server import require_api
from weightprint.pipeline.index.types import IndexRequest
from weightprint.pipeline.session import Session, wait_for
from weightprint.results import Indexed, Model
from weightprint.store.store import Store
from weightprint.tasks.failures import IS_COMMAND

# On a busy machine the embedded server overruns Prefect's own limit of 20 s.
STARTUP_SECONDS = 300
RUN_LOGGERS = ("prefect.flow_runs", "prefect.task_runs")

Outcome = tuple[Indexed, list[WeightprintError]]
Run = Callable[[Session, Sequence[IndexRequest], Callable[[IndexRequest], Model]], Outcome]


def index_as_flows(requests: Sequence[IndexRequest], run: Run = Session.index) -> Outcome:
    """One run of `index-model` for each request, on the embedded server if no API is set."""
    session = Session(Store.open())
    if get_current_settings().api.url:
        require_api()
    embedded = temporary_settings(
        {"server.ephemeral.enabled": True},
        set_defaults={"server.ephemeral.startup_timeout_seconds": STARTUP_SECONDS},
    )
    with embedded, _as_a_command():
        return run(session, requests, _index)


def _index(request: IndexRequest) -> Model:
    """Not in the main thread, where Prefect would put a handler of its own on SIGTERM.

    That one raises wherever the event loop happens to be, so a callback could swallow the signal.
    """
    get_client()  # Starts any embedded server here, where a signal can end the wait for it.
    return wait_for(partial(index_one, request))


def _exit_on_sigterm(*_: object) -> NoReturn:
    """Prefect stops its embedded server at exit, which being killed would skip."""
    sys.exit(128 + signal.SIGTERM)


@contextmanager
def _as_a_command() -> Iterator[None]:
    """Leave errors and warnings for the command to tell, once and with no traceback."""
    ensure_logging_setup()
    with ExitStack() as stack:
        stack.callback(IS_COMMAND.reset, IS_COMMAND.set(True))
        for console in logging.getLogger().handlers:
            console.addFilter(_is_news)
            stack.callback(console.removeFilter, _is_news)
        before = signal.signal(signal.SIGTERM, _exit_on_sigterm)
        stack.callback(signal.signal, signal.SIGTERM, before)
        yield


def _is_news(record: logging.LogRecord) -> bool:
    if record.name in RUN_LOGGERS:
        return record.levelno < logging.ERROR
    return not record.name.startswith("weightprint")
