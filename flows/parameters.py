"""What the flows' parameters have in common.

Prefect stores parameters in the clear, so they name secrets and never hold them.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Annotated, TypeVar

from prefect.blocks.core import Block
from pydantic import BeforeValidator, WithJsonSchema

from weightprint.blocks import SourceCredentials, WeightprintStore
from weightprint.errors import UsageError
from weightprint.sources.spec import public_form


def _listed(texts: str | Iterable[str] | None) -> list[str]:
    """One string stands for a list of it. A row left blank in the Run form means nothing."""
    return [text for text in ([texts] if isinstance(texts, str) else texts or ()) if text]


# The Run form draws `None` badly. So "not given" is empty, and Python may still pass None.
Text = Annotated[str, BeforeValidator(lambda text: "" if text is None else text)]
Texts = Annotated[
    tuple[str, ...],
    BeforeValidator(_listed),
    # The server checks `-p include=GLOB` against this schema, before any validator sees it.
    WithJsonSchema(
        {
            "anyOf": [
                {"title": "A list", "type": "array", "items": {"type": "string"}},
                {"title": "Just one", "type": "string"},
            ]
        }
    ),
]

AnyBlock = TypeVar("AnyBlock", bound=Block)

_signed_sources: ContextVar[tuple[str, ...]] = ContextVar("signed_sources", default=())


async def load_blocks(
    store: str | None, credentials: str | None
) -> tuple[WeightprintStore | None, SourceCredentials | None]:
    return await _load(WeightprintStore, store), await _load(SourceCredentials, credentials)


async def _load(kind: type[AnyBlock], name: str | None) -> AnyBlock | None:
    if not name:
        return None
    try:
        return await kind.aload(name)
    except ValueError:  # Its text may quote the block's fields.
        raise UsageError(
            f"Cannot load a {kind.get_block_type_name()} block named {name!r}. "
            "See: prefect block ls"
        ) from None


@contextmanager
def signature_withheld(source: str) -> Iterator[str]:
    """The form of a source to pass to a flow that is called in this block."""
    token = _signed_sources.set((source, *_signed_sources.get()))
    try:
        yield public_form(source)
    finally:
        _signed_sources.reset(token)


def with_signature(source: str) -> str:
    """What `signature_withheld` was given, inside the flow that got the other form."""
    return next((one for one in _signed_sources.get() if public_form(one) == source), source)
