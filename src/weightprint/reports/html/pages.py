"""The pair's page and the catalogue's: each one HTML file that asks the network for nothing."""

import base64
import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib.figure import Figure

from weightprint.reports import plots, wording
from weightprint.reports.drift_grid import drift_grid, head_drift
from weightprint.reports.families import families, worst_first
from weightprint.reports.licenses import UNDECLARED, license_trails
from weightprint.results import Claim, Lineage, Model, Pair

from .layout import draw

SUSPECT = ("contradicted", "doubtful")
INKS = {"light": "#1c2430", "dark": "#dfe5ee"}


def pair_page(pair: Pair, models: Mapping[str, Model], claims: Sequence[Claim]) -> str:
    """`models` is by the pair's names, and lacks a side that is not in the catalogue."""
    grid, heads = drift_grid(pair), head_drift(pair)
    return _render(
        "pair.html",
        pair=pair,
        models=models,
        claims=worst_first(claims),
        grid=grid,
        heat_map=_themed(plots.heat_map(grid)) if grid else None,
        heads=heads,
        head_maps=_themed(plots.head_maps(heads)) if heads else None,
        layer_map=_themed(plots.layer_map(pair.layer_map)) if pair.layer_map else None,
        tensors=sorted(pair.tensors, key=lambda tensor: -(tensor.drift or 0)),
    )


def catalogue_page(lineage: Lineage) -> str:
    found = families(lineage)
    links = defaultdict(list)
    for link in (link for family in found for link in family.links):
        links[link.end].append(link.described)
    suspect = worst_first(c for c in lineage.claims if c.status in SUSPECT)
    unread = {each.name for each in lineage.unread}
    return _render(
        "catalogue.html",
        lineage=lineage,
        contradicted=suspect,
        other_claims=worst_first(c for c in lineage.claims if c.status not in SUSPECT),
        suspects={claim.model: claim.status for claim in reversed(suspect)},
        families=[(family, draw(family)) for family in found if family.links],
        alone=[f.members[0] for f in found if not f.links and f.members[0] not in unread],
        links=links,
        trails=license_trails(lineage),
    )


def _themed(figure: Figure) -> dict[str, str]:
    return {theme: plots.data_url(figure, ink) for theme, ink in INKS.items()}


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
