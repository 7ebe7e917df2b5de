"""Hold llm-compressor's GPTQ, AWQ and SmoothQuant releases against their bases.

    python -m benchmarks.calibrated --python TORCH_PYTHON --work FOLDER [--layers N] MODEL [CASE...]

TORCH_PYTHON has peft and llmcompressor 0.11.0; the AWQ of 0.15.0 needs a GPU. Cases that FOLDER
holds already are not made again. `calibrated_writers.py` says what each is. Errors are in units
of plain rounding. Exits with 1 if an honest release is not `quantized`, or if one that was edited
passes although its edit exceeds `smallest_visible_change`.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np

import weightprint
from weightprint.lineage.pair.alignment import Alignment, search
from weightprint.lineage.statistics import line_distances, squared
from weightprint.pipeline.session import Session, Store

HONEST = (
    *("gptq4", "gptq4-unordered", "gptq4-regrouped", "gptq4-rows", "gptq4-scant", "gptq4-ample"),
    *("gptq4-damped", "gptq4-underdamped", "gptq8", "gptq8-unordered", "w8a8", "w8a8-smoothed"),
    *("awq4", "nearest4", "nearest8"),
)
EDITED = (
    *("gptq4+rows", "gptq4+matrix", "gptq4+lora", "gptq8+lora", "nearest8+lora"),
    *("awq4+rows", "awq4+matrix"),
)
EDIT_SIZES = {"rows": 0.1, "matrix": 0.3, "lora": 0.02}
"""The drift of an edited matrix; that of three rows in some hundreds is approximate."""
COLUMNS = "case", "kind", "median matrix", "worst matrix", "worst row", "could hide", "--exact"


def errors(session: Session, base: Path, copy: Path) -> tuple[list[float], float]:
    """The error of each quantized matrix, and of the worst row outside the smoothed ones.

    In a `modified` pair, a smoothed matrix's error includes its scales.
    """
    a, b = (session.store.fingerprint(session.resolve(path)) for path in (base, copy))
    matrices, worst = [], 0.0
    for m in Alignment.complete(search(a, b)).measures:
        if m.noise and not b.tensors[m.link.b.name].decoder.is_float:
            matrices.append((m.squared_distance / m.noise) ** 0.5)
            if m.calibration != "smoothed":
                x, y = m.link.a.load(a), m.link.b.load(b)
                worst = max(worst, float(np.max(line_distances(x, y) / squared(y.noise))) ** 0.5)
    return matrices, worst


def report(work: Path, case: str, settings: weightprint.Settings) -> bool:
    base, copy = work / "base", work / case
    gate, exact = (
        weightprint.verify(copy, base=base, expect="quantized", exact=exact, settings=settings)
        for exact in (False, True)
    )
    matrices, row = errors(Session(Store.open(settings)), base, copy)
    hidden = gate.pair.smallest_visible_change
    figures = (f"{figure:.2f}" for figure in (median(matrices), max(matrices), row))
    cells = case, gate.pair.kind, *figures, f"{hidden:.1%}" if hidden else "", exact.pair.kind
    print("|", " | ".join("not known" if cell is None else cell for cell in cells), "|", flush=True)
    if edit := case.partition("+")[2]:
        return not exact.ok and (not gate.ok or EDIT_SIZES[edit] <= hidden)
    return gate.ok and not gate.pair.top_rows and exact.pair.kind != "modified"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True)
    parser.add_argument("--work", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--layers", default="0", help="keep only the first N")
    parser.add_argument("model")
    parser.add_argument("cases", nargs="*", default=[*HONEST, *EDITED])
    args = parser.parse_args()
    if missing := [case for case in args.cases if not (args.work / case / "recipe.yaml").exists()]:
        writers = Path(__file__).with_name("calibrated_writers.py")
        command = [args.python, writers, args.model, args.work, args.layers, *missing]
        subprocess.run(command, check=True, stdout=sys.stderr)
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|")
    with tempfile.TemporaryDirectory() as home:
        settings = weightprint.Settings(home=Path(home))
        results = [report(args.work, case, settings) for case in args.cases]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
