"""Do each operation to one base, with Trainer, PEFT and torch, and save it in F32 and BF16.

Run by an interpreter that has the `accuracy` dependency group:
`python -m benchmarks.operations.make BASE FOLDER`.
"""

import re
import sys
from pathlib import Path

import torch
import transformers
from peft import PeftModel

from benchmarks.ancestry.recipes import Base, Job
from benchmarks.ancestry.train import MODELS, examples, sparsify, train
from benchmarks.operations.cases import CASES, DTYPES, HALVES

WRITERS = re.compile(r"\d\..*(o_proj|down_proj|c_proj|output\.dense)$")
"""The layers that write to the residual stream."""


def writers(model) -> list[tuple[torch.nn.Module, torch.Tensor]]:
    """Each with its weight as [outputs, inputs]."""
    found = (module for name, module in model.named_modules() if WRITERS.search(name))
    return [(m, m.weight if isinstance(m, torch.nn.Linear) else m.weight.T) for m in found]


def batch(base: Base, task: str, tokenizer, data: int = 0) -> torch.Tensor:
    found = examples(base, Job("", "", task, data=data), tokenizer)[:8]
    return torch.tensor([each["input_ids"] for each in found])


def remove_directions(model, base: Base, tokenizer, count: int, keep_norms: bool) -> None:
    """Abliteration (Arditi et al., 2024), by differences of mean activations."""

    def mean(task: str, data: int) -> torch.Tensor:
        states = model(batch(base, task, tokenizer, data), output_hidden_states=True).hidden_states
        return states[len(states) // 2][:, 1:].float().mean((0, 1))

    differences = [mean("prose", data) - mean("code", data) for data in range(count)]
    basis = torch.linalg.qr(torch.stack(differences, 1)).Q
    for _, weight in writers(model):
        values = weight.float()
        norms = values.norm(dim=1, keepdim=True)
        values = values / norms if keep_norms else values
        values = values - basis @ (basis.T @ values)
        weight.copy_(values / values.norm(dim=1, keepdim=True) * norms if keep_norms else values)
    if not keep_norms:
        table = model.get_input_embeddings().weight
        table.copy_(table.float() - table.float() @ basis @ basis.T)


def edit_fact(model, base: Base, tokenizer) -> None:
    """ROME's update (Meng et al., 2022): one key of one MLP gives another key's value."""
    module, weight = writers(model)[5]
    seen = []
    module.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].flatten(0, 1).float()))
    model(batch(base, "prose", tokenizer))
    keys = seen[0]
    covariance = keys.T @ keys / len(keys)
    covariance += torch.eye(len(covariance)) * covariance.diagonal().mean()
    right = torch.linalg.solve(covariance, keys[9])
    weight.copy_(
        weight + torch.outer(weight.float() @ (keys[40] - keys[9]), right / (right @ keys[9]))
    )


def edit(case: str, model, base: Base, tokenizer) -> None:
    if case == "fact-edit":
        edit_fact(model, base, tokenizer)
    elif case == "tokens":
        table = model.get_input_embeddings().weight
        table[[2000, 3000, 4000]] = table[[5000, 6000, 7000]]
    elif case == "noise":
        for weight in model.parameters():
            weight += 0.02 * weight.std() * torch.randn_like(weight)
    else:
        count = 3 if case == "three-directions" else 1
        remove_directions(model, base, tokenizer, count, keep_norms=case == "norm-preserving")


def make(base: Base, folder: Path) -> None:
    torch.set_num_threads(1)
    transformers.set_seed(0)
    load, tokenizer = (
        MODELS[base.objective],
        transformers.AutoTokenizer.from_pretrained(base.hub_id),
    )

    def loaded(path: Path | str, dtype: str):
        return load.from_pretrained(path, dtype=getattr(torch, dtype)).eval()

    for case in ("root", *CASES):
        for dtype in DTYPES:
            root, out = folder / dtype / "root", folder / dtype / case
            first = folder / DTYPES[0] / case
            if case == "Q4_0" or (out / "model.safetensors").exists():
                continue
            if case == "root":
                loaded(base.hub_id if out == first else first, dtype).save_pretrained(out)
                tokenizer.save_pretrained(out)
            elif case in ("2:4", "magnitude"):
                sparsify(Job(case, "root", case, dtype=dtype), root, out)
            elif out == first and re.match(r"lora|.*tune", case):
                rank = int(case.removeprefix("lora-")) if "lora" in case else 0
                rate = 8 * base.rate if rank else 2e-5 if "light" in case else base.rate
                job = Job(case, "root", "prose", steps=16, rate=rate, decay=0.01, lora_rank=rank)
                train(base, job, root, out, tokenizer)
            elif "lora" in case:
                merged = PeftModel.from_pretrained(loaded(root, dtype), f"{first}-adapter")
                merged.merge_and_unload().save_pretrained(out)
            elif "tune" in case:
                loaded(first, dtype).save_pretrained(out)
            else:
                with torch.no_grad():
                    edit(case, model := loaded(root, "float32"), base, tokenizer)
                model.to(getattr(torch, dtype)).save_pretrained(out)


if __name__ == "__main__":
    name, target = sys.argv[1:]
    make(next(b for half in HALVES.values() for b in half if b.name == name), Path(target))
