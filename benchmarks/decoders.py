"""Hold each packed decoder, and LoRA, against the format's own library on what that library wrote.

The libraries need an environment of their own, with PyTorch for the CPU:

    pip install torch transformers psutil loguru accelerate peft bitsandbytes compressed-tensors
    pip install --no-deps autoawq auto-gptq gptqmodel
    pip install logbar pypcre device-smi threadpoolctl tokenicer defuser pillow datasets torchao
    pip install --no-deps mlx mlx-cpu mlx-lm optimum-quanto comfy-kitchen diffusers
    pip install nvidia-modelopt
    python -m benchmarks.decoders --python THAT/bin/python

Only MLX's files come with a config, so this also tests that each layout is recognised.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import weightprint
from weightprint.store.store import Store

TOLERANCES = {"F32": 1e-5, "F16": 2**-10, "BF16": 2**-7}
"""Of a value, by the dtype in which the library gives its answer."""


def check_packed(work: Path, case: str, settings: weightprint.Settings) -> tuple[bool, str]:
    stored, base = work / case / "stored", work / case / "base"
    base = base if base.exists() else work / "base"
    with (
        weightprint.open_checkpoint(stored) as ours,
        weightprint.open_checkpoint(work / case / "expected") as theirs,
        weightprint.open_checkpoint(base) as original,
    ):
        agrees = ours.tensors.keys() == original.tensors.keys()
        errors = {}
        for name, tensor in theirs.tensors.items():
            values = ours.tensor(name)
            floor = 1e-6 * np.abs(values).max(axis=-1, keepdims=True)  # A rotation's sums cancel.
            agrees &= np.allclose(values, theirs.tensor(name), TOLERANCES[tensor.dtype], floor)
            errors[name] = np.linalg.norm(values - original.tensor(name))
    weightprint.index(stored, name=case, settings=settings)
    tensors = Store.open(settings).fingerprint(case).tensors
    parts = {n: [t for t in tensors.values() if t.name.partition("[")[0] == n] for n in errors}
    ratios = [errors[n] / np.linalg.norm([t.noise for t in parts[n]]) for n in errors]
    kind = weightprint.compare(base, case, settings=settings).kind
    exact = weightprint.verify(case, base=base, expect="quantized", exact=True, settings=settings)
    noise = f"{min(ratios):.2f} to {max(ratios):.2f}"
    storage = next(iter(parts.values()))[0].storage
    return agrees, f"{storage} | {noise} | {kind} | {'passes' if exact.ok else 'fails'}"


def check_adapter(work: Path, case: str, settings: weightprint.Settings) -> tuple[bool, str]:
    base = work / case / "base" if case in ("adapter-diffusers", "adapter-kohya") else None
    weightprint.index(work / case / "stored", name=case, base=base, settings=settings)
    weightprint.index(work / case / "expected", name=f"{case}-merged", settings=settings)
    ours, theirs = map(Store.open(settings).fingerprint, (case, f"{case}-merged"))
    sketch_errors, norm_errors = [], []
    for name in (name for name, tensor in theirs.tensors.items() if not tensor.is_vector):
        for a, b in (
            (ours.rows(name), theirs.rows(name)),
            (ours.columns(name), theirs.columns(name)),
        ):
            sketch_errors.append(
                np.linalg.norm(a.sketches - b.sketches) / np.linalg.norm(b.sketches)
            )
            norm_errors.append(np.abs(a.norms / b.norms - 1).max())
    agrees = ours.tensors.keys() == theirs.tensors.keys() and max(sketch_errors) < 1e-4
    pair = weightprint.compare(work / case / "base", case, settings=settings)
    errors = f"sketches within {max(sketch_errors):.0e}, norms within {max(norm_errors):.1%}"
    return agrees, f"LoRA | {errors} | {', '.join([pair.kind, *pair.changes])} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="by default, all")
    parser.add_argument("--python", required=True, help="that of the libraries' environment")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--work", type=Path, help="where to keep scratch files")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.work) as scratch:
        work, writers = Path(scratch), Path(__file__).with_name("decoders_writers.py")
        command = [options.python, "-P", writers, options.model, work, *options.cases]
        subprocess.run(command, check=True, stdout=sys.stderr)
        print("| written by | agrees | read as | measured / expected error | kind | --exact |")
        print("|---|---|---|---|---|---|")
        all_agree = True
        for case, failure in json.loads((work / "cases.json").read_text()).items():
            if failure:
                print(f"| {case} | did not run: {failure} | | | | |")
                continue
            check = check_adapter if case.startswith(("peft", "adapter")) else check_packed
            agrees, cells = check(work, case, weightprint.Settings(home=work / case / "home"))
            all_agree &= agrees
            print(f"| {case} | {'yes' if agrees else 'NO'} | {cells} |", flush=True)
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main())
