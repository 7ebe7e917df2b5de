"""Peak memory of `weightprint index`, its time against size, and the size of the fingerprint.

Each case is one whole process with an empty store. Those marked as served are never written to
disk: a loopback server makes them as they are read, on the same cores.
"""

import argparse
import itertools
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.peers import WEIGHTPRINT, run_in
from benchmarks.synthetic import (
    LLAMA_7B,
    Files,
    SyntheticServer,
    llama_shapes,
    safetensors_files,
    write,
)
from weightprint.formats.limits import MAX_TENSORS

TENSOR_WIDTH = 4096
EXPERTS = 384  # in a layer, as Kimi K2 has


def one_tensor(size: float) -> Files:
    return safetensors_files({"weight": (int(size / 2 / TENSOR_WIDTH), TENSOR_WIDTH)})


def llama(size: float, shards: int, **widths: int) -> Files:
    return safetensors_files(llama_shapes(size, **widths), shards=shards)


def experts(count: float, shards: int) -> Files:
    """So small that only their number matters."""
    names = (
        f"model.layers.{layer}.mlp.experts.{expert}.{part}_proj.weight"
        for layer in itertools.count()
        for expert in range(EXPERTS)
        for part in ("gate", "up", "down")
    )
    shapes = dict.fromkeys(itertools.islice(names, int(count)), (32, 32))
    return safetensors_files(shapes, shards=shards)


def cases(scale: float) -> Iterator[tuple[str, Callable[[], Files], bool]]:
    """A title, what makes the files, and whether they are served."""
    yield "11 shards, on disk", partial(llama, 4e9 * scale, 11), False
    yield "one tensor, on disk", partial(one_tensor, 4e9 * scale), False
    for size in (2.5e9, 10e9):
        yield "one tensor, served", partial(one_tensor, size * scale), True
    narrow = {"hidden": 512, "neurons": 1408, "vocabulary": 1000}
    yield "200 shards, served", partial(llama, 4e9 * scale, 200, **narrow), True
    for title, size in (("Llama 7B's shapes", 13.48e9), ("more of its layers", 55e9)):
        yield f"{title}, 11 shards, served", partial(llama, size * scale, 11, **LLAMA_7B), True
    # These come last: a process's peak is never reported as less than that of its parent.
    for count, shards, files in ((300_000, 1, "one file"), (MAX_TENSORS, 100, "100 files")):
        title = f"{count * scale:,.0f} small tensors in {files}"
        yield title, partial(experts, count * scale, shards), False


def measure(files: Files, is_served: bool, work: Path) -> tuple[float, float, int]:
    """Seconds, peak megabytes, and the bytes of the whole store."""
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=work)))
        if is_served:
            source = f"{stack.enter_context(SyntheticServer(files)).url}/{[*files][-1]}"
        else:
            source = write(files, scratch / "model")
        home = scratch / "home"
        seconds, megabytes = run_in(home, [WEIGHTPRINT, "index", source])
        return seconds, megabytes, sum(f.stat().st_size for f in home.rglob("*") if f.is_file())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    parser.add_argument("--only", default="", help="run the cases whose title holds this")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    measure(one_tensor(1e6), False, options.work)  # Compiles the kernel, if nothing has yet.
    print("| BF16 checkpoint | size | peak memory | time | for each GB | store |")
    print("|---|--:|--:|--:|--:|--:|")
    for title, make, is_served in cases(options.scale):
        if options.only in title:
            files = make()
            size = sum(file.size for file in files.values())
            seconds, megabytes, stored = measure(files, is_served, options.work)
            print(
                f"| {title} | {size / 1e9:.1f} GB | {megabytes:.0f} MB | {seconds:.1f} s "
                f"| {seconds / size * 1e9:.2f} s | {stored / size:.2%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
