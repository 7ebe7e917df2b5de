"""Make the models of `benchmarks.reshaped`. Run by an interpreter that has torch and transformers.

`python reshaped_models.py` reads a JSON list of jobs. Each has `parent`, `out`, `seed`, and maybe
`hidden`, `neurons`, `heads` and `layers` (how many to keep), `by_importance` (sort what is kept),
`padding` (`zeros`, `fresh` or `copies`, to grow instead), `table_only` (draw the rest anew),
`steps`, `rate`, `dtype` and `stacked`.

Importance is the mean squared activation on a little text, as in Minitron (arXiv:2407.14679).
"""

import copy
import json
import re
import sys
from collections import defaultdict
from pathlib import Path

import torch
from accuracy.train import BATCH, LENGTH, TOPICS, documentation, masked_token_loss, next_token_loss
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer

# What the first and the second axis of each tensor run over. `-` is left whole.
AXES = {
    r"(embed_tokens|lm_head|_embeddings|wte|wpe)\.weight": "- hidden",
    r"(q_proj|query|key|value)\.": "heads hidden",
    r"(k_proj|v_proj)\.": "groups hidden",
    r"(o_proj|attention\.output\.dense)\.": "hidden heads",
    r"(gate_proj|up_proj|intermediate\.dense)\.": "neurons hidden",
    r"(down_proj|output\.dense)\.": "hidden neurons",
    r"c_attn\.weight": "hidden fused",
    r"c_attn\.bias": "fused",
    r"attn\.c_proj\.weight": "heads hidden",
    r"c_fc\.weight": "hidden neurons",
    r"c_fc\.bias": "neurons",
    r"mlp\.c_proj\.weight": "neurons hidden",
    r"": "hidden hidden",
}
READERS = {
    "hidden": r"(up_proj|intermediate\.dense|c_fc)$",
    "heads": r"(o_proj|attention\.output\.dense|attn\.c_proj)$",
    "neurons": r"(down_proj|\d\.output\.dense|mlp\.c_proj)$",
}
LAYER = re.compile(r"(?<=\.)\d+(?=\.)")


def importances(model, text):
    found, hooks = defaultdict(float), []
    for name, module in model.named_modules():
        for axis in (axis for axis, ending in READERS.items() if re.search(ending, name)):
            key = axis if axis == "hidden" else (axis, int(LAYER.search(name)[0]))

            def note(_, inputs, key=key):
                found[key] += inputs[0].square().mean(dim=(0, 1))

            hooks.append(module.register_forward_pre_hook(note))
    with torch.no_grad():
        model.base_model(text[None, :128])
    for hook in hooks:
        hook.remove()
    return found


def reshaped(model, text, job):
    old, config = model.config, copy.deepcopy(model.config)
    scores, heads = importances(model, text), old.num_attention_heads
    groups, size = getattr(old, "num_key_value_heads", heads), old.hidden_size // heads
    kept_groups = job.get("heads", heads) * groups // heads
    depth = job.get("layers", old.num_hidden_layers)
    layers = torch.linspace(0, old.num_hidden_layers - 1, depth).round().int().tolist()

    def choose(importance, count):
        if (count := count or len(importance)) >= len(importance):
            return torch.arange(count)
        best = importance.topk(count).indices
        return best if job.get("by_importance") else best.sort().values

    def lines(units, length):
        return (units[:, None] * length + torch.arange(length)).flatten()

    def kept(axis, layer):
        if axis in ("hidden", "neurons"):
            return choose(scores[axis if axis == "hidden" else (axis, layer)], job.get(axis))
        units = choose(scores["heads", layer].reshape(groups, -1).sum(dim=1), kept_groups)
        index = lines(units, size if axis == "groups" else size * heads // groups)
        parts = range(3 if axis == "fused" else 1)
        return torch.cat([index + part * old.hidden_size for part in parts])

    tensors = {}
    for name, tensor in model.state_dict().items():
        layer = int(number[0]) if (number := LAYER.search(name)) else None
        if number and layer not in layers:
            continue
        axes = next(axes for ending, axes in AXES.items() if re.search(ending, name)).split()
        for place, axis in enumerate(axes[: tensor.ndim]):
            if axis != "-":
                tensor = taken(tensor, place, kept(axis, layer), job.get("padding"))
        tensors[LAYER.sub(str(layers.index(layer)), name, 1) if number else name] = tensor

    config.hidden_size, config.num_hidden_layers = job.get("hidden", old.hidden_size), depth
    config.num_attention_heads = job.get("heads", heads)
    if old.model_type == "llama":
        config.num_key_value_heads = kept_groups
    neurons = "n_inner" if old.model_type == "gpt2" else "intermediate_size"
    setattr(config, neurons, len(kept("neurons", 0)))
    return type(model).from_pretrained(None, config=config, state_dict=tensors)


def taken(tensor, axis, index, padding):
    count = tensor.shape[axis]
    result = tensor.index_select(axis, index % count)
    if padding in ("zeros", "fresh") and len(index) > count:
        extra = result.narrow(axis, count, len(index) - count)
        if tensor.ndim == 1:
            extra.fill_(tensor.mean())
        else:
            extra.normal_(0, tensor.std().item() * (padding == "fresh"))
    return result


def make(job):
    torch.manual_seed(job["seed"])
    is_encoder = AutoConfig.from_pretrained(job["parent"]).model_type == "bert"
    loader = AutoModel if is_encoder else AutoModelForCausalLM
    model = loader.from_pretrained(job["parent"], dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(job["parent"])
    topic = TOPICS[job["seed"] % len(TOPICS)]
    text = torch.tensor(tokenizer.encode(documentation(topic), verbose=False))
    if job.keys() & {"hidden", "neurons", "heads"}:
        model = reshaped(model, text, job)
    if job.get("table_only"):
        table, model = model.get_input_embeddings().weight, loader.from_config(model.config)
        model.get_input_embeddings().weight.data.copy_(table)
    loss = masked_token_loss if is_encoder else next_token_loss
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=job.get("rate", 2e-4), fused=True)
    for _ in range(job.get("steps", 0)):
        starts = torch.randint(len(text) - LENGTH, (BATCH, 1))
        loss(model, tokenizer, text[starts + torch.arange(LENGTH)]).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.to(getattr(torch, job.get("dtype", "float32")))
    model.save_pretrained(job["out"], save_original_format=not job.get("stacked"))
    tokenizer.save_pretrained(job["out"])


if __name__ == "__main__":
    torch.set_num_threads(1)
    for each in json.load(sys.stdin):
        if not Path(each["out"]).exists():
            make(each)
