"""Indexing a PyTorch zip file from the page cache, beside the same weights as safetensors.

Time is that of the Python API in a warm process, as in `throughput`. Memory is the peak of a whole
`weightprint index` process.
"""

import argparse
import math
import os
import statistics
import struct
import tempfile
import zipfile
from pathlib import Path

import numpy as np

from benchmarks.peers import WEIGHTPRINT, run_in
from benchmarks.synthetic import Shapes, SyntheticFile, llama_shapes, safetensors_files, write
from benchmarks.throughput import index_seconds
from tests.support.pytorch import Call, Storage, Writer
from weightprint.formats.encodings.base import DTYPES
from weightprint.formats.model import row_major

ALIGNMENT = 64  # as torch pads
HEADER_BYTES = 30 + 4 + 20  # a local header, with the padding's own fields and zip64's


def write_zip(shapes: Shapes, values: SyntheticFile, path: Path) -> None:
    """The tensors of a safetensors file, laid out as `torch.save` does."""
    state = {}
    for name, shape in shapes.items():
        storage = Storage(np.broadcast_to(np.zeros((), DTYPES["BF16"]), shape))
        args = storage, 0, shape, row_major(shape), False, Call("collections.OrderedDict")
        state[name] = Call("torch._utils._rebuild_tensor_v2", args)
    with path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("archive/data.pkl", Writer().dumps(state))
        stop = len(values.header)
        for key, shape in enumerate(shapes.values()):
            start, stop = stop, stop + 2 * math.prod(shape)
            member = zipfile.ZipInfo(f"archive/data/{key}")
            padding = -(file.tell() + HEADER_BYTES + len(member.filename)) % ALIGNMENT
            member.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
            with archive.open(member, "w", force_zip64=True) as stream:
                stream.writelines(values.pieces(start, stop))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.containers", description=__doc__)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--gigabytes", type=float, default=2, help="of each of the two files")
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    shapes = llama_shapes(options.gigabytes * 1e9)
    files = safetensors_files(shapes)
    with tempfile.TemporaryDirectory(dir=options.work) as name:
        scratch = Path(name)
        plain = write(files, scratch) / "model.safetensors"
        write_zip(shapes, files[plain.name], zipped := scratch / "pytorch_model.bin")
        os.sync()
        paths = {"safetensors": plain, "PyTorch zip": zipped}
        peaks = [
            run_in(scratch / f"whole-{at}", [WEIGHTPRINT, "index", path])[1]
            for at, path in enumerate([plain, *paths.values()])  # The first may compile the kernel.
        ][1:]
        rounds = [list(map(index_seconds, paths.values())) for _ in range(1 + options.runs)]
        size = plain.stat().st_size
    times = list(map(statistics.median, zip(*rounds[1:], strict=True)))
    print(f"| BF16, {size / 1e9:.2f} GB | index | ratio | peak memory | ratio |")
    print("|---|--:|--:|--:|--:|")
    for title, time, peak in zip(paths, times, peaks, strict=True):
        print(
            f"| {title} | {time:.2f} s | {time / times[0]:.2f}× "
            f"| {peak:.0f} MB | {peak / peaks[0]:.2f}× |"
        )


if __name__ == "__main__":
    main()
