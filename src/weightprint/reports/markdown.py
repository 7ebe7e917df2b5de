"""Markdown for Prefect's dashboard, which draws Mermaid and PNG data images but no inline SVG."""

import re
from collections.abc import Iterable, Sequence

from weightprint.errors import first_few
from weightprint.reports import wording
from weightprint.reports.drift_grid import drift_grid
from weightprint.reports.families import Family, around, closest_first, families, worst_first
from weightprint.reports.graphs import FEW_NODES, mermaid
from weightprint.reports.licenses import UNDECLARED, license_trails
from weightprint.reports.operations import label
from weightprint.reports.verdicts import relatives_sentence
from weightprint.reports.wording import cosine, counted, figure
from weightprint.results import Claim, Diff, Explanation, Lineage, Model, Pair

# An artifact is a summary kept in Prefect's database; the HTML report has everything.
MOST_ROWS = 20
MOST_NODES = 30
LONGEST_TEXT = 600
# Inline markup, and what would start a list.
MARKUP = r"[\\`*\[\]<>|&~#$]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=\d)[.)](?= )"
# What a renderer turns into a link by itself. No escape prevents that, but a code span does.
ADDRESS = r"(?:(?:https?|ftp)://|www\.|@[\w-]+\.)+"
SPECIAL = re.compile(f"({ADDRESS})|{MARKUP}", re.IGNORECASE)
TERMS = (
    "Similarity is the cosine between the two models' weights. Drift is the size of the change "
    "beside the size of A's weights. Both are estimated from the fingerprints."
)
KEY = (
    "A solid arrow leads from a parent to its child. A dashed one leads from an ancestor, or a "
    "close relative of it. A line with no arrow joins relatives whose order is not known. Where a "
    "label says only declared, a claim says so, and the weights allow it but do not show it. Drift "
    "is the estimated size of the change, beside the size of the weights."
)


def escape(text: str) -> str:
    """Text that stays text in a paragraph, a heading, a list or a table."""
    shown = wording.shortened(wording.printable(text.strip(" ")), LONGEST_TEXT)
    return SPECIAL.sub(lambda found: f"`{found[0]}`" if found[1] else f"\\{found[0]}", shown)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], limit: int = MOST_ROWS) -> str:
    """The first rows and a count of the rest; nothing if there are none."""
    body = list(rows)
    lines = [header, ["---"] * len(header)]
    lines += [[escape(str(cell)) for cell in row] for row in body[:limit]]
    rest = f"\n\nAnd {len(body) - limit:,} more." if len(body) > limit else ""
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + rest if body else ""


def pair_markdown(pair: Pair, lineage: Lineage | None = None) -> str:
    """The report of one pair. With `lineage`, the graph shows the family around it."""
    lineage = lineage or Lineage(models=(), pairs=(pair,), tree=())
    # A claim on a third model says nothing of this pair.
    claims = (claim for claim in lineage.claims if {claim.model, claim.parent} == {pair.a, pair.b})
    return blocks(
        f"# {wording.verdict_label(pair).capitalize()}",
        escape(wording.verdict_sentence(pair)),
        _imported(lineage.models, pair.a, pair.b),
        _pairs_table([pair]),
        TERMS if pair.similarity is not None else "",
        section("Claimed against measured", claims_table(claims)),
        section("Family", _family_graph(lineage, pair.b, pair.a)),
        section("Licences", _licences(lineage, pair.a, pair.b)),
        _pair_detail(pair),
    )


def index_markdown(
    model: Model, pairs: Sequence[Pair], lineage: Lineage, nearest: Pair | None
) -> str:
    """The summary of one indexed model. `nearest` is its closest pair, in detail."""
    facts = [model.id[:12], model.version, model.shards, f"{model.tensors:,}"]
    facts += [wording.magnitude(model.parameters), f"{model.bytes_read:,}"]
    claims = (claim for claim in lineage.claims if claim.model == model.name)
    skipped = ((tensor.name, tensor.reason) for tensor in model.skipped)
    none = escape(relatives_sentence(model, lineage))
    return blocks(
        f"# {escape(wording.marked(model))}",
        escape(wording.verdict_sentence(nearest)) if nearest else "",
        _imported(lineage.models, model.name, *((nearest.a, nearest.b) if nearest else ())),
        table(["id", "version", "shards", "tensors", "parameters", "bytes read"], [facts]),
        section("Warnings", bullets(model.warnings)),
        section("Claimed against measured", claims_table(claims)),
        section("Family", _family_graph(lineage, model.name)),
        section("Licences", _licences(lineage, model.name)),
        section("Relatives", *((_pairs_table(closest_first(pairs)), TERMS) if pairs else (none,))),
        _pair_detail(nearest) if nearest else "",
        section("Skipped tensors", table(["tensor", "reason"], skipped)),
    )


