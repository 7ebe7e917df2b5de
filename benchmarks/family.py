"""The lineage of a new member of a large family at a 7B model's widths, against indexing it.

The members are a slice of a Llama 7B: some of its 32 layers, and as large a share of its
vocabulary. Each is the base's synthetic weights plus noise of its own, which is indexed and then
deleted.

`index` reads the new member from the page cache. `pairs` screens the catalogue, then measures and
records a pair with each relative. `tree` directs those pairs. The relatives' pairs with each
other, which a real catalogue would hold, are recorded outside the timing. The tree samples a fixed
number of lines, so it weighs more in a thin slice than in a whole model.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np

from benchmarks.synthetic import LLAMA_7B, Files, llama_shapes, pool, safetensors_files, write
from tests.support.models import tuned
from weightprint.pipeline import relatives
from weightprint.pipeline.index.types import IndexRequest
from weightprint.pipeline.lineage import TRACED_RELATIVES, pairs_of, record_lineage
from weightprint.pipeline.session import Session
from weightprint.results import Pair
from weightprint.settings import Settings
from weightprint.store.store import Store

LAYERS, BF16_BYTES = 32, 13.5e9


def member(layers: int, number: int) -> Files:
    """The base is number 0."""
    share = layers / LAYERS
    widths = LLAMA_7B | {"vocabulary": round(LLAMA_7B["vocabulary"] * share)}
    files = safetensors_files(llama_shapes(BF16_BYTES * share, **widths))
    weights = {"pool": np.frombuffer(pool("BF16"), ml_dtypes.bfloat16)}
    moved = (tuned(weights, seed=number) if number else weights)["pool"].tobytes()
    return {name: replace(file, pool=moved) for name, file in files.items()}


def fill(store: Store, work: Path, layers: int, members: int) -> None:
    for number in range(members):
        folder = write(member(layers, number), work / f"member-{number}")
        name = Session(store).resolve(folder)
        store.relatives.record(store.version(name), [])
        shutil.rmtree(folder)


def timed(step: Callable[[], object]) -> tuple[float, float]:
    """Seconds on the clock, and of all processors."""
    start, used = time.perf_counter(), time.process_time()
    step()
    return time.perf_counter() - start, time.process_time() - used


def record_among_nearest(store: Store, pairs: list[Pair], new: str) -> None:
    """As in a real catalogue. The tree would measure the pairs that it did not find."""
    nearest = sorted(pairs, key=lambda pair: -pair.similarity)[: TRACED_RELATIVES - 1]
    versions = store.catalogue.current(set().union(*map(relatives.ends, nearest)) - {new})
    for name, version in versions.items():
        known = {name}.union(*map(relatives.ends, store.relatives.pairs([name])))
        others = [other for each, other in versions.items() if each not in known]
        store.relatives.record(version, relatives.measure(store, version, others))


def measure(store: Store, folder: Path, members: int) -> list[tuple[float, float]]:
    steps = [
        timed(lambda: Session(store).index_one(IndexRequest(str(folder), force=True))),
        timed(lambda: record_lineage(store, folder.name)),
    ]
    pairs = store.relatives.pairs([folder.name])
    assert [pair.verdict for pair in pairs] == ["related"] * members
    record_among_nearest(store, pairs, folder.name)
    steps.append(timed(lambda: pairs_of(store, [folder.name])))
    store.catalogue.remove([folder.name])
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.family", description=__doc__)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--layers", type=int, default=2, help=f"of {LAYERS}")
    parser.add_argument("--members", type=int, default=50, help="at most 50 are compared")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.work) as scratch:
        work = Path(scratch)
        store = Store.open(Settings(home=work / "home", database_url=None, files_url=None))
        fill(store, work, options.layers, options.members)
        folder = write(files := member(options.layers, options.members), work / "new")
        os.sync()  # Or the writing back would be timed.
        runs = [measure(store, folder, min(options.members, 50)) for _ in range(options.runs)]
    gigabytes = sum(file.size for file in files.values()) / 1e9
    print(
        f"| {gigabytes:.2f} GB, {options.members} relatives, {os.cpu_count()} cores "
        "| index | pairs | tree | lineage / index |\n|---|--:|--:|--:|--:|"
    )
    for place, title in enumerate(("elapsed", "processor time")):
        index, pairs, tree = (
            statistics.median(run[place] for run in step) for step in zip(*runs, strict=True)
        )
        print(
            f"| {title} | {index:.2f} s | {pairs:.2f} s | {tree:.2f} s "
            f"| {(pairs + tree) / index:.1f}× |"
        )


if __name__ == "__main__":
    main()
