"""Families as Mermaid and as DOT. Nodes have numbers for ids, so a name is only ever a label."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from weightprint.reports.families import Family
from weightprint.reports.wording import printable

MERMAID_LINES = {"direct": "-->", "indirect": "-.->", "undirected": "-.-"}
# The colour shows on a light page and on a dark one.
MERMAID_MARK = "stroke:#d97706,stroke-width:5px"
DOT_LINES = {"direct": "", "indirect": ", style=dashed", "undirected": ", style=dotted, dir=none"}
# Mermaid reads labels as Markdown and HTML. Punctuation is harmless only inside a word.
MERMAID_MARKUP = re.compile(r"[^\w ,./-]|^[\W_]|(?<![^\W_])[._-]|[._-](?![^\W_])|(?<=www)\.")
DOT_MARKUP = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
# Graphviz refuses a quoted string of 16 KiB; longer ones are written as a sum of pieces.
DOT_PIECE = 2000
# So few fit side by side in the dashboard's narrow column, which shrinks a wider graph to fit.
FEW_NODES = 3


def mermaid(families: Sequence[Family], highlight: str | None = None) -> str:
    ids = _ids(families)
    lines = [f"flowchart {_direction(families)}"]
    lines += [f"    {node}[{_mermaid_label(text)}]" for node, text in _nodes(families, ids)]
    lines += [
        f"    {ids[link.start]} {MERMAID_LINES[link.style]}|"
        f"{_mermaid_label(link.label + link.steps)}| {ids[link.end]}"
        for family in families
        for link in family.links
    ]
    if highlight in ids:
        lines.append(f"    style {ids[highlight]} {MERMAID_MARK}")
    return "\n".join(lines) + "\n"


def dot(families: Sequence[Family]) -> str:
    ids = _ids(families)
    lines = ["digraph lineage {", "    rankdir=LR;", "    node [shape=box, style=rounded];"]
    lines += [f"    {node} [label={_dot_label(text)}];" for node, text in _nodes(families, ids)]
    lines += [
        f"    {ids[link.start]} -> {ids[link.end]} "
        f"[label={_dot_label(link.label)}{DOT_LINES[link.style]}];"
        for family in families
        for link in family.links
    ]
    return "\n".join(lines) + "\n}\n"


def _direction(families: Sequence[Family]) -> str:
    """Generations go down, unless that would put more side by side than going across does."""
    generations = [family.generations() for family in families]
    sizes = sum(generations, Counter[int]())
    if any(max(each) >= each.total() for each in generations):  # A loop has no generations.
        sizes = Counter({0: sizes.total()})
    # Going across, a label stands between each two generations.
    return "TD" if max(sizes.values(), default=0) <= max(FEW_NODES, 2 * len(sizes) - 1) else "LR"


def _ids(families: Sequence[Family]) -> dict[str, str]:
    names = (name for family in families for name in family.members)
    return {name: f"m{number}" for number, name in enumerate(names)}


def _nodes(families: Sequence[Family], ids: dict[str, str]) -> Iterator[tuple[str, str]]:
    for family in families:
        for name in family.members:
            text = f"{name}, imported" if name in family.imported else name
            yield ids[name], f"{text}, could not be read" if name in family.unread else text


def _mermaid_label(text: str) -> str:
    return '"' + MERMAID_MARKUP.sub(lambda found: f"#{ord(found[0])};", printable(text)) + '"'


def _dot_label(text: str) -> str:
    text = printable(text)
    pieces = (text[start : start + DOT_PIECE] for start in range(0, len(text) or 1, DOT_PIECE))
    return " + ".join(f'"{piece.translate(DOT_MARKUP)}"' for piece in pieces)
