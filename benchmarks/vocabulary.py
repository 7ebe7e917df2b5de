"""The time of `weightprint compare` when a fine-tune's vocabulary is in another order.

The models are as wide as Gemma 3 270M, with four layers, so the token table is nearly all of
them. Its rows move by 0.15 of their norm, as those of SmolLM2-135M-Instruct do. Each pair is
compared in an empty store, and again once it is indexed; each time is one whole process.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16
from safetensors.numpy import save_file

from benchmarks.peers import WEIGHTPRINT, run_in
from benchmarks.synthetic import llama_shapes

HIDDEN, NEURONS, LAYERS = 640, 2048, 4
DRIFT = 0.15
TABLE = "model.embed_tokens.weight"

Tensors = dict[str, np.ndarray]


def models(rows: int) -> Iterator[tuple[str, Tensors]]:
    """The base, then what is compared with it."""
    rng = np.random.default_rng(0)
    size = 2 * (2 * rows + LAYERS * (4 * HIDDEN + 3 * NEURONS)) * HIDDEN
    shapes = dict(llama_shapes(size, hidden=HIDDEN, neurons=NEURONS, vocabulary=rows))
    del shapes["lm_head.weight"]  # It is tied.

    def drawn() -> Tensors:
        return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}

    base, stranger = drawn(), drawn()
    yield "base", base
    tuned = {name: base[name] + DRIFT * change for name, change in drawn().items()}
    yield "fine-tune", tuned
    yield "reordered", tuned | {TABLE: (table := rng.permutation(tuned[TABLE]))}
    table[::4] = stranger[TABLE][::4]
    yield "reordered, a quarter new", tuned | {TABLE: table}
    yield "stranger", stranger


def measure(rows: int, work: Path) -> Iterator[tuple[str, list[float]]]:
    """The seconds in an empty store, and then in the same one."""
    for title, tensors in models(rows):
        path = work / ("base.safetensors" if title == "base" else "other.safetensors")
        save_file({name: values.astype(bfloat16) for name, values in tensors.items()}, path)
        if title != "base":
            command = [WEIGHTPRINT, "compare", work / "base.safetensors", path]
            with tempfile.TemporaryDirectory(dir=work) as home:
                yield title, [run_in(home, command)[0] for _ in range(2)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vocabulary", description=__doc__)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--rows", type=int, nargs="+", default=[62_500, 125_000, 250_000])
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    print("| rows | compared with its base | cold | against a fine-tune | indexed | the same |")
    print("|--:|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory(dir=options.work.resolve()) as work:
        next(measure(1000, Path(work)))  # Compiles the kernel, if nothing has yet.
        for rows in options.rows:
            plain = None
            for title, times in measure(rows, Path(work)):
                plain = plain or times
                cells = (f"{t:.1f} s | {t / p:.1f}x" for t, p in zip(times, plain, strict=True))
                print(f"| {rows:,} | {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
