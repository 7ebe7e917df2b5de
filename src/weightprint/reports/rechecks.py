"""What a recheck of the catalogue did."""

from collections import Counter
from collections.abc import Sequence

from weightprint.pipeline.watch.recheck import Outcome, Status
from weightprint.reports.markdown import blocks, claims_table, section, table
from weightprint.reports.verdicts import doubts_sentence
from weightprint.reports.wording import counted
from weightprint.results import Claim

# What calls for attention comes first.
HEADINGS: dict[Status, str] = {
    "failed": "failed",
    "new": "new",
    "changed": "changed",
    "vanished": "vanished",
    "writing": "still being written",
    "unchanged": "unchanged",
}


def outcomes_sentence(outcomes: Sequence[Outcome], claims: Sequence[Claim] = ()) -> str:
    if not outcomes:
        return "Nothing to recheck: the catalogue is empty, and nothing watched holds a model."
    counts = Counter(outcome.status for outcome in outcomes)
    tally = ", ".join(f"{counts[s]:,} {heading}" for s, heading in HEADINGS.items() if counts[s])
    read = sum(outcome.bytes_read for outcome in outcomes)
    done = f"Rechecked {counted(len(outcomes), 'source')}: {tally}. Read {counted(read, 'byte')}."
    return f"{doubts_sentence(claims)} {done}".strip()


def outcomes_markdown(outcomes: Sequence[Outcome], claims: Sequence[Claim] = ()) -> str:
    def listing(status: Status) -> str:
        rows = (
            (o.name or "", o.source, o.detail or f"{counted(o.bytes_read, 'byte')} read")
            for o in outcomes
            if o.status == status
        )
        return section(HEADINGS[status].capitalize(), table(["model", "source", "detail"], rows))

    return blocks(
        outcomes_sentence(outcomes, claims),
        section("Claims in doubt", claims_table(claims)),
        *map(listing, HEADINGS),
    )
