"""Markdown for Prefect's dashboard, which draws Mermaid and PNG data images but no inline SVG."""

import re
from collections.abc import Iterable, Sequence

from weightprint.reports import wording
from weightprint.reports.drift_grid import drift_grid
from weightprint.reports.families import Family, around, families, worst_first
from weightprint.reports.graphs import mermaid
from weightprint.reports.wording import cosine, counted, figure
from weightprint.results import Claim, Diff, Lineage, Model, Pair

# An artifact is a summary kept in Prefect's database; the HTML report has everything.
MOST_ROWS = 20
MOST_NODES = 30
LONGEST_TEXT = 600
PICTURE_INCHES = 6.5
# Inline markup, and what would start a list.
MARKUP = r"[\\`*\[\]<>|&~#$]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=\d)[.)](?= )"
# What a renderer turns into a link by itself. No escape prevents that, but a code span does.
ADDRESS = r"(?:(?:https?|ftp)://|www\.|@[\w-]+\.)+"
SPECIAL = re.compile(f"({ADDRESS})|{MARKUP}", re.IGNORECASE)


def escape(text: str) -> str:
    """Text that stays text in a paragraph, a heading, a list or a table."""
    shown = wording.shortened(wording.printable(text.strip(" ")), LONGEST_TEXT)
    return SPECIAL.sub(lambda found: f"`{found[0]}`" if found[1] else f"\\{found[0]}", shown)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """The first rows and a count of the rest; nothing if there are none."""
    body = list(rows)
    lines = [header, ["---"] * len(header)]
    lines += [[escape(str(cell)) for cell in row] for row in body[:MOST_ROWS]]
    rest = f"\n\nAnd {len(body) - MOST_ROWS:,} more." if len(body) > MOST_ROWS else ""
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + rest if body else ""


def pair_markdown(pair: Pair, lineage: Lineage | None = None) -> str:
    """The report of one pair. With `lineage`, the graph shows the family around it."""
    lineage = lineage or Lineage(models=(), pairs=(pair,), tree=())
    claims = (claim for claim in lineage.claims if claim.model in (pair.a, pair.b))
    return _blocks(
        f"# {wording.verdict_label(pair).capitalize()}",
        escape(wording.verdict_sentence(pair)),
        _pairs_table([pair]),
        _section("Family", _family_graph(lineage, pair.b)),
        _section("Claimed against measured", _claims_table(claims)),
        _pair_detail(pair),
    )


def index_markdown(
    model: Model, pairs: Sequence[Pair], lineage: Lineage, nearest: Pair | None
) -> str:
    """The summary of one indexed model. `nearest` is its closest pair, in detail."""
    facts = [model.id[:12], model.version, model.shards, f"{model.tensors:,}"]
    facts += [wording.magnitude(model.parameters), f"{model.bytes_read:,}"]
    closest = sorted(pairs, key=lambda pair: -(pair.similarity or 0))
    claims = (claim for claim in lineage.claims if claim.model == model.name)
    skipped = ((tensor.name, tensor.reason) for tensor in model.skipped)
    unread = (f"{wording.UNREAD}. {u.reason}" for u in lineage.unread if u.name == model.name)
    none = escape(next(unread, "None found in the catalogue."))
    return _blocks(
        f"# {escape(wording.marked(model))}",
        escape(wording.verdict_sentence(nearest)) if nearest else "",
        table(["id", "version", "shards", "tensors", "parameters", "bytes read"], [facts]),
        _section("Warnings", _bullets(model.warnings)),
        _section("Claimed against measured", _claims_table(claims)),
        _section("Family", _family_graph(lineage, model.name)),
        _section("Relatives", _pairs_table(closest) or none),
        _pair_detail(nearest) if nearest else "",
        _section("Skipped tensors", table(["tensor", "reason"], skipped)),
    )


def _blocks(*blocks: str) -> str:
    return "\n\n".join(filter(None, blocks))


def _section(title: str, *blocks: str) -> str:
    return _blocks(f"## {title}", *blocks) if any(blocks) else ""


def _bullets(sentences: Sequence[str]) -> str:
    return "\n".join(f"- {escape(sentence)}" for sentence in sentences[:MOST_ROWS] if sentence)


def _pairs_table(pairs: Iterable[Pair]) -> str:
    rows = (
        (p.a, p.b, wording.verdict_label(p), cosine(p.similarity), figure(p.drift)) for p in pairs
    )
    return table(["A", "B", "verdict", "similarity", "drift"], rows)


def _claims_table(claims: Iterable[Claim]) -> str:
    rows = ((c.model, c.parent, c.status, c.reason) for c in worst_first(claims))
    return table(["model", "claimed parent", "status", "why"], rows)


def _family_graph(lineage: Lineage, name: str) -> str:
    family = next((f for f in families(lineage) if name in f.members), Family((name,), ()))
    shown = around(family, name, MOST_NODES)
    hidden = len(family.members) - len(shown.members)
    return _blocks(
        f"```mermaid\n{mermaid([shown], highlight=name)}```",
        _bullets([wording.fork_sentence(f) for f in lineage.forks if name in f.models]),
        f"Not drawn: {counted(hidden, 'more distant relative')}." if hidden else "",
    )


def _pair_detail(pair: Pair) -> str:
    return _blocks(
        _section("Evidence", _bullets([*pair.evidence, wording.layer_map_sentence(pair)])),
        _section("Drift by layer and projection", _heat_map(pair)),
        _section("Reasoning diff", _diff(pair.diff) if pair.diff and pair.drift != 0 else ""),
    )


def _heat_map(pair: Pair) -> str:
    grid = drift_grid(pair)
    if grid is None:
        return ""
    from weightprint.reports.plots import data_url, heat_map

    return _blocks(
        escape(f"How far {pair.b} is from {pair.a}. The largest drift is {grid.peak}."),
        f"![Heat map of drift by layer and projection]({data_url(heat_map(grid, PICTURE_INCHES))})",
    )


def _diff(diff: Diff) -> str:
    return _blocks(escape(wording.diff_sentence(diff)), table(*wording.diff_table(diff)))
