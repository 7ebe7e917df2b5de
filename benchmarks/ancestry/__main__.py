"""Train families from pretrained models, and hold Weightprint's trees against the true ones.

Prints a Markdown table and every miss. The families take about 8 GB for each base under WORK, and
are kept for the next run. Training needs the `accuracy` dependency group.
"""

import argparse
import hashlib
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import median

import weightprint
from benchmarks.ancestry.recipes import HALVES, PUBLIC, Base, jobs, parents
from benchmarks.ancestry.score import Score, score_claims, score_pairs, score_runs, score_tree
from weightprint import Edge, Settings
from weightprint.lineage.assertion import Assertion
from weightprint.lineage.pair.compare import compare
from weightprint.pipeline.family import TracedFamily
from weightprint.store import maintenance
from weightprint.store.store import Store

UNSCORED = "siblings that moved unequally: no side"
"""Counted but no miss: alone, a sibling that barely moved is as good as the parent."""


class Catalogue:
    """A family under meaningless names, with nothing beside the weights but `config.json`."""

    def __init__(self, folder: Path, members: list[str], scratch: Path, salt: str) -> None:
        hidden = {hashlib.sha256((salt + m).encode()).hexdigest()[:8]: m for m in members}
        self.names, self.settings = hidden, Settings(home=scratch / f"store-{salt}")
        for name, member in hidden.items():
            (scratch / name).mkdir(exist_ok=True)
            for file in ("model.safetensors", "config.json"):
                if not (scratch / name / file).exists():
                    (scratch / name / file).symlink_to(folder / member / file)
        shuffled = sorted(hidden, key=lambda name: name[::-1])
        weightprint.index(*(scratch / name for name in shuffled), settings=self.settings)

    def tree(self) -> list[Edge]:
        found = weightprint.get_lineage(settings=self.settings).tree
        return [replace(e, parent=self.names[e.parent], child=self.names[e.child]) for e in found]

    def pairs_alone(self) -> list[weightprint.Pair]:
        stored = Store.open(self.settings).relatives.pairs()
        return [replace(pair, a=self.names[pair.a], b=self.names[pair.b]) for pair in stored]

    def judge(self) -> Callable[[str, str], bool]:
        """Whether a card of one member that names another would be confirmed."""
        family = TracedFamily.around(Store.open(self.settings), *self.names)
        hidden = {member: name for name, member in self.names.items()}
        return lambda *ends: family.judge(Assertion(*map(hidden.get, ends))).status == "confirmed"

    def moved(self, ancestor: str, member: str) -> float:
        """The drift of the median matrix."""
        store, hidden = Store.open(self.settings), {m: name for name, m in self.names.items()}
        pair = compare(store.fingerprint(hidden[ancestor]), store.fingerprint(hidden[member]))
        return median(tensor.drift or 0 for tensor in pair.tensors if tensor.rows > 1)

    def index_as_saved(self, folder: Path, members: list[str]) -> None:
        """Take these from their folders as Trainer left them. Its checkpoints have no card."""
        for name, member in self.names.items():
            if member in members:
                weightprint.index(folder / member, name=name, force=True, settings=self.settings)

    def remove(self, member: str) -> None:
        hidden = [name for name, true in self.names.items() if true == member]
        maintenance.remove(Store.open(self.settings), hidden)


def examine(base: Base, folder: Path, scratch: Path, orders: int, score: Score) -> None:
    truth, before = parents(base), len(score.misses)
    catalogue = Catalogue(folder, ["root", *truth], scratch, f"{base.name}-0")
    score_tree(score, "tree", tree := catalogue.tree(), truth)
    runs = [job.models for job in jobs(base) if job.save_every]
    score_runs(score, "runs in order", tree, runs)
    score_claims(score, truth, catalogue.judge())
    fine_tunes = {job.models[-1]: job.parent for job in jobs(base) if job.steps}
    score_pairs(score, catalogue.pairs_alone(), truth, fine_tunes, cache(catalogue.moved))
    for order in range(1, max(orders, 2)):
        again = Catalogue(folder, ["root", *truth], scratch, f"{base.name}-{order}")
        is_same = {(e.parent, e.child) for e in again.tree()} == {(e.parent, e.child) for e in tree}
        score.note("the same tree under other names, in another order", is_same, str(order))
    again.index_as_saved(folder, [checkpoint for run in runs for checkpoint in run])
    score_tree(score, "with trainer_state.json", saved := again.tree(), truth)
    whole_runs = [["root", *run] for run in runs]
    score_runs(score, "with trainer_state.json: runs in order", saved, whole_runs)
    catalogue.remove("root")
    score_tree(score, "root left out", catalogue.tree(), truth, absent="root")
    score.misses[before:] = [
        f"{base.name}: {m}" for m in score.misses[before:] if UNSCORED not in m
    ]


def examine_public(half: str, scratch: Path, score: Score) -> None:
    for number, (parent, child) in enumerate(PUBLIC[half]):
        pair = weightprint.compare(
            parent, child, settings=Settings(home=scratch / f"public-{number}")
        )
        subject = f"{parent} -> {child}: {pair.upstream_reason}"
        score.note("public pairs: parent named", pair.upstream == "a", subject)
        score.note("public pairs: not the wrong side", pair.upstream != "b", subject)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ancestry", description=__doc__)
    parser.add_argument("--work", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--half", choices=HALVES, default="held-out")
    parser.add_argument("--only", action="append", help="a base's name, or `public`")
    parser.add_argument("--orders", type=int, default=2, help="indexings of a family: 2 or more")
    parser.add_argument("--torch-python", default=sys.executable, help="the one to train in")
    options, score = parser.parse_args(), Score()
    options.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.work) as scratch:
        for base in HALVES[options.half]:
            if base.name in (options.only or [base.name]):
                folder = options.work / base.name
                train = [options.torch_python, "-m", "benchmarks.ancestry.train", base.name, folder]
                subprocess.run(train, check=True, stdout=sys.stderr)
                examine(base, folder, Path(scratch), options.orders, score)
        if "public" in (options.only or ["public"]):
            examine_public(options.half, Path(scratch), score)
    print("| check | measured |\n|---|---|")
    for check in (check for check in score.counts if not check.endswith(" of")):
        print(f"| {check} | {score.figure(check)} |")
    print("\nMisses:\n", *(f"- {miss}" for miss in score.misses), sep="\n")


if __name__ == "__main__":
    main()
