"""The catalogue as OpenLineage events: a run for each model, with its parents as inputs."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any
from uuid import uuid4

from openlineage.client.event_v2 import InputDataset, Job, OutputDataset, Run, RunEvent, RunState
from openlineage.client.generated.dataset_type_dataset import DatasetTypeDatasetFacet
from openlineage.client.generated.dataset_version_dataset import DatasetVersionDatasetFacet
from openlineage.client.generated.tags_dataset import TagsDatasetFacet, TagsDatasetFacetFields
from openlineage.client.serde import Serde
from openlineage.client.transport.http import HttpConfig, HttpTransport

from weightprint.errors import SourceError, UsageError
from weightprint.results import Lineage
from weightprint.sources.spec import public_form, scheme_of

from .pedigree import Descent, descents

NAMESPACE = "weightprint"
PRODUCER = f"urn:weightprint:{version('prefect-weightprint')}"
ENDPOINT = "api/v1/lineage"


def event_lines(lineage: Lineage) -> str:
    """One event a line, as OpenLineage's own file transport writes them."""
    return "".join(f"{Serde.to_json(event)}\n" for event in _events(lineage))


def send_events(lineage: Lineage, url: str) -> int:
    """Post every event to an OpenLineage server, and return how many there were."""
    if scheme_of(url) not in ("http", "https"):
        raise UsageError("The OpenLineage URL must start with http:// or https://")
    endpoint = os.environ.get("OPENLINEAGE_ENDPOINT", ENDPOINT).strip("/")
    root = url.rstrip("/").removesuffix(f"/{endpoint}") + "/"
    config: dict[str, Any] = {"url": root, "endpoint": endpoint}
    # The key belongs to the server that the environment names, if it names one.
    if (key := os.environ.get("OPENLINEAGE_API_KEY")) and os.getenv("OPENLINEAGE_URL", url) == url:
        config["auth"] = {"type": "api_key", "apiKey": key.strip()}
    sent = 0
    try:
        with closing(HttpTransport(HttpConfig.from_dict(config))) as transport:
            for event in _events(lineage):
                transport.emit(event)
                sent += 1
    except (OSError, ValueError) as error:
        # The client's own message would repeat the URL, password and all.
        status = getattr(getattr(error, "response", None), "status_code", None)
        cause = f"it answered {status}" if status else type(error).__name__
        raise SourceError(
            f"Cannot send to {public_form(url)} after {sent} events: {cause}. "
            "Check the URL and OPENLINEAGE_API_KEY, then run the export again."
        ) from None
    return sent


def _events(lineage: Lineage) -> Iterator[RunEvent]:
    now = datetime.now(UTC).isoformat()
    for name, descent in descents(lineage).items():
        run = Run(str(uuid4()))
        for state in (RunState.START, RunState.COMPLETE):
            yield RunEvent(
                eventType=state,
                eventTime=now,
                producer=PRODUCER,
                run=run,
                job=Job(NAMESPACE, f"derive {name}"),
                inputs=[InputDataset(NAMESPACE, link.start) for link in descent.parents],
                outputs=[_output(descent)],
            )


def _output(descent: Descent) -> OutputDataset:
    values = defaultdict(list)
    for key, value in descent.facts():
        values[key].append(value)
    tags = [TagsDatasetFacetFields(key, "; ".join(values[key]), NAMESPACE) for key in values]
    return OutputDataset(
        NAMESPACE,
        descent.model.name,
        facets={
            "version": DatasetVersionDatasetFacet(descent.model.id, producer=PRODUCER),
            "datasetType": DatasetTypeDatasetFacet("MODEL", producer=PRODUCER),
            "tags": TagsDatasetFacet(tags, producer=PRODUCER),
        },
    )
