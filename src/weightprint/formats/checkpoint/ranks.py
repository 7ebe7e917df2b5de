"""Refuse what one process of a distributed run saved: a piece of each weight, not a model.

The files do not say along which axis each weight was cut, nor how it was padded.
"""

import posixpath
import re
from collections.abc import Iterable

from weightprint.errors import FormatError, first_few
from weightprint.sources.base import Source

from .side_files import open_if_present

_RANKS = [
    re.compile(rf"(?s)(?:.*/)?{pattern}")
    for pattern in (
        r"model-rank-(\d{1,5})-part-\d+\.safetensors",  # vLLM's and SGLang's sharded state
        r"consolidated\.(\d\d)\.(?:pth|safetensors)",  # Meta
        r"model(\d{1,5})-mp\d+\.safetensors",  # DeepSeek
        r"mp_rank_(\d\d)(?:_\d{3})?/model_optim_rng\.pt",  # Megatron
        r"mp_rank_(\d\d)_model_states\.pt",  # DeepSpeed
        r"layer_\d+-model_(\d\d)-model_states\.pt",
        r"(?:\w+_)?zero_pp_rank_(\d{1,5})_mp_rank_\d+_(?:model|optim)_states\.pt",
        r"model_world_size_\d+_rank_(\d{1,5})\.pt",  # FSDP, as verl saves it
        r"rank(\d{1,5})\.safetensors",  # TensorRT-LLM
    )
]
_FLAT = re.compile(r"(^|\.)_?flat_param(_\d+)?$")

REASON = (
    "tensor-parallel or sharded ranks of one model, each with a piece of every weight. "
    "Merge them with the tool that saved them, or give the model that they were cut from."
)


def peer_of(name: str) -> str | None:
    """The file of another rank, if `name` is named as one of several ranks would be."""
    if not (found := next(filter(None, (each.fullmatch(name) for each in _RANKS)), None)):
        return None
    width = 2 if r"(\d\d)" in found.re.pattern else 1
    other = f"{int(not int(found[1])):0{width}}"
    return name[: found.start(1)] + other + name[found.end(1) :]


def ranks_among(names: Iterable[str]) -> list[str]:
    """A run on one device writes a rank 0 alone, and that is the whole model."""
    present = set(names)
    return sorted(name for name in present if peer_of(name) in present or _is_later(name))


def _is_later(name: str) -> bool:
    """Whether it is surely a rank above 0. `rank16.safetensors` may as well be a LoRA."""
    found = next(filter(None, (each.fullmatch(name) for each in _RANKS[:-1])), None)
    return bool(found and int(found[1]))


def refuse_ranks(location: str, names: Iterable[str]) -> None:
    if ranks := ranks_among(names):
        raise FormatError(f"{location}: {first_few(ranks)}: these are {REASON}")


async def refuse_if_rank(source: Source, name: str) -> None:
    """For a file that was chosen, whose neighbours may not have been listed."""
    if peer := peer_of(name):
        refuse_ranks(source.location, [name, peer][: 1 + bool(await open_if_present(source, peer))])
    # Megatron gives each rank a folder, so the others lie outside the source.
    elif _is_later(path := posixpath.join(source.location.removesuffix(name), name)):
        refuse_ranks(source.location, [path])


def refuse_flat_parameters(location: str, names: Iterable[str]) -> None:
    if flat := [name for name in names if "flat_param" in name and _FLAT.search(name)]:
        raise FormatError(
            f"{location}: {first_few(flat)}: a flat FSDP parameter holds many weights without "
            "their names or shapes. Save the model with a full state dict."
        )
