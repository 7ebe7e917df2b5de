"""The catalogue as a CycloneDX ML-BOM."""

import hashlib
from importlib.metadata import version

from cyclonedx.model import HashAlgorithm, HashType, Property
from cyclonedx.model.bom import Bom
from cyclonedx.model.component import Component, ComponentType, Pedigree
from cyclonedx.output.json import JsonV1Dot6

from weightprint.reports.families import FamilyLink
from weightprint.results import Lineage

from .pedigree import Descent, descents

MODEL = ComponentType.MACHINE_LEARNING_MODEL


def ml_bom(lineage: Lineage) -> str:
    """Version 1.6, the newest that most tools read."""
    ids = {model.name: model.id for model in lineage.models}
    bom = Bom(components=[_component(descent, ids) for descent in descents(lineage).values()])
    tool = Component(
        name="weightprint", version=version("prefect-weightprint"), type=ComponentType.APPLICATION
    )
    bom.metadata.tools.components.add(tool)
    return JsonV1Dot6(bom).output_as_string(indent=2) + "\n"


def _component(descent: Descent, ids: dict[str, str]) -> Component:
    model = descent.model
    pedigree = Pedigree(
        ancestors=[_relative(link, ids) for link in descent.parents],
        # The standard's place for a component whose exact relation is not known.
        variants=[_relative(link, ids) for link in descent.relatives],
    )
    return Component(
        name=model.name,
        version=model.id,
        type=MODEL,
        bom_ref=f"model-{hashlib.sha256(ascii(model.name).encode()).hexdigest()[:16]}",
        pedigree=pedigree if descent.parents or descent.relatives else None,
        properties=[Property(name=f"weightprint:{n}", value=value) for n, value in descent.facts()],
        components=[
            Component(
                name=file,
                type=ComponentType.FILE,
                hashes=[HashType(alg=HashAlgorithm.SHA_256, content=digest)],
            )
            for file, digest in model.sha256.items()
        ],
    )


def _relative(link: FamilyLink, ids: dict[str, str]) -> Component:
    description = f"{link.label}. {link.reason}".strip()
    return Component(
        name=link.start, version=ids.get(link.start), type=MODEL, description=description
    )
