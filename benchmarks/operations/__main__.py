"""Hold `explain` against what was really done to pretrained models, in F32 and BF16.

Prints a Markdown table. The models take about 12 GB for each base under WORK, and are kept for the
next run. Making them needs the `accuracy` dependency group.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import weightprint
from benchmarks.accuracy.quantize import write_q4_0
from benchmarks.operations.cases import CASES, DTYPES, HALVES, ONE_WAY
from weightprint import Explanation, Settings
from weightprint.reports.operations import labels


def true_drifts(root: Path, changed: Path, name: str) -> np.ndarray:
    a, b = (load_file(x / "model.safetensors")[name].astype(np.float64) for x in (root, changed))
    return np.sort(np.linalg.norm(b - a, axis=1) / np.linalg.norm(a, axis=1))[::-1]


def has_exact_tokens(found: Explanation, root: Path, changed: Path) -> bool:
    drifts = [row.drift for row in found.top_tokens]
    truth = true_drifts(root, changed, found.top_tokens[0].tensor)[: len(drifts)]
    return np.allclose(drifts, truth, rtol=1e-4)


def judged(case: str, folder: Path, scratch: Path) -> str:
    """A tick, or what was said instead."""
    root, changed = folder / "root", folder / case
    if case == "Q4_0" and not (changed := folder / "Q4_0.gguf").exists():
        config = json.loads((root / "config.json").read_text())
        write_q4_0(changed, load_file(root / "model.safetensors"), config)
    found = weightprint.explain(root, changed, settings=Settings(home=scratch))
    said = labels(found.operations)
    if said != CASES[case]:
        return said
    if found.upstream == "b" or (case in ONE_WAY and found.upstream is None):
        return f"upstream: {found.upstream}"
    if case in ("tune", "tokens") and not has_exact_tokens(found, root, changed):
        return "other tokens"
    return "✓"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operations", description=__doc__)
    parser.add_argument("--work", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--half", choices=HALVES, default="held-out")
    parser.add_argument("--only", action="append", help="a base's name")
    parser.add_argument("--torch-python", default=sys.executable, help="the one to train in")
    options, columns = parser.parse_args(), {}
    for base in (b for b in HALVES[options.half] if b.name in (options.only or [b.name])):
        folder = options.work / base.name
        make = [options.torch_python, "-m", "benchmarks.operations.make", base.name, folder]
        subprocess.run(make, check=True, stdout=sys.stderr)
        for dtype in DTYPES:
            column = columns[f"{base.name}, {dtype}"] = []
            for case in CASES:
                with tempfile.TemporaryDirectory(dir=options.work) as scratch:
                    column.append(judged(case, folder / dtype, Path(scratch)))
    print("| case | right answer |", " | ".join(columns), "|")
    print("|---|---|" + "---|" * len(columns))
    for (case, answer), *cells in zip(CASES.items(), *columns.values(), strict=True):
        print(f"| {case} | {answer} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
