"""Indexing under kills at random moments, from a server that fails a share of its requests.

A round indexes a model and its fine-tune into an empty store. The process is killed and started
again until it gets through. After each kill the store must pass `check`, no later run may ask for
the weights of a shard that was finished, and the round must end with a clean run's lineage.
"""

import argparse
import multiprocessing
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import weightprint
from tests.support.models import llama, save, tuned
from tests.support.servers import Faults, RangeServer
from weightprint.pipeline.index.types import ShardPlan
from weightprint.results import Lineage
from weightprint.settings import Settings
from weightprint.store.maintenance import check
from weightprint.store.records import load
from weightprint.store.store import Store

MODELS = ("base", "tuned")
# Against a whole run. Above 1, so that kills reach its last steps and some runs get through.
LONGEST_LIFE = 1.25
FORK = multiprocessing.get_context("fork")
FAULTS = ("failed runs", "unclean checks", "finished shards read again", "results that differ")


def index(urls: list[str], home: Path) -> float:
    start = time.perf_counter()
    weightprint.index(*urls, settings=Settings(home=home))
    return time.perf_counter() - start


def index_until(seconds: float | None, urls: list[str], home: Path) -> int | None:
    """Forked from a warm process, so that the kill lands in the work and not in an import."""
    process = FORK.Process(target=index, args=(urls, home))
    process.start()
    process.join(seconds)
    process.kill()
    process.join()
    return process.exitcode


def lineage(home: Path) -> Lineage:
    found = weightprint.get_lineage(settings=Settings(home=home))
    return replace(found, models=tuple(replace(model, indexed_at="") for model in found.models))


def finished_shards(home: Path) -> dict[str, int]:
    """The path of each on the server, with the offset at which its weights begin."""
    found = {}
    for result in home.rglob("result.json.gz"):
        plan = load(ShardPlan, result.with_name("plan.json").read_bytes(), str(result))
        model = plan.source.rstrip("/").rpartition("/")[2]
        found[f"/{model}/{plan.shard.file}"] = plan.shard.matrices[0].spans[0].offset
    return found


class Trial:
    def __init__(self, server: RangeServer, launcher: Executor, work: Path, shards: int) -> None:
        self.server, self.launcher, self.work, self.shards = server, launcher, work, shards
        self.counts: Counter[str] = Counter()
        self.urls = [f"{server.url}/{model}/" for model in MODELS]
        launcher.submit(index, self.urls, work / "clean").result()
        self.expected = lineage(work / "clean")
        assert [pair.verdict for pair in self.expected.pairs] == ["related"]

    def run(self, home: Path, seconds: float | None) -> bool:
        """Whether the run was killed."""
        earlier, finished = len(self.server.log), finished_shards(home)
        code = self.launcher.submit(index_until, seconds, self.urls, home).result()
        again = {
            request.path
            for request in self.server.log[earlier:]
            if request.start >= finished.get(request.path, sys.maxsize)
        }
        self.counts["finished shards read again"] += len(again)
        self.counts["finished shards carried over"] += len(finished)
        self.counts["failed runs"] += code not in (0, -signal.SIGKILL)
        self.counts["unclean checks"] += not check(Store.open(Settings(home=home))).ok
        return code == -signal.SIGKILL

    def round(self, kills: int, longest_life: float, rng: random.Random) -> None:
        with tempfile.TemporaryDirectory(dir=self.work) as scratch:
            home = Path(scratch)
            while self.run(home, rng.uniform(0, longest_life) if self.kills < kills else None):
                self.counts["kills"] += 1
                done = len(finished_shards(home))
                stage = "no" if not done else "every" if done == 2 * self.shards else "some"
                self.counts[f"kills with {stage} shard finished"] += 1
            self.counts["rounds"] += 1
            self.counts["results that differ"] += lineage(home) != self.expected

    @property
    def kills(self) -> int:
        return self.counts["kills"]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.faults", description=__doc__)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--share", type=float, default=0.2, help="of the requests that fail")
    parser.add_argument("--shards", type=int, default=6)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=options.work) as scratch,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as launcher,
        RangeServer(scratch) as server,
    ):
        work, base = Path(scratch), llama(layers=6, hidden=256, neurons=768, vocabulary=2048)
        for name, tensors in zip(MODELS, (base, tuned(base)), strict=True):
            save(work / name, tensors, shards=options.shards, config={"model_type": "llama"})
        trial = Trial(server, launcher, work, options.shards)
        server.log.clear()
        server.faults = Faults(share=options.share, seed=options.seed, stall_seconds=0.05)
        whole_run = launcher.submit(index, trial.urls, work / "timed").result()
        rng = random.Random(options.seed)
        while trial.kills < options.kills:
            trial.round(options.kills, whole_run * LONGEST_LIFE, rng)
    counts = trial.counts
    counts["requests"] = len(server.log)
    counts["requests failed"] = sum(bool(request.fault) for request in server.log)
    print("| | count |\n|---|--:|")
    for title in [*sorted(counts.keys() - set(FAULTS)), *FAULTS]:
        print(f"| {title} | {counts[title]:,} |")
    return int(any(counts[fault] for fault in FAULTS))


if __name__ == "__main__":
    sys.exit(main())
