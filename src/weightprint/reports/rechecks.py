"""What a recheck of the catalogue did."""

from collections import Counter
from collections.abc import Sequence

from weightprint.pipeline.watch.recheck import Outcome, Status
from weightprint.reports.markdown import table
from weightprint.reports.wording import counted

# What calls for attention comes first.
HEADINGS: dict[Status, str] = {
    "failed": "failed",
    "new": "new",
    "changed": "changed",
    "vanished": "vanished",
    "writing": "still being written",
    "unchanged": "unchanged",
}


def outcomes_sentence(outcomes: Sequence[Outcome]) -> str:
    if not outcomes:
        return "Nothing to recheck: the catalogue is empty, and nothing watched holds a model."
    counts = Counter(outcome.status for outcome in outcomes)
    tally = ", ".join(f"{counts[s]:,} {heading}" for s, heading in HEADINGS.items() if counts[s])
    read = sum(outcome.bytes_read for outcome in outcomes)
    return f"Rechecked {counted(len(outcomes), 'source')}: {tally}. Read {counted(read, 'byte')}."


def outcomes_markdown(outcomes: Sequence[Outcome]) -> str:
    blocks = [outcomes_sentence(outcomes)]
    for status, heading in HEADINGS.items():
        rows = [
            (o.name or "", o.source, o.detail or f"{counted(o.bytes_read, 'byte')} read")
            for o in outcomes
            if o.status == status
        ]
        if rows:
            blocks += [f"## {heading.capitalize()}", table(["model", "source", "detail"], rows)]
    return "\n\n".join(blocks)
