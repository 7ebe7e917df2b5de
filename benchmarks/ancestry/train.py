"""Make one base's family with `transformers.Trainer`, PEFT and `torch.nn.utils.prune`.

Run by an interpreter that has the `accuracy` dependency group:
`python -m benchmarks.ancestry.train BASE FOLDER`. The text is Python's own standard library.
"""

import ast
import random
import shutil
import sys
import sysconfig
from functools import cache
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download
from peft import LoraConfig, get_peft_model
from torch.nn.utils import prune

from benchmarks.ancestry.recipes import HALVES, Base, Job, jobs

BATCH, LENGTH, EXAMPLES = 4, 24, 96
PACKAGES = ("email", "asyncio", "logging", "http", "xml", "importlib", "urllib", "multiprocessing")
DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef)
MODELS = {
    "masked": transformers.AutoModelForMaskedLM,
    "causal": transformers.AutoModelForCausalLM,
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
    "classify": transformers.AutoModelForSequenceClassification,
}


@cache
def text_of(package: str, as_code: bool) -> str:
    files = sorted((Path(sysconfig.get_path("stdlib")) / package).rglob("*.py"))
    texts = [file.read_text("utf-8") for file in files]
    if not as_code:
        nodes = (node for text in texts for node in ast.walk(ast.parse(text)))
        texts = [ast.get_docstring(node) or "" for node in nodes if isinstance(node, DOCUMENTED)]
    return " ".join(" ".join(texts).split())[:60_000]


def examples(base: Base, job: Job, tokenizer) -> list[dict]:
    """Jobs with the same `data` and task get the same examples."""
    draw = random.Random(job.data)
    packages = draw.sample(PACKAGES, 3 if job.task == "classify" else 1)
    texts = [text_of(package, job.task == "code") for package in packages]
    tokens = [tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in texts]
    found = []
    for _ in range(EXAMPLES):
        label = draw.randrange(len(tokens))
        start = draw.randrange(len(tokens[label]) - LENGTH)
        ids = labels = tokens[label][start : start + LENGTH]
        if base.objective == "seq2seq":
            answer = tokenizer.encode(packages[label], add_special_tokens=False)[:1]
            ids, labels = (ids, answer) if job.task == "classify" else (ids[:-8], ids[-8:])
        elif job.task == "classify":
            labels = label
        elif base.objective == "masked":
            hidden = draw.sample(range(LENGTH), LENGTH // 5)
            labels = [token if at in hidden else -100 for at, token in enumerate(ids)]
            ids = [tokenizer.mask_token_id if at in hidden else t for at, t in enumerate(ids)]
        found.append({"input_ids": ids, "labels": labels})
    return found


def train(base: Base, job: Job, parent: Path, out: Path, tokenizer) -> None:
    transformers.set_seed(job.seed)
    classifies = job.task == "classify" and base.objective != "seq2seq"
    options = {"num_labels": 3, "pad_token_id": 0} if classifies else {}
    loader = MODELS["classify" if classifies else base.objective]
    model = loader.from_pretrained(parent, dtype=torch.float32, **options)
    if job.lora_rank:
        model = get_peft_model(model, LoraConfig(r=job.lora_rank, target_modules="all-linear"))
    arguments = transformers.TrainingArguments(
        out,
        per_device_train_batch_size=BATCH,
        max_steps=job.steps,
        learning_rate=job.rate,
        weight_decay=job.decay,
        optim=job.optimizer,
        seed=job.seed,
        save_strategy="steps" if job.save_every else "no",
        save_steps=job.save_every or 500,
        save_only_model=True,
        logging_steps=4,
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
    )
    transformers.Trainer(model, arguments, train_dataset=examples(base, job, tokenizer)).train()
    if job.lora_rank:
        model.save_pretrained(out.with_name(f"{out.name}-adapter"))
        model = model.merge_and_unload()
    if not job.save_every:
        model.to(getattr(torch, job.dtype)).save_pretrained(out)


def sparsify(job: Job, parent: Path, out: Path) -> None:
    architecture = transformers.AutoConfig.from_pretrained(parent).architectures[0]
    model = getattr(transformers, architecture).from_pretrained(parent, dtype=torch.float32)
    table = model.get_input_embeddings().weight
    for module in model.modules():
        is_linear = isinstance(module, torch.nn.Linear | transformers.pytorch_utils.Conv1D)
        if not is_linear or module.weight is table:
            continue
        if job.task == "magnitude":
            prune.l1_unstructured(module, "weight", 0.3)
        else:
            ranks = module.weight.abs().reshape(-1, 4).argsort().argsort()
            prune.custom_from_mask(module, "weight", ranks.reshape(module.weight.shape) > 1)
        prune.remove(module, "weight")
    model.to(getattr(torch, job.dtype)).save_pretrained(out)


def make_family(base: Base, folder: Path) -> None:
    torch.set_num_threads(1)
    root = folder / "root"
    if not root.exists():
        wanted = ["model.safetensors", "*.json", "*.txt", "*.model"]
        source = snapshot_download(base.hub_id, allow_patterns=wanted, ignore_patterns=["*/*"])
        root.mkdir(parents=True)
        for file in Path(source).iterdir():
            if file.is_file() and file.suffix != ".md":
                (root / file.name).symlink_to(file)
    tokenizer = transformers.AutoTokenizer.from_pretrained(root)
    for job in jobs(base):
        out = folder / job.name
        if (folder / job.models[-1] / "model.safetensors").exists():
            continue
        shutil.rmtree(out, ignore_errors=True)
        if job.steps:
            train(base, job, folder / job.parent, out, tokenizer)
        else:
            sparsify(job, folder / job.parent, out)


if __name__ == "__main__":
    name, target = sys.argv[1:]
    make_family(next(b for half in HALVES.values() for b in half if b.name == name), Path(target))
