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
from weightprint.results import Edge, Lineage, Model, Pair

from .pedigree import Descent, descents

Format = Literal["cyclonedx", "openlineage", "mermaid", "dot", "csv", "model-card"]

CSV_HEADER = "a,b,verdict,kind,changes,upstream,similarity,drift,edge,merge_weight"
# What a spreadsheet would run as a formula. A tab or a return has been spelled out by then.
FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
HUB_MODEL = re.compile(r"hf://([^/@]+/[^/@]+)")
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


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
    """A row for each pair, and one for each model that is in none or could not be read."""
    edges = {frozenset((edge.parent, edge.child)): edge for edge in lineage.tree}
    rows = [_row(pair, edges.pop(frozenset((pair.a, pair.b)), None)) for pair in lineage.pairs]
    rows += [_row(Pair(a=e.parent, b=e.child, verdict="related"), e) for e in edges.values()]
    listed = {name for row in rows for name in (row["a"], row["b"])}
    unread = {each.name for each in lineage.unread}
    rows += [
        {"a": model.name, "verdict": "unread" if model.name in unread else None}
        for model in lineage.models
        if model.name in unread or model.name not in listed
    ]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    text.write(CSV_HEADER + "\n")
    writer.writerows([_cell(row.get(column)) for column in CSV_HEADER.split(",")] for row in rows)
    return text.getvalue()


def _row(pair: Pair, edge: Edge | None) -> dict[str, object]:
    row: dict[str, object] = to_json(pair) | {"changes": " ".join(pair.changes)}
    if edge:
        row["upstream"] = "a" if edge.parent == pair.a else "b"
        measured = "direct" if edge.direct else "indirect"
        row["edge"] = "declared" if edge.basis == "declared" else measured
        row["merge_weight"] = to_json(edge.weight)
    return row


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if FORMULA.match(text) else text


def _model_cards(lineage: Lineage, model: str | None) -> str:
    """One YAML document for each model."""
    written = {parent for model in lineage.models for parent in model.claimed_parents}
    hub_ids = {each.name: hub_id for each in lineage.models if (hub_id := _hub_id(each, written))}
    found = descents(lineage)
    chosen = [found[model]] if model else found.values()
    return "---\n".join(_model_card(descent, hub_ids) for descent in chosen)


def _hub_id(model: Model, written: set[str]) -> str | None:
    """A local copy has the id that the user named it with, or the one by which cards name it."""
    if hub := HUB_MODEL.match(model.source):
        return hub[1]
    is_path = f"/{model.name}" in model.source.replace("\\", "/")
    if HUB_ID.fullmatch(model.name) and (model.name in written or not is_path):
        return model.name
    ids = [each for each in written if HUB_ID.fullmatch(each) and each.endswith(f"/{model.name}")]
    return ids[0] if len(ids) == 1 else None


def _model_card(descent: Descent, hub_ids: dict[str, str]) -> str:
    from huggingface_hub import ModelCardData

    parents = descent.parents
    comments = [
        descent.model.name,
        *(f"{link.described}. {link.reason}".strip() for link in parents or descent.relatives),
    ]
    local = [link.start for link in parents if link.start not in hub_ids]
    if not parents:
        comments.append(descent.unread or "The weights do not establish a parent.")
    if local:
        comments.append(f"base_model must be a Hub id, and none is known for {', '.join(local)}.")
    header = "".join(f"# {printable(comment)}\n" for comment in comments)
    if local or not parents:
        return header
    names = [printable(hub_ids[link.start]) for link in parents]
    # The weights cannot tell a fine-tune from an adapter or an edit, so that relation is left out.
    quantized = parents[0].pair is not None and parents[0].pair.kind == "quantized"
    card = ModelCardData(
        base_model=names if len(names) > 1 else names[0],
        base_model_relation="merge" if len(names) > 1 else "quantized" if quantized else None,
    )
    return f"{header}{card.to_yaml()}\n"
