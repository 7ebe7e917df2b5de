"""`identify --against` with an empty catalogue.

zoo:  each model of zoo.tsv against the zoo's roots, all read from the Hub by ranges.
many: a model against 150 references on a loopback Hub that waits before each answer, twice.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from huggingface_hub import ModelCard

import weightprint
from benchmarks.accuracy.zoo import ZOO, Animal
from tests.support.models import llama, save, tuned
from tests.support.servers import HubServer
from weightprint.pipeline.identify.references import CONNECTIONS
from weightprint.settings import Settings


def root_of(animal: Animal) -> Animal:
    parent = next((each for each in ZOO if each.name == animal.parent), None)
    return root_of(parent) if parent else animal


def zoo(scratch: Path) -> bool:
    settings, families = Settings(home=scratch), {each.hub_id: each.family for each in ZOO}
    roots, passed = [each.hub_id for each in ZOO if not each.parent], True
    print("model | matches | bytes read | share | bytes of references | faults")
    for animal in ZOO:
        others = [root for root in roots if root != animal.hub_id]
        found = weightprint.identify(animal.hub_id, against=others, settings=settings)
        with weightprint.open_checkpoint(animal.hub_id, settings=settings) as reader:
            size = sum(tensor.stored_bytes for tensor in reader.tensors.values())
        family = {root for root in others if families[root] == animal.family}
        cards = {m.name: ModelCard.load(m.name).data.get("license") for m in found.matches}
        checks = {
            "not its family": {match.name for match in found.matches} == family,
            "base not first": not animal.parent or list(cards)[:1] == [root_of(animal).hub_id],
            "licence": all(match.license == cards[match.name] for match in found.matches),
            "too many bytes": found.bytes_read < max(size / 100, 4e6),
            f"unchecked {[each.name for each in found.unread]}": not found.unread,
        }
        faults = [fault for fault, holds in checks.items() if not holds]
        passed &= not faults
        matches = ", ".join(f"{m.name} {m.similarity:.3f} ({m.license})" for m in found.matches)
        sampled = sum(each.bytes_read for each in found.references)
        read = f"{found.bytes_read:,} | {found.bytes_read / size:.2%} | {sampled:,}"
        print(f"{animal.hub_id} | {matches or 'none'} | {read} | {faults or ''}", flush=True)
    return passed


def ask(model: Path, references: list[str], home: Path) -> tuple[float, float, list[str]]:
    began, used = time.perf_counter(), time.process_time()
    found = weightprint.identify(model, against=references, settings=Settings(home=home))
    names = [match.name for match in found.matches]
    return time.perf_counter() - began, time.process_time() - used, names


def many(scratch: Path, count: int, alike: int, latency: float) -> bool:
    """Each answer comes from a new process, and its time includes the imports."""
    model, passed = save(scratch / "model", tuned(llama(0))), True
    references, home = [f"org/base-{number}" for number in range(count)], scratch / "home"
    with HubServer(scratch / "hub", latency=latency) as hub:
        hub.cdn.latency, os.environ["HF_ENDPOINT"] = latency, hub.url
        for number, name in enumerate(references):
            tensors = llama(number) if number < alike else llama(number, hidden=80)
            card = "---\nlicense: mit\n---\n"
            hub.publish(name, save(scratch / "draft", tensors, config={}, card=card))
        for run in ("first", "second"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                served = time.process_time()
                seconds, cpu, matches = pool.submit(ask, model, references, home).result()
                served = time.process_time() - served
            requests = [*hub.log, *hub.cdn.log]
            weights = sum(request.path.endswith(".safetensors") for request in requests)
            waited = len(requests) * latency / CONNECTIONS
            print(
                f"{run}: {seconds:.1f} s, {cpu:.1f} s of CPU and {served:.1f} s of the Hub's. "
                f"{len(requests):,} requests, {weights:,} for weights, wait {waited:.1f} s or more"
            )
            passed &= matches == references[:1] and (run == "first" or not weights)
            hub.log.clear()
            hub.cdn.log.clear()
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["zoo", "many"])
    parser.add_argument("--references", type=int, default=150)
    parser.add_argument("--alike", type=int, default=30, help="how many have the model's shapes")
    parser.add_argument("--latency", type=float, default=0.05)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if given.case == "zoo":
            ok = zoo(Path(folder))
        else:
            ok = many(Path(folder), given.references, given.alike, given.latency)
    raise SystemExit(not ok)
