"""What the flows' parameters have in common.

Prefect stores parameters in the clear, so they name secrets and never hold them.
"""

from collections.abc import Iterable
from typing import Annotated, TypeVar

from prefect.blocks.core import Block
from pydantic import BeforeValidator, WithJsonSchema

from weightprint.blocks import SourceCredentials, WeightprintStore
from weightprint.errors import UsageError


def _trimmed(text: object) -> object:
    """The form's boxes take Enter as a new line, and pasted text brings spaces with it."""
    return text.strip() if isinstance(text, str) else "" if text is None else text


def _listed(texts: str | Iterable[str] | None) -> list[object]:
    """One string stands for a list of it. A row left blank in the Run form means nothing."""
    return list(filter(None, map(_trimmed, [texts] if isinstance(texts, str) else texts or ())))


# The Run form draws `None` badly. So "not given" is empty, and Python may still pass None.
Text = Annotated[str, BeforeValidator(_trimmed)]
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


def require_filled(**parameters: str) -> None:
    """An empty model would be read as a path: the folder in which the flow runs."""
    for name, text in parameters.items():
        if not text:
            raise UsageError(f"The parameter `{name}` is blank. Give a model's name or source.")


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
            "Give the name of one on the dashboard's Blocks page, or none to use the environment."
        ) from None
