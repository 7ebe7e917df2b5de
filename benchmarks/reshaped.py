"""Find the parents of real models that were narrowed, widened or copied into experts.

    python -m benchmarks.reshaped --python TORCH_PYTHON --mergekit-moe PROGRAM --work FOLDER

TORCH_PYTHON has torch and transformers. Without PROGRAM, no experts are made. Models that FOLDER
already holds are not made again. Thresholds were set on the `llama` family alone. Exits with 1 if
an answer is wrong or missing.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import snapshot_download

import weightprint
from weightprint.fingerprint.model import Fingerprint
from weightprint.lineage.pair.compare import compare, flipped
from weightprint.lineage.search.signature import shortlist, signature
from weightprint.settings import Settings
from weightprint.store.store import Store

FILES = ["config.json", "model.safetensors", "tokenizer*", "vocab*", "merges.txt", "special*"]
PRETRAINED = {
    "llama": "HuggingFaceTB/SmolLM2-135M",
    "llama-instruct": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "bert": "sentence-transformers/all-MiniLM-L6-v2",
    "gpt2": "distilbert/distilgpt2",
    # These two share a tokenizer with the models above, and no weights.
    "otherllama": "HuggingFaceTB/SmolLM2-360M",
    "otherbert": "google-bert/bert-base-uncased",
}
UNTRAINED = "--i-understand-this-is-not-useful-without-training"
LLAMA = {"hidden": 432, "neurons": 1024, "heads": 6}
BERT = {"hidden": 288, "neurons": 1024, "heads": 9}
GPT2 = {"hidden": 512, "neurons": 2048, "heads": 8}
TRAINED, SORTED, BF16 = {"steps": 4}, {"by_importance": True}, {"dtype": "bfloat16"}


class Case(NamedTuple):
    """A model to make. The first word of its name is its family."""

    name: str
    parent: str
    recipe: dict[str, Any]
    change: str | None = "narrowed"
    """None for a widened model, whose parent may go unnamed but must not be called its child."""


RESHAPED = [
    Case("llama-all", "llama", LLAMA | TRAINED),
    Case("llama-all-sorted-bf16", "llama-instruct", LLAMA | TRAINED | SORTED | BF16),
    Case(
        "llama-half-shallow-far",
        "llama",
        {"hidden": 288, "neurons": 512, "heads": 3, "layers": 16, "steps": 8, "rate": 3e-3} | BF16,
    ),
    Case("llama-hidden", "llama", {"hidden": 432, "layers": 10} | TRAINED | BF16),
    Case("llama-neurons", "llama", {"neurons": 768, "layers": 10} | TRAINED | SORTED | BF16),
    Case("llama-heads", "llama", {"heads": 3, "layers": 10} | TRAINED | BF16),
    Case("bert-all", "bert", BERT | TRAINED),
    Case("bert-all-sorted-bf16", "bert", BERT | TRAINED | SORTED | BF16),
    Case("bert-untrained", "bert", BERT),
    Case(
        "bert-half-shallow-far",
        "bert",
        {"hidden": 192, "neurons": 512, "heads": 6, "layers": 4, "steps": 16, "rate": 1e-3},
    ),
    Case("bert-neurons", "bert", {"neurons": 768} | TRAINED | BF16),
    Case("bert-hidden-heads", "bert", {"hidden": 256, "heads": 8} | TRAINED | SORTED),
    Case("gpt2-all", "gpt2", GPT2 | TRAINED),
    Case("gpt2-all-sorted-shallow-bf16", "gpt2", GPT2 | {"layers": 4} | TRAINED | SORTED | BF16),
    *(
        Case(f"bert-grown-{padding}", "bert", wider | {"padding": padding} | TRAINED, None)
        for wider in [{"hidden": 512, "neurons": 2048, "heads": 16}]
        for padding in ("zeros", "fresh", "copies")
    ),
    Case("borrower", "bert", BERT | {"table_only": True, "steps": 60, "rate": 1e-3}),
    Case("otherllama-all", "otherllama", LLAMA | {"heads": 6, "layers": 30} | SORTED | BF16),
    Case("otherbert-all", "otherbert", BERT | {"hidden": 256, "heads": 4} | TRAINED | SORTED),
]
UPCYCLED = [
    Case("llama-moe", "llama", {"experts": ["llama", "llama"]}, "experts-added"),
    Case("llama-moe-mixed", "llama", {"experts": ["llama", "llama-instruct"]}, "experts-added"),
    Case("llama-moe-stacked", "llama", {"steps": 3, "stacked": True} | BF16, "experts-added"),
]


def make(options: argparse.Namespace) -> tuple[dict[str, Path], list[Case]]:
    paths = {
        name: Path(snapshot_download(repo, allow_patterns=FILES))
        for name, repo in PRETRAINED.items()
    }
    cases = RESHAPED + (UPCYCLED if options.mergekit_moe else [])
    paths |= {case.name: options.work / case.name for case in cases}
    jobs = []
    for name, parent, recipe, change in cases:
        if "experts" not in recipe:
            source = paths["llama-moe" if change == "experts-added" else parent]
            jobs.append(
                {"parent": str(source), "out": str(paths[name]), "seed": len(jobs)} | recipe
            )
        elif not paths[name].exists():
            experts = [{"source_model": str(paths[expert])} for expert in recipe["experts"]]
            config = {"base_model": str(paths[parent]), "gate_mode": "random", "experts": experts}
            (file := options.work / f"{name}.yml").write_text(json.dumps(config))
            subprocess.run([options.mergekit_moe, file, paths[name], UNTRAINED], check=True)
    maker = Path(__file__).with_name("reshaped_models.py")
    subprocess.run([options.python, maker], input=json.dumps(jobs), text=True, check=True)
    return paths, cases


def family(name: str) -> str:
    return name.partition("-")[0]


def check(case: Case, models: dict[str, Fingerprint], parents: list[str]) -> bool:
    """Print one row. Both orders of the arguments must agree, and so must both of indexing."""
    old, new = models[case.parent], models[case.name]
    pairs = compare(old, new), flipped(compare(new, old))
    is_screened = all(shortlist(x, [(0, signature(y))]) for x, y in ((old, new), (new, old)))
    is_right = is_screened and all(
        (pair.verdict, pair.kind) == ("related", "modified")
        and (pair.upstream == "a" if case.change else pair.upstream != "b")
        and set(pair.changes) - {"renamed"}  # Saving a BERT without its head drops a prefix.
        == {case.change or "narrowed", *["layers-dropped"] * ("layers" in case.recipe)}
        for pair in pairs
    )
    is_right &= parents == [case.parent] or not (case.change or parents)
    row = pairs[0].verdict, ", ".join(pairs[0].changes), pairs[0].upstream, is_screened, parents
    print(case.name, *row, "right" if is_right else "WRONG", sep=" | ", flush=True)
    return is_right


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--python", type=Path, required=True)
    parser.add_argument("--mergekit-moe", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    paths, cases = make(options)
    with tempfile.TemporaryDirectory() as home:
        settings = Settings(home=Path(home))
        for name, path in paths.items():
            weightprint.index(path, name=name, settings=settings)
        models = {name: Store.open(settings).fingerprint(name) for name in paths}
        edges = weightprint.get_lineage(settings=settings).tree
        print("model | verdict | changes | upstream | passes the screen | parents in the tree")
        right = [
            check(case, models, [edge.parent for edge in edges if edge.child == case.name])
            for case in cases
            if family(case.name) == family(case.parent)
        ]
        strangers = [(x, y) for x, y in combinations(models, 2) if family(x) != family(y)]
        verdicts = Counter(compare(models[x], models[y]).verdict for x, y in strangers)
    print(f"{sum(right)} of {len(right)} right. Pairs of strangers: {dict(verdicts)}.")
    print("`borrower` holds the token table of `bert`, so `inconclusive` is right for those.")
    return int(not all(right) or "related" in verdicts)


if __name__ == "__main__":
    sys.exit(main())
