"""The half of `benchmarks.calibrated` that needs PyTorch: llm-compressor quantizes real models.

    python calibrated_writers.py MODEL FOLDER LAYERS CASE...

FOLDER gets `base` (the model's first LAYERS layers, or all for 0) and one folder for each case.
A case is a recipe of `RECIPES`, or `RECIPE+EDIT`, where the edit of `EDITS` is made first.
"""

import copy
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import peft
import torch
import transformers
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform.awq import AWQMapping, AWQModifier
from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier

LENGTH = 256
NEOX_SMOOTHING = [
    (["re:.*query_key_value$"], "re:.*input_layernorm$"),
    (["re:.*dense_h_to_4h$"], "re:.*post_attention_layernorm$"),
]
"""llm-compressor has no mappings of its own for GPT-NeoX."""


class Recipe(NamedTuple):
    method: str = "gptq"
    bits: int = 4
    group: int | None = 64
    """None gives each row one scale."""
    symmetric: bool = True
    order: str | None = "static"
    damping: float = 0.01
    samples: int = 16
    activations: bool = False
    """Quantizes the inputs too, for which the weights are stored as I8."""


RECIPES = {
    "gptq4": Recipe(),
    "gptq4-unordered": Recipe(order=None),
    "gptq4-regrouped": Recipe(order="group", symmetric=False),
    "gptq4-rows": Recipe(group=None),
    "gptq4-scant": Recipe(samples=2),
    "gptq4-ample": Recipe(samples=96),
    "gptq4-damped": Recipe(damping=0.1),
    "gptq4-underdamped": Recipe(damping=0.001),
    "gptq8": Recipe(bits=8, group=None),
    "gptq8-unordered": Recipe(bits=8, order=None),
    "awq4": Recipe("awq", symmetric=False, samples=4),
    "w8a8": Recipe(bits=8, group=None, activations=True),
    "w8a8-smoothed": Recipe("smoothquant", bits=8, group=None, activations=True),
    "nearest4": Recipe("nearest", samples=1),
    "nearest8": Recipe("nearest", bits=8, group=None, samples=1, activations=True),
}


def modifiers(recipe, model):
    weights = {"num_bits": recipe.bits, "symmetric": recipe.symmetric, "type": "int"}
    weights |= {"strategy": "group" if recipe.group else "channel", "group_size": recipe.group}
    inputs = {"num_bits": 8, "strategy": "token", "dynamic": True} if recipe.activations else None
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    scheme = {"config_groups": {"all": group}, "ignore": ["lm_head", "embed_out"]}
    if recipe.method == "nearest":
        return [QuantizationModifier(**scheme)]
    pairs = NEOX_SMOOTHING if model.config.model_type == "gpt_neox" else []
    if recipe.method == "awq":
        mappings = [AWQMapping(norm, matrices) for matrices, norm in pairs]
        return [AWQModifier(mappings=mappings or None), QuantizationModifier(**scheme)]
    gptq = GPTQModifier(actorder=recipe.order, dampening_frac=recipe.damping, **scheme)
    if recipe.method == "smoothquant":
        return [SmoothQuantModifier(smoothing_strength=0.8, mappings=pairs or None), gptq]
    return [gptq]


def text(tokenizer, samples):
    """Pieces of Python's language reference, which every interpreter ships."""
    tokens = tokenizer.encode(" ".join(" ".join(topics.values()).split()), verbose=False)
    starts = torch.linspace(0, len(tokens) - LENGTH, samples).int().tolist()
    rows = [tokens[start : start + LENGTH] for start in starts]
    return Dataset.from_dict({"input_ids": rows, "attention_mask": [[1] * LENGTH] * samples})


def last_matrix(model):
    """The second layer's output projection of the MLP."""
    return [m for m in model.base_model.layers[1].mlp.modules() if hasattr(m, "weight")][-1].weight


def edit_rows(model, _):
    weight = last_matrix(model)
    weight[[5, 50, 500]] = weight[[6, 51, 501]]


def edit_matrix(model, _, size=0.3):
    weight, random = last_matrix(model), torch.Generator().manual_seed(0)
    edit = torch.outer(*(torch.randn(count, generator=random) for count in weight.shape))
    weight += edit * size * weight.float().norm() / edit.norm()


def merge_lora(model, tokenizer, size=0.02):
    """Train a LoRA on every projection, and merge it at a strength that gives each this drift."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, target_modules="all-linear")
    student = peft.get_peft_model(copy.deepcopy(model).float(), config)
    optimizer = torch.optim.AdamW([p for p in student.parameters() if p.requires_grad], 1e-3)
    with torch.enable_grad():
        for row in torch.tensor(text(tokenizer, 12)[:]["input_ids"])[:, None, :64]:
            student(input_ids=row, labels=row).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    for name, module in student.base_model.model.named_modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            weight, delta = model.get_submodule(name).weight, module.get_delta_weight("default")
            weight += delta * size * weight.float().norm() / delta.norm()


EDITS = {"rows": edit_rows, "matrix": edit_matrix, "lora": merge_lora}


def main(name, folder, layers, *cases):
    cut = {"num_hidden_layers": int(layers)} if int(layers) else {}
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, **cut)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if not Path(folder, "base").exists():
        base.save_pretrained(Path(folder, "base"))
    for case in cases:
        recipe, _, edit = case.partition("+")
        model = copy.deepcopy(base)
        if edit:
            with torch.no_grad():
                EDITS[edit](model, tokenizer)
        samples = RECIPES[recipe].samples
        oneshot(
            model=model,
            processor=tokenizer,
            dataset=text(tokenizer, samples),
            recipe=modifiers(RECIPES[recipe], model),
            num_calibration_samples=samples,
            shuffle_calibration_samples=False,
        )
        model.save_pretrained(Path(folder, case), save_compressed=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
