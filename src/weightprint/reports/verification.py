"""The gate's result in words, for the terminal and for the dashboard."""

from collections.abc import Iterator

from weightprint.errors import first_few
from weightprint.reports.wording import verdict_label
from weightprint.results import Reading, Verification

BASES = {
    "read": "was read in this run",
    "proven": "was read earlier, and its content hashes are unchanged",
    "stored": "was NOT read: only its stored fingerprint was judged",
}


def headline(result: Verification) -> str:
    pair = result.pair
    return f"{'OK' if result.ok else 'FAILED'}: {pair.b} against {pair.a} ({verdict_label(pair)})"


def details(result: Verification) -> Iterator[str]:
    """The rules that were broken, the other reasons, the side files, and what was read."""
    yield from (f"[{failure.rule}] {failure.reason}" for failure in result.failures)
    said = {failure.reason for failure in result.failures}
    reasons = dict.fromkeys((*result.reasons, *result.pair.evidence))
    yield from (reason for reason in reasons if reason not in said)
    for side in result.side_files:
        yield f"{side.file} was {side.change}{f': {first_few(side.keys)}' if side.keys else ''}."
    yield from map(_reading, result.read)


def _reading(reading: Reading) -> str:
    left = {
        "An adapter lies beside it": reading.adapter_files,
        "Ignored": [name for name in reading.ignored_files if name not in reading.adapter_files],
        "Skipped": [tensor.name for tensor in reading.skipped],
    }
    notes = (f"{label}: {first_few(names)}." for label, names in left.items() if names)
    return " ".join((f"{reading.model} {BASES[reading.basis]}.", *notes))
