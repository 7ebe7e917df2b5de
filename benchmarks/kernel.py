"""The fused kernel beside the NumPy oracle, on one core, from stored bytes to rows and columns.

The oracle is given runs of rows that fit the cache. It leaves out the moments, the digest and the
rounding to int16, which the kernel's time includes. "Sums only" leaves out the hashes as well.
"""

import argparse
import time
from collections.abc import Callable, Iterator

import numpy as np

from benchmarks.synthetic import SyntheticFile, pool
from weightprint.fingerprint.kernel.reference import project_rows
from weightprint.fingerprint.projection import BINS, signs
from weightprint.fingerprint.stream.assembly import Assembler
from weightprint.fingerprint.stream.chunks import cut
from weightprint.fingerprint.stream.sketch import sketch_block
from weightprint.formats import encodings
from weightprint.formats.model import Encoding, Matrix, Span

KINDS = ("BF16", "F16", "F32", "Q8_0", "Q4_K")
ORACLE_ROWS = 32


def stored_matrix(kind: str, rows: int, columns: int) -> tuple[Matrix, list]:
    """The matrix, and each of its blocks with its bytes."""
    size = int(rows * columns * encodings.DECODERS[kind].bits) // 8
    data = np.frombuffer(b"".join(SyntheticFile(b"", size, pool(kind)).pieces(0, size)), np.uint8)
    matrix = Matrix(kind, (rows, columns), rows, columns, Encoding(kind), (Span("", 0, size),))
    data = data.reshape(rows, -1)
    return matrix, [(block, [data[block.start : block.stop].ravel()]) for block in cut(matrix)]


def with_kernel(blocks: list) -> None:
    assembler = Assembler(lambda name, part: None)
    for block, buffers in blocks:
        assembler.add(sketch_block(block, buffers))


def decoded_runs(blocks: list) -> Iterator[np.ndarray]:
    for block, (data,) in blocks:
        rows = data.reshape(block.stop - block.start, -1)
        for start in range(0, len(rows), ORACLE_ROWS):
            run = rows[start : start + ORACLE_ROWS]
            yield encodings.decode(block.matrix, 0, len(run), [run.ravel()])


def with_oracle(blocks: list) -> None:
    for values in decoded_runs(blocks):
        project_rows(values)
        project_rows(values.T)


def with_sums_only(blocks: list) -> None:
    row_signs = signs(ORACLE_ROWS).reshape(-1, BINS)
    column_signs = signs(blocks[0][0].matrix.columns).reshape(-1, BINS)
    for values in decoded_runs(blocks):
        np.einsum("jk,jkl->kl", row_signs, values.reshape(-1, BINS, values.shape[1]))
        np.einsum("ijk,jk->ik", values.reshape(len(values), -1, BINS), column_signs)
        np.einsum("ij,ij->i", values, values)
        np.einsum("ij,ij->j", values, values)


def best_seconds(project: Callable[[list], None], blocks: list, runs: int) -> float:
    times = []
    for _ in range(1 + runs):  # The first run loads or compiles the kernel.
        start = time.thread_time()
        project(blocks)
        times.append(time.thread_time() - start)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernel", description=__doc__)
    parser.add_argument("--rows", type=int, default=4096, help="a multiple of 32")
    parser.add_argument("--columns", type=int, default=4096, help="a multiple of 256")
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    shape = f"{options.rows} × {options.columns}"
    print(f"| {shape} | oracle | NumPy, sums only | kernel | against the oracle |")
    print("|---|--:|--:|--:|--:|")
    for kind in KINDS:
        matrix, blocks = stored_matrix(kind, options.rows, options.columns)
        oracle, sums, kernel = (
            matrix.stored_bytes / 1e9 / best_seconds(project, blocks, options.runs)
            for project in (with_oracle, with_sums_only, with_kernel)
        )
        rates = " | ".join(f"{rate:.2f} GB/s" for rate in (oracle, sums, kernel))
        print(f"| {kind} | {rates} | {kernel / oracle:.1f}× |")


if __name__ == "__main__":
    main()
