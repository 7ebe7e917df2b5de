"""The catalogue as a CycloneDX ML-BOM."""

import hashlib
from importlib.metadata import version

from cyclonedx.model import HashAlgorithm, HashType, Property
from cyclonedx.model.bom import Bom
from cyclonedx.model.component import Component, ComponentType, Pedigree
from cyclonedx.model.license import DisjunctiveLicense, LicenseAcknowledgement
from cyclonedx.output.json import JsonV1Dot6
from cyclonedx.spdx import fixup_id

from weightprint.reports.families import FamilyLink
from weightprint.results import Lineage, Model

from .pedigree import Descent, descents

MODEL = ComponentType.MACHINE_LEARNING_MODEL


def ml_bom(lineage: Lineage) -> str:
    """Version 1.6, the newest that most tools read."""
    models = {model.name: model for model in lineage.models}
    bom = Bom(components=[_component(descent, models) for descent in descents(lineage).values()])
    tool = Component(
        name="weightprint", version=version("prefect-weightprint"), type=ComponentType.APPLICATION
    )
    bom.metadata.tools.components.add(tool)
    return JsonV1Dot6(bom).output_as_string(indent=2) + "\n"


def _component(descent: Descent, models: dict[str, Model]) -> Component:
    model = descent.model
    pedigree = Pedigree(
        ancestors=[_relative(link, models) for link in descent.parents],
        # The standard's place for a component whose exact relation is not known.
        variants=[_relative(link, models) for link in descent.relatives],
    )
    return Component(
        name=model.name,
        version=model.id,
        type=MODEL,
        bom_ref=f"model-{hashlib.sha256(ascii(model.name).encode()).hexdigest()[:16]}",
        licenses=_licenses(model),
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


def _relative(link: FamilyLink, models: dict[str, Model]) -> Component:
    description = f"{link.label}. {link.reason}".strip()
    model = models.get(link.start)
    return Component(
        name=link.start,
        version=model.id if model else None,
        type=MODEL,
        description=description,
        licenses=_licenses(model) if model else None,
    )


def _licenses(model: Model) -> list[DisjunctiveLicense]:
    """By SPDX id where there is one, and otherwise by name."""
    ids = {name: fixup_id(name) for name in (model.license or "").split(", ") if name}
    return [
        DisjunctiveLicense(
            id=spdx, name=None if spdx else name, acknowledgement=LicenseAcknowledgement.DECLARED
        )
        for name, spdx in ids.items()
    ]
