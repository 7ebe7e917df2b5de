"""Merge real fine-tunes with mergekit, and hold `decompose` and the tree against the recipes.

Prints a Markdown table and every miss. Training and merging need the `accuracy` dependency group
and mergekit. A base takes up to 6 GB under WORK, which is kept for the next run.
"""

import argparse
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import weightprint
from benchmarks.ancestry.recipes import Base
from benchmarks.merges.recipes import BASES, DTYPES, RECIPES, WEIGHTS, jobs, retrained
from weightprint import Settings

Check = tuple[str, str, object, object]
"""What is checked, of which model, what is right, and what was found."""


def catalogue(folder: Path) -> Settings:
    return Settings(home=folder / "store")


def prepare(base: Base, work: Path, python: str) -> None:
    """Index each model as it is made, and delete the weights that nothing more is made from."""
    needed = {"root", *(job.parent for job in retrained(base))}
    needed.update(*(recipe.parents for recipe in RECIPES))
    command = [python, "-m", "benchmarks.merges.make", base.name, work]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as maker:
        for line in maker.stdout:
            dtype, *parts = (folder := Path(line.strip())).relative_to(work).parts
            if (folder / WEIGHTS).exists():
                weightprint.index(folder, name="-".join(parts), settings=catalogue(work / dtype))
                if "-".join(parts) not in needed:
                    (folder / WEIGHTS).unlink()
    if maker.returncode:
        sys.exit(maker.returncode)


def examine(base: Base, settings: Settings) -> Iterator[Check]:
    plain = ["root", *(model.replace("/", "-") for job in jobs(base) for model in job.models)]
    everything = [*plain, *(r.name for r in RECIPES), *(job.name for job in retrained(base))]
    edges = defaultdict(list)
    for edge in weightprint.get_lineage(settings=settings).tree:
        edges[edge.child].append(edge)

    def decompose(name: str, candidates: list[str]) -> weightprint.Merge:
        return weightprint.decompose(name, *(c for c in candidates if c != name), settings=settings)

    for recipe in RECIPES:
        name, found = recipe.name, decompose(recipe.name, plain)
        yield "method, among decoys", name, recipe.expected, found.method
        yield "parents, among decoys", name, recipe.parents, set(found.parents)
        yield "weights, or none", name, recipe.expected not in ("ties", "dare"), bool(found.weights)
        found, truth = decompose(name, everything), (recipe.expected, recipe.parents)
        yield "both, among other merges too", name, truth, (found.method, set(found.parents))
        found = decompose(name, [each for each in plain if each != max(recipe.models)])
        yield "no method with a parent left out", name, None, found.method
        yield "tree: parents", name, recipe.parents, {edge.parent for edge in edges[name]}
        yield "tree: method", name, {recipe.expected}, {edge.method for edge in edges[name]}
    for name in sorted(set(everything) - {recipe.name for recipe in RECIPES}):
        found = decompose(name, everything)
        yield "no merge invented", name, (None, ()), (found.method, found.parents)
        is_merge = len(edges[name]) > 1 or any(edge.method for edge in edges[name])
        yield "tree: no merge invented", name, False, is_merge


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.merges", description=__doc__)
    parser.add_argument("--work", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--only", action="append", choices=BASES)
    parser.add_argument("--torch-python", default=sys.executable, help="the one with mergekit")
    options = parser.parse_args()
    scores, misses = defaultdict(lambda: defaultdict(list)), []
    for name in options.only or BASES:
        prepare(BASES[name], options.work / name, options.torch_python)
        for dtype in DTYPES:
            checks = examine(BASES[name], catalogue(options.work / name / dtype))
            for check, model, right, found in checks:
                scores[check][f"{name}, {dtype}"].append(found == right)
                misses += [f"- {name}, {dtype}, {model}: {check}: {found}"] * (found != right)
    columns = list(next(iter(scores.values())))
    print("| check |", " | ".join(columns), "|\n" + "|---" * (len(columns) + 1) + "|")
    for check, row in scores.items():
        print(f"| {check} |", " | ".join(f"{sum(x)} of {len(x)}" for x in row.values()), "|")
    print("\nMisses:\n", *misses, sep="\n")


if __name__ == "__main__":
    main()
