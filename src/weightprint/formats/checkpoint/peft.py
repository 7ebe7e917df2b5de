"""Which of PEFT's options leave an adapter as its base plus scale × B @ A."""

from collections.abc import Mapping
from typing import Any

from weightprint.errors import first_few
from weightprint.formats.limits import quoted

APPLIED = (
    *("peft_type", "base_model_name_or_path", "revision", "init_lora_weights"),
    *("lora_alpha", "alpha_pattern", "use_rslora", "use_dora", "fan_in_fan_out"),
)
SHOWN_BY_THE_TENSORS = (
    *("r", "rank_pattern", "target_modules", "exclude_modules", "modules_to_save", "bias"),
    *("layers_to_transform", "layers_pattern", "ensure_weight_tying"),
)
WITHOUT_EFFECT = (
    *("task_type", "auto_mapping", "peft_version", "inference_mode", "lora_dropout"),
    *("runtime_config", "merge_weights"),
    # Each of these counts only where another option turns it on.
    *("megatron_core", "qalora_group_size", "eva_config"),
    *("loftq_config", "corda_config", "astra_config", "lora_ga_config"),
)
KEEP_THE_BASE = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
"""Values of `init_lora_weights`. Others subtract from the base what the adapter starts with."""


def obstacle(config: Mapping[str, Any]) -> str | None:
    """Why an adapter with this config cannot be applied. An option that is off is no reason."""
    if (kind := str(config.get("peft_type") or "LORA")).upper() != "LORA":
        return f"it is {quoted(kind)}, not LoRA"
    if (start := str(config.get("init_lora_weights")).lower()) not in KEEP_THE_BASE:
        return f"its init_lora_weights, {quoted(start)}, may have changed the base before training"
    known = {*APPLIED, *SHOWN_BY_THE_TENSORS, *WITHOUT_EFFECT}
    if used := [key for key, value in config.items() if value and key not in known]:
        return f"it uses {first_few(used)}"
    return None
