"""Indexing from the page cache, beside `cat` on the same files.

Each model is indexed into an empty store through the Python API, in a process that has already
indexed it once, so start-up is left out. A quantized model is timed in turns with the same model
in BF16, and only those two are on disk at a time.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import weightprint
from benchmarks.synthetic import (
    PACKED_CONFIGS,
    Files,
    gguf_files,
    llama_shapes,
    packed_files,
    safetensors_files,
    write,
)
from weightprint.settings import Settings

SHARDS = 11


def cases(size: float) -> Iterator[tuple[str, Files, bool]]:
    """Floats of `size` bytes each, then (marked True) the BF16 model in other formats."""
    for dtype, bf16_bytes in {"BF16": size, "F16": size, "F32": size / 2}.items():
        shapes = llama_shapes(bf16_bytes)
        yield f"{dtype}, {SHARDS} shards", safetensors_files(shapes, dtype, shards=SHARDS), False
        yield f"{dtype}, one file", safetensors_files(shapes, dtype), False
    for kind in ("BF16", "Q8_0", "Q4_K"):
        yield f"{kind} GGUF", gguf_files(llama_shapes(size), kind), True
    for scheme in PACKED_CONFIGS:
        yield scheme, packed_files(llama_shapes(size), scheme), True


@contextmanager
def written(files: Files, work: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=work) as scratch:
        folder = write(files, Path(scratch, "model"))
        os.sync()  # Or the writing back would be timed.
        yield folder


def cat_seconds(folder: Path) -> float:
    start = time.perf_counter()
    subprocess.run(["cat", *sorted(folder.iterdir())], stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def index_seconds(folder: Path) -> float:
    with tempfile.TemporaryDirectory(dir=folder.parent) as home:
        start = time.perf_counter()
        weightprint.index(folder, settings=Settings(home=Path(home)))
        return time.perf_counter() - start


def measure(folder: Path, others: list[Path], runs: int) -> list[float]:
    """Median seconds of `cat`, of indexing and of indexing each of `others`, in turns.

    A first round warms them up.
    """
    rounds = [
        [cat_seconds(folder), *map(index_seconds, [folder, *others])] for _ in range(1 + runs)
    ]
    return list(map(statistics.median, zip(*rounds[1:], strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.throughput", description=__doc__)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--gigabytes", type=float, default=4)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", default="", help="run the cases whose title holds this")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    print(
        f"| checkpoint, {os.cpu_count()} cores | size | `cat` | index | against `cat` "
        "| against BF16 | rate |\n|---|--:|--:|--:|--:|--:|--:|"
    )
    size = options.gigabytes * 1e9
    with written(safetensors_files(llama_shapes(size), "BF16"), options.work) as baseline:
        for title, files, is_same_model in cases(size):
            if options.only in title:
                gigabytes = sum(file.size for file in files.values()) / 1e9
                with written(files, options.work) as folder:
                    floor, ours, *bf16 = measure(folder, [baseline] * is_same_model, options.runs)
                against = f"{ours / bf16[0]:.2f}×" if bf16 else ""
                print(
                    f"| {title} | {gigabytes:.2f} GB | {floor:.2f} s | {ours:.2f} s "
                    f"| {ours / floor:.2f}× | {against} | {gigabytes / ours:.1f} GB/s |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
