"""How a run tells of an expected error: with no traceback, and in the words of its form."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import fields

from weightprint.errors import WeightprintError
from weightprint.pipeline.index.types import IndexRequest

IS_COMMAND = ContextVar("is_command", default=False)
"""Whether the flows were started by `weightprint index --prefect`, whose user has flags."""

_OF_INDEX = {
    field.name: f"index-model's parameter `{field.name}`" for field in fields(IndexRequest)
}
PARAMETERS = _OF_INDEX | {name: f"the parameter `{name}`" for name in ("base", "exact")}
BLOCK_FIELDS = {
    "WEIGHTPRINT_DATABASE_URL": "store block's `database_url`",
    "WEIGHTPRINT_FILES_URL": "store block's `files_url`",
    "WEIGHTPRINT_FILES_OPTIONS": "store block's `files_options`",
    "WEIGHTPRINT_BEARER_TOKENS": "credentials block's `bearer_tokens`",
    "HF_TOKEN": "credentials block's `hub_token`",
}
# The advice to index an adapter with its base, up to the flag.
_INDEX_COMMAND = re.compile(r"(?<=: )weightprint index (.+?) (?=--base MODEL)")
# A flag that starts a word, with its placeholder. A path such as `models--base--name` has none.
_FLAG = re.compile(r"(?<![^\s(])--([a-z][a-z0-9-]*)(?: (?:MODEL|NAME)\b)?")
# An error passes through a task and then its flow, and must gain the block's field only once.
_VARIABLE = re.compile(rf"\b({'|'.join(BLOCK_FIELDS)})\b(?! \(or )")


def drop_traceback(record: logging.LogRecord) -> bool:
    """A log filter. A `WeightprintError` says all there is to say, and a traceback buries it."""
    if record.exc_info and isinstance(record.exc_info[1], WeightprintError):
        record.exc_info = None
    return True


def for_the_form(advice: str) -> str:
    """Name the parameter for each flag that has one, and the block's field for each variable."""
    if IS_COMMAND.get():
        return advice
    advice = _INDEX_COMMAND.sub(r"run index-model on \1 with ", advice)
    advice = _FLAG.sub(lambda flag: PARAMETERS.get(flag[1].replace("-", "_"), flag[0]), advice)
    return _VARIABLE.sub(lambda found: f"{found[0]} (or the {BLOCK_FIELDS[found[0]]})", advice)


@contextmanager
def advising_the_form() -> Iterator[None]:
    try:
        yield
    except WeightprintError as error:
        error.args = (for_the_form(str(error)),)
        raise
