"""Tell an adapter from a model, and read the settings that its tool saved with it."""

import json
import posixpath
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from weightprint.errors import FormatError, first_few
from weightprint.formats import metadata
from weightprint.formats.limits import quoted
from weightprint.formats.model import Adapter, StoredTensor
from weightprint.sources.base import Source

from . import peft
from .files import Component
from .shards import Contents
from .side_files import open_if_present, read_json

PEFT_PREFIX = "base_model.model."
FACTOR = re.compile(
    r"(?P<module>.+?)(\.weight)?[._]lora(_linear_layer)?[._](embedding_)?"
    r"(?P<side>[AB]|[ab]|down|up)(\.(?!bias$)\w+)??(\.weight)?"
)
"""As PEFT, diffusers, kohya, MLX and llama.cpp name them. Some keep the adapter's own name."""
OTHER_KINDS = {
    "LoHa": r"hada_w[12]_[ab]",
    "LoKr": r"lokr_w[12](_[ab])?",
    "OFT": r"oft_(blocks|diag|R\.weight)|boft_[Rs]",
    "IA3": r"ia3_l|on_input",
    "VeRA": r"vera_lambda_[bd]",
    "a list of differences": r"diff(_b)?",
}
OTHER_PART = re.compile(rf"(?P<module>.+)\.(?P<part>{'|'.join(OTHER_KINDS.values())})")
FLATTENED = re.compile(r"(?P<module>(lora_(unet|transformer|te\d?)|lycoris)_[^.]+)\..+")
"""A module of kohya's or LyCORIS's, whatever its algorithm."""
STOCK_NAME = re.compile(r"adapter_model.*|(\d+_)?adapters\.safetensors")
DIFFUSERS_KEY = "lora_adapter_metadata"
GGUF_KEYS = ("type", "lora.alpha", "lora.task_name", "lora.prompt_prefix")
UNSCALED = re.compile(
    r"(unet|diffusion_model|text_encoder(_\d)?|\w*blocks?)\.|transformer\.(?!h\.)|lora_"
)
"""The modules of diffusion models, whose loaders take the scale to be 1 where a file gives none."""
_IN_A_LAYER = re.compile(r"[._]\d+[._]")
_ADDED_TO_A_LAYER = re.compile(r"(?i)[._]\d+(?=[._]).*(?<![a-z])(lora|adapter)")


async def read_adapter(
    source: Source, component: Component, contents: Contents, warnings: list[str]
) -> Adapter | None:
    """None for a model. An adapter that cannot be applied is returned with its `obstacle`."""
    if contents.metadata.get("general.type") == "adapter":
        return _llama_cpp(contents.metadata)
    file_name, tensors = posixpath.basename(component.files[0]), contents.tensors
    adapted = {name: module for name in tensors if (module := _adapted_module(name))}
    if not adapted and not STOCK_NAME.fullmatch(file_name):
        _refuse_unknown_layout(source.location, tensors)
        return None
    sides = {match["side"] for name in adapted if (match := FACTOR.fullmatch(name))}
    has_own_scale = DIFFUSERS_KEY in contents.metadata or not sides.isdisjoint(("down", "up"))
    config_name = component.beside("adapter_config.json")
    if not has_own_scale and (file := await open_if_present(source, config_name)):
        config = await read_json(file)
        is_mlx = "lora_parameters" in config and "peft_type" not in config
        return _mlx(config) if is_mlx else _peft(file.location, config)
    if file_name.startswith("adapter_model") and not has_own_scale:
        raise FormatError(
            f"{source.location}: this is an adapter, but the adapter_config.json that names its "
            "base and its scale is missing. Put it beside the weights."
        )
    if _is_a_model(tensors, adapted):
        if sides:
            warnings.append("This model holds LoRA factors too. They are read as they are.")
        return None
    return _without_config(source.location, contents, sides)


def _adapted_module(name: str) -> str | None:
    match = "lora" in name and FACTOR.fullmatch(name)
    match = match or OTHER_PART.fullmatch(name) or FLATTENED.fullmatch(name)
    return match["module"] if match else None


def _refuse_unknown_layout(location: str, tensors: Mapping[str, StoredTensor]) -> None:
    """A model may have adapters in its layers, but it has other matrices there too."""
    names = [name for name, t in tensors.items() if _is_matrix(t) and _IN_A_LAYER.search(name)]
    if names and all(map(_ADDED_TO_A_LAYER.search, names)):
        raise FormatError(
            f"{location}: this is an adapter in a layout that is not known: {first_few(names)}. "
            "Merge it into its base with the tool that made it, and index the result."
        )


