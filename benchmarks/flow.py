"""A large mixture of experts through the `index-model` flow, beside the plain command.

Both commands run in this process, which has already indexed a small model each way, so start-up
is left out. The flow runs on Prefect's embedded server, which shares the cores. Then the model is
compared with a fine-tune of it, at two sizes, to show how matching grows with the tensor count.
"""

import argparse
import io
import json
import os
import tempfile
import time
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np

from benchmarks.synthetic import Files, Shapes, pool, safetensors_files, write
from tests.support.models import tuned
from weightprint import cli
from weightprint.pipeline.session import Session
from weightprint.settings import Settings
from weightprint.store.store import Store

EXPERTS = 128
SMALLER_BY = 10


def expert_shapes(tensors: int, hidden: int) -> Shapes:
    """Real experts are hundreds of times larger, which would hide what a task costs."""
    layer = {f"self_attn.{name}_proj": (hidden, hidden) for name in "qkvo"}
    layer |= {"input_layernorm": (hidden,), "mlp.gate": (EXPERTS, hidden)}
    for expert in range(EXPERTS):
        layer |= {
            f"mlp.experts.{expert}.{name}_proj": (hidden // 2, hidden) for name in ("gate", "up")
        }
        layer[f"mlp.experts.{expert}.down_proj"] = (hidden, hidden // 2)
    return {
        f"model.layers.{number}.{name}.weight": shape
        for number in range(max(round(tensors / len(layer)), 1))
        for name, shape in layer.items()
    }


def fine_tune(files: Files) -> Files:
    moved = tuned({"pool": np.frombuffer(pool("BF16"), ml_dtypes.bfloat16)})["pool"].tobytes()
    return {name: replace(file, pool=moved) for name, file in files.items()}


def command(home: Path, *arguments: object) -> tuple[float, dict]:
    """Seconds, and the JSON that was printed."""
    os.environ["WEIGHTPRINT_HOME"] = str(home)
    with redirect_stdout(io.StringIO()) as printed:
        start = time.perf_counter()
        code = cli.run([*map(str, arguments), "--json"])
        seconds = time.perf_counter() - start
    assert code == 0
    return seconds, json.loads(printed.getvalue())


def measure(work: Path, tensors: int, shards: int, hidden: int) -> str:
    shapes = expert_shapes(tensors, hidden)
    files = safetensors_files(shapes, shards=shards)
    with tempfile.TemporaryDirectory(dir=work) as scratch:
        folder = Path(scratch)
        base, relative = write(files, folder / "base"), write(fine_tune(files), folder / "tuned")
        os.sync()  # Or the writing back would be timed.
        plain, first = command(folder / "plain", "index", base)
        flow, second = command(folder / "flow", "index", base, "--prefect")
        assert first["models"][0]["id"] == second["models"][0]["id"]
        Session(Store.open(Settings(home=folder / "plain"))).resolve(relative)
        compare, pair = command(folder / "plain", "compare", "base", "tuned")
    gigabytes = sum(file.size for file in files.values()) / 1e9
    return (
        f"| {len(shapes):,} | {shards} | {gigabytes:.2f} GB | {plain:.1f} s | {flow:.1f} s "
        f"| {flow / plain:.2f}× | {compare:.1f} s | {compare / len(shapes) * 1e6:.0f} µs "
        f"| {pair['verdict']}, {len(pair['tensors']):,} matched |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.flow", description=__doc__)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--tensors", type=int, default=90_000)
    parser.add_argument("--shards", type=int, default=200)
    parser.add_argument("--hidden", type=int, default=128)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    os.environ.pop("PREFECT_API_URL", None)
    os.environ["PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"] = "WARNING"
    with tempfile.TemporaryDirectory(dir=options.work) as scratch:
        work = Path(scratch)
        os.environ["PREFECT_HOME"] = str(work / "prefect")
        measure(work, 1, 2, options.hidden)
        print(
            f"| tensors, {os.cpu_count()} cores | shards | size | command | flow | flow / command "
            "| `compare` | a tensor | answer |\n|--:|--:|--:|--:|--:|--:|--:|--:|---|"
        )
        for share in (SMALLER_BY, 1):
            shards = max(options.shards // share, 1)
            print(measure(work, options.tensors // share, shards, options.hidden), flush=True)
        stop_prefect()


def stop_prefect() -> None:
    """Before its home is deleted, and once it has been sent everything."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker
    from prefect.server.api.server import SubprocessASGIServer

    EventsWorker.drain_all()
    APILogWorker.drain_all()
    SubprocessASGIServer().stop()


if __name__ == "__main__":
    main()
