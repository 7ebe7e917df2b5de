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
        r"dp_rank_\d+_tp_rank_(\d\d)_pp_rank_\d+\.pt",  # AWS Neuron
        r"tp(\d{1,5})_sharded_checkpoint\.safetensors",
        r"mp_rank_(\d\d)/model_weights\.ckpt",  # NeMo
        r"reshard-model_part-(\d{1,5})\.pt",  # metaseq
        r"pytorch_model_fsdp_rank(\d{1,5})\.bin",  # FSDP, as Accelerate saves a local state dict
        r"rank(\d{1,5})\.safetensors",  # TensorRT-LLM
    )
]
_RANK_COUNT = re.compile(r"(?s).*(?:-mp|_world_size_)(\d{1,5})(?:_rank_\d+)?\.\w+")
_FLAT = re.compile(r"(^|\.)_?flat_param(_\d+)?$")

REASON = (
    "tensor-parallel or sharded ranks of one model, each with a piece of every weight. "
    "Merge them with the tool that saved them, or give the model that they were cut from."
)


def _rank_in(name: str, patterns: Iterable[re.Pattern[str]] = _RANKS) -> re.Match[str] | None:
    return next(filter(None, (each.fullmatch(name) for each in patterns)), None)


def peer_of(name: str) -> str | None:
    """The file of another rank, if `name` is named as one of several ranks would be."""
    if not (found := _rank_in(name)):
        return None
    width = 2 if r"(\d\d)" in found.re.pattern else 1
    other = f"{int(not int(found[1])):0{width}}"
    return name[: found.start(1)] + other + name[found.end(1) :]


def ranks_among(names: Iterable[str]) -> list[str]:
    """A run on one device writes a rank 0 alone, and that is the whole model."""
    present = set(names)
    return sorted(name for name in present if peer_of(name) in present or _is_piece(name))


def _is_piece(name: str) -> bool:
    """Whether its name alone shows other ranks. `rank16.safetensors` may as well be a LoRA."""
    found, count = _rank_in(name, _RANKS[:-1]), _RANK_COUNT.fullmatch(name)
    return bool(found and (int(found[1]) or (count and int(count[1]) > 1)))


def refuse_ranks(location: str, names: Iterable[str]) -> None:
    if ranks := ranks_among(names):
        raise FormatError(f"{location}: {first_few(ranks)}: these are {REASON}")


async def check_rank(source: Source, name: str) -> list[str]:
    """Refuse a chosen file that is one rank of several, and give a warning if it may be."""
    # Megatron gives each rank a folder, so the others may lie outside the source.
    path = posixpath.join(source.location.removesuffix(name), name)
    peer = peer_of(name)
    if peer and await open_if_present(source, peer):
        refuse_ranks(source.location, [name, peer])
    else:
        refuse_ranks(source.location, [name if peer else path])
    if (found := _rank_in(path)) and not int(found[1]) and not _RANK_COUNT.fullmatch(name):
        return [
            f"{name} is named as rank 0 of a distributed run, and no other rank was found. "
            "If the run had others, this is a piece of each weight, not the model."
        ]
    return []


def refuse_flat_parameters(location: str, names: Iterable[str]) -> None:
    if flat := [name for name in names if "flat_param" in name and _FLAT.search(name)]:
        raise FormatError(
            f"{location}: {first_few(flat)}: a flat FSDP parameter holds many weights without "
            "their names or shapes. Save the model with a full state dict."
        )
