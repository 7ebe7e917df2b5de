"""Submit runs to `weightprint serve` while others are indexing, and count the answers.

Each submission is the one request that the dashboard's Run form sends, and none is retried.
`serve` starts as many of the submitted runs as it has room for; the rest are left in its queue.
"""

import argparse
import asyncio
import os
import statistics
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from tests.support.models import llama, save
from tests.support.processes import PATIENCE, eventually
from tests.support.service import Service, drain_prefect, serving
from weightprint.cli.serve import turn_telemetry_off


@dataclass
class Tally:
    statuses: Counter[int] = field(default_factory=Counter)
    seconds: list[float] = field(default_factory=list)
    indexed: int = 0
    """Runs of `index-model` that were going on meanwhile, and completed."""
    lost: int = 0
    """Those that the server failed, in spite of the retries of Prefect's client."""


async def submit_while_indexing(
    service: Service, form: dict, runs: int, clients: int, models: Sequence[Path]
) -> Tally:
    """`clients` submit `form` `runs` times in all, while each of `models` is indexed in a loop."""
    from prefect.settings import temporary_settings

    from weightprint.flows import index_model

    deployment = service.deployment("index-model/default")["id"]
    url = f"{service.api}/deployments/{deployment}/create_flow_run"
    tally, waiting = Tally(), iter(range(runs))

    async def index(model: Path) -> None:
        while tally.statuses.total() < runs:
            try:
                await index_model(str(model), force=True)
                tally.indexed += 1
            except httpx.HTTPError:
                tally.lost += 1

    def submit() -> None:
        eventually(lambda: service.runs_of(models[0]), "the indexing to start")
        # The server drops a connection after an error, which would fail the next request too.
        with httpx.Client(timeout=PATIENCE, headers={"Connection": "close"}) as client:
            for _ in waiting:
                answer = client.post(url, json=form)
                tally.seconds.append(answer.elapsed.total_seconds())
                tally.statuses.update([answer.status_code])

    with temporary_settings({"api.url": service.api}):
        indexing = asyncio.gather(*map(index, models))
        await asyncio.gather(indexing, *(asyncio.to_thread(submit) for _ in range(clients)))
    return tally


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.submissions", description=__doc__)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--clients", type=int, default=4, help="that submit at the same time")
    parser.add_argument("--indexing", type=int, default=2, help="runs that go on meanwhile")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    turn_telemetry_off()
    os.environ.pop("PREFECT_API_URL", None)
    with tempfile.TemporaryDirectory(dir=options.work) as scratch:
        work = Path(scratch).absolute()
        os.environ.update(
            PREFECT_HOME=str(work / "prefect"),
            WEIGHTPRINT_HOME=str(work / "home"),
            PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL="WARNING",
            PREFECT_SERVER_LOG_RETRYABLE_ERRORS="true",
        )
        submitted, *models = (
            save(work / f"model-{seed}", llama(seed), shards=4)
            for seed in range(options.indexing + 1)
        )
        form = {"parameters": {"model": str(submitted)}}
        with serving(work) as service:
            tally = asyncio.run(
                submit_while_indexing(service, form, options.runs, options.clients, models)
            )
            drain_prefect()
            locked = service.log.read_text().count("(sqlite3.OperationalError) database is locked")
    failed = sum(count for status, count in tally.statuses.items() if status >= 500)
    print(
        '| submitted | accepted | 5xx | "database is locked" in the server\'s log '
        "| runs indexed meanwhile | lost | median answer | slowest |\n"
        "|--:|--:|--:|--:|--:|--:|--:|--:|\n"
        f"| {options.runs} | {tally.statuses[201]} | {failed} | {locked} | {tally.indexed} "
        f"| {tally.lost} | {statistics.median(tally.seconds):.2f} s | {max(tally.seconds):.2f} s |"
    )


if __name__ == "__main__":
    main()
