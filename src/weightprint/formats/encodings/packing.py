"""A quantized weight that takes several tensors: its codes, and companions such as scales."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from weightprint.formats.model import Matrix, StoredTensor

from .base import ceil_div


class UndecodableError(Exception):
    """These tensors fit no known layout. The weight is then skipped, with this as the reason."""


@dataclass(frozen=True)
class Group:
    name: str
    """The weight's name before it was packed."""
    codes: StoredTensor
    parts: Mapping[str, StoredTensor]
    """Its scales and the like, by the job that they do."""
    config: Mapping[str, Any]
    """The model's `quantization_config`."""
    contents: dict[str, bytes] = field(default_factory=dict)
    """The bytes of the small parts that describe the layout."""
    input_first: bool = False
    """Whether it is a stack of experts that is [expert, in, out]."""

    def expect(self, *required: str, optional: tuple[str, ...] = ()) -> None:
        """A part that a decoder would ignore is as bad as one that is missing."""
        if unknown := self.parts.keys() - {*required, *optional}:
            raise UndecodableError(f"the meaning of {self.parts[min(unknown)].name} is not known")
        if missing := [part for part in required if part not in self.parts]:
            raise UndecodableError(f"its {missing[0]} tensor is missing")


@dataclass(frozen=True)
class Packing:
    """How one quantizer spreads a weight over several tensors."""

    recognizes: Callable[[Group], bool]
    matrices: Callable[[Group], list[Matrix]]
    """Raises `UndecodableError` if the tensors do not fit together."""
    codes: tuple[str, ...] = ()
    """What it calls the tensor that holds the codes, after the module's name."""
    companions: Mapping[str, str] = field(default_factory=dict)
    """What it calls each other tensor, with the key that this gets in `Group.parts`."""


def require_fit(tensor: StoredTensor, fits: bool) -> None:
    if not fits:
        raise UndecodableError(
            f"{tensor.name} ({tensor.dtype} {list(tensor.shape)}) fits no known layout"
        )


def block_length(length: int, blocks: int, stated: object, *, ragged_first: bool = False) -> int:
    """How many of `length` values share a scale, or 0 if `blocks` scales cannot cover them.

    Where the config is silent, blocks are even, or a power of two with a short one last.
    """
    even = length // blocks if length % blocks == 0 else 0
    ragged = 2 ** math.ceil(math.log2(ceil_div(length, blocks)))
    for size in (stated, ragged, even) if ragged_first else (stated, even, ragged):
        if isinstance(size, int) and size > 0 and ceil_div(length, size) == blocks:
            return size
    return 0
