"""The pair's page and the catalogue's: each one HTML file that asks the network for nothing."""

import base64
import hashlib
import shlex
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from weightprint.lineage.diff import precision
from weightprint.reports import operations, wording
from weightprint.reports.drift_grid import drift_grid, tensor_drift
from weightprint.reports.families import IN_DOUBT, worst_first
from weightprint.reports.layer_map import stack_maps
from weightprint.reports.licenses import UNDECLARED
from weightprint.results import Claim, Lineage, Model, Pair

from . import heat
from .catalogue import Catalogue, anchor


def pair_page(pair: Pair, models: Mapping[str, Model], claims: Sequence[Claim]) -> str:
    """`models` is by the pair's names, and lacks a side that is not in the catalogue."""
    mutual = [claim for claim in claims if {claim.model, claim.parent} == {pair.a, pair.b}]
    return _render(
        "pair.html",
        pair=pair,
        models=models,
        claims=worst_first(mutual),
        other_claims=worst_first(claim for claim in claims if claim not in mutual),
        tensors=sorted(pair.tensors, key=lambda tensor: -(tensor_drift(tensor) or 0)),
    )


def catalogue_page(lineage: Lineage, focus: str | None = None, details: Sequence[Pair] = ()) -> str:
    """Every family in `lineage`.

    Args:
        focus: The model that the page is about.
        details: Edges as `compare` gives them, with the parent as `a`. These get a heat map.
    """
    return _render(
        "catalogue.html",
        lineage=lineage,
        view=Catalogue(lineage),
        focus=focus,
        details={(pair.a, pair.b): pair for pair in details},
    )


def _command(verb: str, *names: str) -> str:
    """A command that can be pasted into a shell, whatever the models are called."""
    guard = ["--"] if any(name.startswith("-") for name in names) else []
    return f"weightprint {verb} {shlex.join([*guard, *names])}"


def _render(template: str, **values: object) -> str:
    environment = Environment(
        loader=PackageLoader("weightprint.reports.html"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    style, script = _asset("page.css"), _asset("page.js")
    environment.globals.update(
        words=wording,
        operations=operations,
        heat=heat,
        precision=precision,
        anchor=anchor,
        command=_command,
        drift_grid=drift_grid,
        stack_maps=stack_maps,
        tensor_drift=tensor_drift,
        in_doubt=IN_DOUBT,
        undeclared=UNDECLARED,
        style=style,
        script=script,
        policy=(
            "default-src 'none'; img-src data:; base-uri 'none'; form-action 'none'; "
            f"style-src '{_digest(style)}'; script-src '{_digest(script)}'"
        ),
        version=version("prefect-weightprint"),
        now=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
    )
    return environment.get_template(template).render(values)


def _printable(value: object) -> object:
    """Applied to whatever a template prints, before it is escaped."""
    return wording.printable(value) if type(value) is str else value


def _asset(name: str) -> Markup:
    return Markup((files("weightprint.reports.html") / "templates" / name).read_text("utf-8"))


def _digest(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"