def blocks(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


def section(title: str, *parts: str) -> str:
    return blocks(f"## {title}", *parts) if any(parts) else ""


def bullets(sentences: Sequence[str]) -> str:
    return "\n".join(f"- {escape(sentence)}" for sentence in sentences[:MOST_ROWS] if sentence)


def graph(family: Family, name: str, *, highlight: bool = False) -> str:
    """As much of a family, around one member, as can be read in the dashboard's column."""
    parts = (around(family, name, limit) for limit in range(MOST_NODES, 0, -1))
    shown = next(filter(_fits, parts))
    hidden = len(family.members) - len(shown.members)
    return blocks(
        f"```mermaid\n{mermaid([shown], name if highlight else None)}```",
        f"Not drawn: {counted(hidden, 'more distant relative')}." if hidden else "",
    )


def _fits(family: Family) -> bool:
    """The column shrinks a graph to its width: that of a few models, or of two generations."""
    sizes = family.generations()
    return len(sizes) <= 2 or max(sizes.values()) <= FEW_NODES


def _imported(models: Iterable[Model], *names: str) -> str:
    unseen = (model for model in models if model.imported and model.name in names)
    return escape(" ".join(f"{model.name} was {wording.IMPORTED}." for model in unseen))


def _licences(lineage: Lineage, *names: str) -> str:
    """Nothing if neither these models nor their ancestors declare one."""
    trails = {name: trail for name, trail in license_trails(lineage).items() if name in names}
    if not any(trail.own or trail.difference for trail in trails.values()):
        return ""
    rows = ((name, trail.own or UNDECLARED, trail.difference) for name, trail in trails.items())
    return table(["model", "declares", "other licences among its ancestors"], rows)


def _pairs_table(pairs: Iterable[Pair]) -> str:
    rows = (
        (p.a, p.b, wording.verdict_label(p), cosine(p.similarity), figure(p.drift)) for p in pairs
    )
    return table(["A", "B", "verdict", "similarity", "drift"], rows)


def claims_table(claims: Iterable[Claim], limit: int = MOST_ROWS) -> str:
    rows = ((c.model, c.parent, c.status, c.reason) for c in worst_first(claims))
    return table(["model", "claimed parent", "status", "why"], rows, limit)


def _family_graph(lineage: Lineage, *names: str) -> str:
    """Around the first of these that has a relative. Nothing if none has."""
    related = {name: each for each in families(lineage) if each.links for name in each.members}
    if (name := next(filter(related.__contains__, names), None)) is None:
        return ""
    return blocks(
        escape(f"The family of {name}. With no known parent: {first_few(related[name].roots)}."),
        graph(related[name], name, highlight=True),
        bullets([wording.fork_sentence(f) for f in lineage.forks if name in f.models]),
    )


def _pair_detail(pair: Pair) -> str:
    return blocks(
        section("What was done", _explanation(pair.explanation) if pair.explanation else ""),
        section("Evidence", bullets([*pair.evidence, wording.layer_map_sentence(pair)])),
        section("Drift by layer and projection", _heat_map(pair)),
        section("Reasoning diff", _diff(pair.diff) if pair.diff and pair.drift != 0 else ""),
    )


def _explanation(found: Explanation) -> str:
    done = (
        (label(each), f"{len(each.tensors):,}", figure(each.drift), each.evidence)
        for each in found.operations
    )
    tokens = ((row.token or "", row.row, figure(row.drift)) for row in found.top_tokens)
    unread = f"Left out of the sample: {counted(len(found.unread), 'changed tensor')}."
    return blocks(
        escape(f"From {found.a} to {found.b}, read from the weights, so these drifts are exact."),
        table(["operation", "tensors", "drift", "evidence"], done) or "No operation was found.",
        bullets([*found.evidence, unread if found.unread else ""]),
        table(["most changed token", "row", "drift"], tokens),
    )


def _heat_map(pair: Pair) -> str:
    grid = drift_grid(pair)
    if grid is None:
        return ""
    from weightprint.reports.plots import data_url, heat_map

    return blocks(
        escape(f"How far {pair.b} is from {pair.a}. The largest drift is {grid.peak}."),
        "A matrix's drift is estimated, typically to 1 or 2%. That of a bias or a norm is exact.",
        f"![Heat map of drift by layer and projection]({data_url(heat_map(grid))})",
    )


def _diff(diff: Diff) -> str:
    return blocks(
        escape(wording.diff_sentence(diff)),
        table(*wording.diff_table(diff)),
        escape(wording.diff_note(diff)),
    )
