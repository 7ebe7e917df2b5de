"""Lineage in the formats that other tools take."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from weightprint.errors import MissingExtraError
from weightprint.reports import graphs
from weightprint.reports.families import families
from weightprint.reports.json import to_json
from weightprint.reports.wording import printable
from weightprint.results import Edge, Lineage, Pair

from .pedigree import Descent, descents

Format = Literal["cyclonedx", "openlineage", "mermaid", "dot", "csv", "model-card"]

CSV_HEADER = "a,b,verdict,kind,changes,upstream,similarity,drift,edge,merge_weight"
# What a spreadsheet would run as a formula. A tab or a return has been spelled out by then.
FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
HUB_MODEL = re.compile(r"hf://([^/@]+/[^/@]+)")


def export(lineage: Lineage, format: Format, model: str | None = None) -> str:
    """`model` narrows a model card to that model; the other formats hold all of `lineage`."""
    match format:
        case "cyclonedx":
            with _extra(format):
                from .cyclonedx import ml_bom
            return ml_bom(lineage)
        case "openlineage":
            with _extra(format):
                from .openlineage import event_lines
            return event_lines(lineage)
        case "mermaid":
            return graphs.mermaid(families(lineage), highlight=model)
        case "dot":
            return graphs.dot(families(lineage))
        case "csv":
            return _csv(lineage)
        case "model-card":
            return _model_cards(lineage, model)


def send(lineage: Lineage, url: str) -> int:
    """Post the OpenLineage events, and return how many there were."""
    with _extra("openlineage"):
        from .openlineage import send_events
    return send_events(lineage, url)


@contextmanager
def _extra(name: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise MissingExtraError.for_extra(f"--format {name}", name) from error


def _csv(lineage: Lineage) -> str:
    """A row for each pair, and one for each model that is in none."""
    edges = {frozenset((edge.parent, edge.child)): edge for edge in lineage.tree}
    rows = [_row(pair, edges.pop(frozenset((pair.a, pair.b)), None)) for pair in lineage.pairs]
    rows += [_row(Pair(a=e.parent, b=e.child, verdict="related"), e) for e in edges.values()]
    listed = {name for row in rows for name in (row["a"], row["b"])}
    rows += [{"a": model.name} for model in lineage.models if model.name not in listed]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    text.write(CSV_HEADER + "\n")
    writer.writerows([_cell(row.get(column)) for column in CSV_HEADER.split(",")] for row in rows)
    return text.getvalue()


def _row(pair: Pair, edge: Edge | None) -> dict[str, object]:
    row: dict[str, object] = to_json(pair) | {"changes": " ".join(pair.changes)}
    if edge:
        row["upstream"] = "a" if edge.parent == pair.a else "b"
        row["edge"] = "direct" if edge.direct else "indirect"
        row["merge_weight"] = to_json(edge.weight)
    return row


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if FORMULA.match(text) else text


def _model_cards(lineage: Lineage, model: str | None) -> str:
    """One YAML document for each model."""
    hub_ids = {m.name: hub[1] for m in lineage.models if (hub := HUB_MODEL.match(m.source))}
    found = descents(lineage)
    chosen = [found[model]] if model else found.values()
    return "---\n".join(_model_card(descent, hub_ids) for descent in chosen)


def _model_card(descent: Descent, hub_ids: dict[str, str]) -> str:
    from huggingface_hub import ModelCardData

    parents = descent.parents
    comments = [
        descent.model.name,
        *(f"{link.described}. {link.reason}".strip() for link in parents or descent.relatives),
    ]
    if not parents:
        comments.append("The weights do not establish a parent.")
    header = "".join(f"# {printable(comment)}\n" for comment in comments)
    if not parents:
        return header
    names = [printable(hub_ids.get(link.start, link.start)) for link in parents]
    # The weights cannot tell a fine-tune from an adapter or an edit, so that relation is left out.
    quantized = parents[0].pair is not None and parents[0].pair.kind == "quantized"
    card = ModelCardData(
        base_model=names if len(names) > 1 else names[0],
        base_model_relation="merge" if len(names) > 1 else "quantized" if quantized else None,
    )
    return f"{header}{card.to_yaml()}\n"
