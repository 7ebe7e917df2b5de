"""The deployments that `weightprint serve` serves. deployments/prefect.yaml has the same."""

from typing import Any

from prefect import Flow
from prefect.deployments.runner import RunnerDeployment
from prefect.events import DeploymentEventTrigger
from prefect.schedules import Cron
from prefect.types.entrypoint import EntrypointType

from weightprint.errors import UsageError
from weightprint.flows import compare_models, index_model, reindex_catalog, verify_model
from weightprint.tasks.events import INDEX_REQUESTED


def default_deployments(cron: str, parameters: dict[str, str]) -> list[RunnerDeployment]:
    """One for each flow. `parameters` are defaults for all of them."""

    def deploy(flow: Flow[..., Any], **options: Any) -> RunnerDeployment:
        return RunnerDeployment.from_flow(
            flow,
            name="default",
            # A path to a file would not be found once the package is installed as a wheel.
            entrypoint_type=EntrypointType.MODULE_PATH,
            description=(flow.description or "").partition("\n")[0],
            tags=["weightprint"],
            parameters=parameters,
            **options,
        )

    on_request = DeploymentEventTrigger(
        name="weightprint-index-on-request",
        expect={INDEX_REQUESTED},
        parameters={"model": "{{ event.resource.id }}"},
    )
    try:
        schedule = Cron(cron, slug="recheck")
    except ValueError:
        raise UsageError(f"{cron!r} is not a cron schedule such as '0 3 * * *'.") from None
    return [
        deploy(index_model, triggers=[on_request]),
        deploy(compare_models),
        deploy(verify_model),
        deploy(reindex_catalog, schedule=schedule),
    ]
