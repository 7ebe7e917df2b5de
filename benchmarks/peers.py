"""Weightprint beside modelDNA and Cisco's Model Provenance Kit: speed, and accuracy on the zoo.

Each peer is installed into an environment of its own under the work folder, which takes `uv`,
and `micromamba` for Python 3.12 and a CPU build of torch. The peers run offline, on local folders.
"""

import argparse
import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import weightprint
from benchmarks.accuracy.zoo import ZOO, fetch, link_without_card

PAIR = ("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct")
WEIGHTPRINT = Path(sys.executable).with_name("weightprint")
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


@dataclass(frozen=True)
class Peer:
    key: str
    title: str
    requirement: str
    command: str
    create: str
    """The command that makes its environment, less the path at the end."""
    related: frozenset[str]
    """Its verdicts that claim lineage."""
    unsure: frozenset[str]
    """Its verdicts that abstain, or hedge."""
    variables: dict[str, str]


PEERS = (
    Peer(
        "modeldna",
        "modelDNA 0.1.0",
        "modeldna==0.1.0",
        "modeldna",
        "uv venv --no-config --python 3.11",
        frozenset({"EXACT_COPY", "QUANTIZED_COPY", "FINE_TUNE", "SAME_LINEAGE", "LIKELY_MERGE"}),
        frozenset({"SAME_FAMILY_UNRESOLVED", "INSUFFICIENT"}),
        {},
    ),
    Peer(
        "cisco",
        "Cisco Model Provenance Kit 1.0.0",
        "cisco-ai-provenance-kit==1.0.0",
        "provenancekit",
        "micromamba create -y -c conda-forge python=3.12 pytorch-cpu -p",
        frozenset(
            {"Confirmed Match", "High-Confidence Match", "High-Confidence Match (metadata only)"}
        ),
        frozenset({"Weak Match", "Weak Match (metadata only)"}),
        {"OMP_NUM_THREADS": "1"},  # Its fastest setting on two cores.
    ),
)


def install(peer: Peer, work: Path) -> Path:
    """The `bin` folder of the peer's environment."""
    programs = work / "peers" / peer.key / "bin"
    if not programs.exists():
        subprocess.run([*peer.create.split(), programs.parent], check=True, stdout=sys.stderr)
    if not (programs / peer.command).exists():
        options = ["--no-config", "--compile-bytecode", "--python", programs / "python"]
        subprocess.run(["uv", "pip", "install", *options, peer.requirement], check=True)
    return programs


def environment(peer: Peer | None, home: Path | str) -> dict[str, str]:
    """Variables that put all of a tool's state under `home`."""
    own = {"HOME": str(home), **peer.variables} if peer else {"WEIGHTPRINT_HOME": str(home)}
    return {**os.environ, **OFFLINE, **own}


def run_cold(command: list, peer: Peer | None, work: Path) -> tuple[float, float]:
    """Seconds and peak megabytes of one whole process that starts with no stored state."""
    with tempfile.TemporaryDirectory(dir=work) as home:
        return run_in(home, command, peer)