def _is_matrix(tensor: StoredTensor) -> bool:
    return sum(length > 1 for length in tensor.shape) > 1


def _is_a_model(tensors: Mapping[str, StoredTensor], adapted: Mapping[str, str]) -> bool:
    """Whether there are weights for most adapted modules. An adapter may save a head too."""
    modules = set(adapted.values())
    weights = [
        name
        for name, tensor in tensors.items()
        if name not in adapted and _is_matrix(tensor)
        if _IN_A_LAYER.search(name) or name.replace(".base_layer", "").rpartition(".")[0] in modules
    ]
    return 2 * len(weights) > len(modules) or not modules


def _peft(location: str, config: Mapping[str, Any]) -> Adapter:
    return replace(metadata.parse_adapter(location, config), obstacle=peft.obstacle(config))


def _mlx(config: Mapping[str, Any]) -> Adapter:
    """Its config is the trainer's whole command line, of which the loader reads two entries."""
    model, kind = config.get("model"), config.get("fine_tune_type", "lora")
    adapter = Adapter(model if isinstance(model, str) else None, tool="MLX", dora=kind == "dora")
    settings = config["lora_parameters"]
    if kind not in ("lora", "dora", "full"):
        return replace(adapter, obstacle=f"its fine_tune_type is {quoted(kind)}")
    if not isinstance(settings, dict) or type(settings.get("scale")) not in (int, float):
        return replace(adapter, obstacle="its lora_parameters give no scale")
    known = ("rank", "scale", "dropout", "keys", "alpha")  # The loader ignores `alpha`.
    if used := [key for key, value in settings.items() if value and key not in known]:
        return replace(adapter, obstacle=f"it uses {first_few(used)}")
    return replace(adapter, scale=settings["scale"])


def _llama_cpp(keys: Mapping[str, object]) -> Adapter:
    alpha, kind = keys.get("adapter.lora.alpha", 0), keys.get("adapter.type")
    adapter = Adapter(None, tool="llama.cpp")
    own = [key for key in keys if key.startswith("adapter.")]
    if kind != "lora":
        return replace(adapter, obstacle=f"its adapter.type is {quoted(kind)}, not lora")
    if used := [key for key in own if key.removeprefix("adapter.") not in GGUF_KEYS]:
        return replace(adapter, obstacle=f"it uses {first_few(used)}")
    if not isinstance(alpha, int | float):
        return replace(adapter, obstacle="its alpha is not a number")
    return replace(adapter, alpha=alpha) if alpha else replace(adapter, scale=1)


def _without_config(location: str, contents: Contents, sides: set[str]) -> Adapter:
    """One file, as kohya, diffusers and ComfyUI have it. The scale is 1 unless it says more."""
    adapter = Adapter(None, tool="kohya" if "down" in sides else "diffusers", scale=1)
    parts = {match["part"] for name in contents.tensors if (match := OTHER_PART.fullmatch(name))}
    for kind, pattern in OTHER_KINDS.items():
        if any(re.fullmatch(pattern, part) for part in parts):
            return replace(adapter, kind=kind, obstacle=f"it is {kind}, not plain LoRA")
    if (saved := contents.metadata.get(DIFFUSERS_KEY)) is not None:
        return _diffusers(location, adapter, str(saved))
    has_alphas = any(name.endswith(".alpha") for name in contents.tensors)
    is_unscaled = not sides & {"a", "b"} and all(map(UNSCALED.match, contents.tensors))
    is_pefts = any(name.startswith(PEFT_PREFIX) for name in contents.tensors)
    if not has_alphas and (is_pefts or not (is_unscaled or sides <= {"down", "up"})):
        cause = "the adapter_config.json with its scale is missing"
        return replace(adapter, tool="PEFT", obstacle=cause)
    return adapter


def _diffusers(location: str, adapter: Adapter, saved: str) -> Adapter:
    """The metadata holds PEFT's config for each component: `unet.lora_alpha`."""
    try:
        entries = json.loads(saved).items()
    except (ValueError, AttributeError, RecursionError):
        return replace(adapter, obstacle=f"its {DIFFUSERS_KEY} cannot be read")
    configs: dict[str, dict[str, Any]] = {}
    for key, value in entries:
        component, dot, option = key.rpartition(".")
        configs.setdefault(component + dot, {})[option] = value
    components = {prefix: _peft(location, config) for prefix, config in configs.items()}
    obstacle = next((each.obstacle for each in components.values() if each.obstacle), None)
    return replace(adapter, components=components, obstacle=obstacle)
