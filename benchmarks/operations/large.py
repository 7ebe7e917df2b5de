"""The time and memory of `explain` on two synthetic BF16 models of 4 GB, beside indexing both.

Every matrix differs, so there is as much to read as there can be.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median

import ml_dtypes
import numpy as np

from benchmarks.peers import WEIGHTPRINT, run_in
from benchmarks.synthetic import llama_shapes, pool, safetensors_files, write


def write_pair(folder: Path, size: float) -> tuple[Path, Path]:
    files = safetensors_files(llama_shapes(size))
    values, change = (np.frombuffer(pool("BF16", seed), ml_dtypes.bfloat16) for seed in (0, 1))
    moved = (values + 0.05 * change.astype(np.float32)).astype(ml_dtypes.bfloat16).tobytes()
    changed = {name: replace(file, pool=moved) for name, file in files.items()}
    return write(files, folder / "a"), write(changed, folder / "b")


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--size", type=float, default=4e9)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.work) as scratch:
        pair = write_pair(Path(scratch), options.size)
        commands = {"index": [], "explain": [], "explain --all": []}
        for run in range(options.runs):
            for number, (command, found) in enumerate(commands.items()):
                home = Path(scratch, f"home-{run}-{number}")
                found.append(run_in(home, [WEIGHTPRINT, *command.split(), *pair]))
    floor = median(seconds for seconds, _ in commands["index"])
    print("| both models, from an empty store | time | against `index` | peak memory |")
    print("|---|--:|--:|--:|")
    for command, found in commands.items():
        seconds, peak = median(each[0] for each in found), max(each[1] for each in found)
        print(f"| `{command}` | {seconds:.1f} s | {seconds / floor:.1f}× | {peak:.0f} MB |")


if __name__ == "__main__":
    main()