def run_in(home: Path | str, command: list, peer: Peer | None = None) -> tuple[float, float]:
    with tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        process = subprocess.Popen(
            command, env=environment(peer, home), stdout=output, stderr=output
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            output.seek(0)
            sys.exit(f"{command[0]} failed:\n{output.read().decode()}")
    return seconds, usage.ru_maxrss * 1024 / 1e6


def speed(options: argparse.Namespace) -> None:
    # modelDNA names a file after both paths, and those in the Hub's cache are too long for that.
    pair = [Path(tempfile.mkdtemp(dir=options.work)) for _ in PAIR]
    for hub_id, folder in zip(PAIR, pair, strict=True):
        link_without_card(fetch(hub_id, options.zoo), folder)
    compileall.compile_dir(Path(weightprint.__file__).parent, quiet=1)
    tools = {"Weightprint": (WEIGHTPRINT, None)}
    tools |= {peer.title: (install(peer, options.work) / peer.command, peer) for peer in PEERS}
    runs = {title: [] for title in tools}
    for _ in range(1 + options.runs):  # The first round warms the page cache and compiled code.
        for title, (program, peer) in tools.items():
            runs[title].append(run_cold([program, "compare", *pair], peer, options.work))
    ours = statistics.median(seconds for seconds, _ in runs["Weightprint"][1:])
    print("| cold `compare`, SmolLM2-135M pair | median | range | against ours | peak memory |")
    print("|---|--:|--:|--:|--:|")
    for title, measured in runs.items():
        seconds, megabytes = zip(*measured[1:], strict=True)
        median = statistics.median(seconds)
        print(
            f"| {title} | {median:.2f} s | {min(seconds):.2f}–{max(seconds):.2f} s "
            f"| {median / ours:.1f}× | {statistics.median(megabytes):.0f} MB |"
        )


def our_verdicts(folders: list[Path], scratch: Path) -> dict[frozenset[str], str]:
    command = [WEIGHTPRINT, "index", *folders, "--json"]
    output = subprocess.check_output(command, env=environment(None, scratch / "weightprint"))
    verdicts = {frozenset((a.name, b.name)): "unrelated" for a, b in combinations(folders, 2)}
    for pair in json.loads(output)["pairs"]:
        related = pair["verdict"] == "related"
        verdicts[frozenset((pair["a"], pair["b"]))] = "related" if related else "unsure"
    return verdicts


def peer_verdicts(
    peer: Peer, folders: list[Path], scratch: Path, work: Path
) -> dict[frozenset[str], str]:
    script, out = Path(__file__).with_name("peers_verdicts.py"), scratch / f"{peer.key}.json"
    command = [install(peer, work) / "python", "-P", script, peer.key, out, *folders]
    subprocess.run(command, env=environment(peer, scratch), check=True, stdout=sys.stderr)
    answer = json.loads(out.read_bytes())
    for name, cause in answer["unread"].items():
        print(f"{peer.title} cannot read {name}: {cause}", file=sys.stderr)
    meanings = dict.fromkeys(peer.related, "related") | dict.fromkeys(peer.unsure, "unsure")
    for a, b, label in answer["verdicts"]:
        if label in meanings:
            print(f"{peer.title}: {a}, {b}: {label}", file=sys.stderr)
    return {
        frozenset((a, b)): meanings.get(label, "unrelated") for a, b, label in answer["verdicts"]
    }


def accuracy_row(title: str, verdicts: dict[frozenset[str], str]) -> str:
    """A pair counts only where the tool read both of its models."""
    family = {animal.name: animal.family for animal in ZOO}
    kin, strangers = Counter(), Counter()
    for (a, b), verdict in verdicts.items():
        (kin if family[a] == family[b] else strangers)[verdict] += 1
    return (
        f"| {title} | {len(set().union(*verdicts))} of {len(ZOO)} "
        f"| {kin['related']} of {kin.total()} | {strangers['related']} of {strangers.total()} "
        f"| {kin['unsure']} related, {strangers['unsure']} unrelated |"
    )


def accuracy(options: argparse.Namespace) -> None:
    print("| zoo, cards hidden | models read | related pairs found | false pairs | unsure |")
    print("|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory(dir=options.work) as path:
        scratch = Path(path)
        folders = [scratch / "zoo" / animal.name for animal in ZOO]
        for animal, folder in zip(ZOO, folders, strict=True):
            folder.mkdir(parents=True)
            link_without_card(fetch(animal.hub_id, options.zoo), folder)
        for peer in PEERS:
            verdicts = peer_verdicts(peer, folders, scratch, options.work)
            print(accuracy_row(peer.title, verdicts), flush=True)
        print(accuracy_row("Weightprint", our_verdicts(folders, scratch)))


def main() -> None:
    parts = {"speed": speed, "accuracy": accuracy}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("--work", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--part", choices=parts, action="append", help="default: both")
    parser.add_argument("--runs", type=int, default=5, help="timed runs of each tool")
    parser.add_argument(
        "--zoo", type=Path, action="append", default=[], help="a folder of downloaded models"
    )
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    for part in options.part or parts:
        parts[part](options)
        print()


if __name__ == "__main__":
    main()
