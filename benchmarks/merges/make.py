"""Train one base's fine-tunes with `transformers.Trainer`, and merge them with mergekit.

Run by an interpreter that has the `accuracy` dependency group and mergekit:
`python -m benchmarks.merges.make BASE FOLDER`. It prints each model's folder once it is complete.
"""

import shutil
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from mergekit.config import MergeConfiguration
from mergekit.merge import MergeOptions, run_merge
from safetensors.torch import load_file, save_file

from benchmarks.ancestry.train import MODELS, train
from benchmarks.merges.recipes import BASES, CUTS, DTYPES, RECIPES, WEIGHTS, Recipe, jobs, retrained


def merge(recipe: Recipe, folder: Path) -> Path:
    config = MergeConfiguration(
        merge_method=recipe.method,
        base_model=recipe.base and str(folder / recipe.base),
        models=[{"model": str(folder / n), "parameters": p} for n, p in recipe.models.items()],
        parameters=recipe.parameters,
        dtype=folder.name,
    )
    options = MergeOptions(copy_tokenizer=False, write_model_card=False, random_seed=0, quiet=True)
    if not (folder / recipe.name / "config.json").exists():
        run_merge(config, str(folder / recipe.name), options)
    return folder / recipe.name


def in_both_types(name: str, work: Path, extra: dict[str, torch.Tensor]) -> list[Path]:
    full, half = folders = [work / dtype / name for dtype in DTYPES]
    if not (half / "config.json").exists():
        half.mkdir(parents=True, exist_ok=True)
        tensors = {name: x.clone() for name, x in load_file(full / WEIGHTS).items()} | extra
        save_file(tensors, full / WEIGHTS, {"format": "pt"})
        save_file({n: x.bfloat16() for n, x in tensors.items()}, half / WEIGHTS, {"format": "pt"})
        shutil.copy(full / "config.json", half)
    return folders


def make(name: str, work: Path) -> Iterator[Path]:
    base, full = BASES[name], work / DTYPES[0]
    whole, cut = transformers.AutoTokenizer.from_pretrained(base.hub_id), dict(CUTS.get(name, {}))
    tokens = cut.pop("vocab_size", len(whole))
    tokenizer = SimpleNamespace(
        encode=lambda text, **options: [t for t in whole.encode(text, **options) if t < tokens],
        mask_token_id=whole.mask_token_id,
    )
    if not (full / "root" / "config.json").exists():
        transformers.set_seed(0)  # A base without a head gets one, for all its fine-tunes.
        model = MODELS[base.objective].from_pretrained(base.hub_id, dtype=torch.float32, **cut)
        model.resize_token_embeddings(tokens)
        model.save_pretrained(full / "root")
    # mergekit requires BERT's pooler, which transformers leaves out of a masked language model.
    body = transformers.AutoModel.from_pretrained(base.hub_id).state_dict()
    pooler = {f"bert.{name}": x for name, x in body.items() if name.startswith("pooler.")}
    yield from in_both_types("root", work, pooler)
    for stage, recipes in ((jobs(base), RECIPES), (retrained(base), ())):
        for job in stage:
            if not (full / job.models[-1] / "config.json").exists():
                train(base, job, full / job.parent, full / job.name, tokenizer)
            for model in job.models:
                yield from in_both_types(model, work, pooler)
        yield from (merge(recipe, work / dtype) for dtype in DTYPES for recipe in recipes)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with redirect_stdout(sys.stderr):
        for folder in make(sys.argv[1], Path(sys.argv[2])):
            print(folder, file=sys.__stdout__, flush=True)
