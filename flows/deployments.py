"""The deployments that `weightprint serve` serves. deployments/prefect.yaml has the same."""

from typing import Any
from uuid import UUID

from prefect import Flow, get_client
from prefect.client.schemas.actions import DeploymentScheduleCreate, DeploymentUpdate
from prefect.deployments.runner import RunnerDeployment
from prefect.events import DeploymentEventTrigger
from prefect.exceptions import ObjectNotFound
from prefect.schedules import Cron
from prefect.types.entrypoint import EntrypointType

from weightprint.errors import UsageError
from weightprint.flows import compare_models, index_model, reindex_catalog, verify_model
from weightprint.tasks.events import INDEX_REQUESTED

NIGHTLY = "0 3 * * *"


class LastingDeployment(RunnerDeployment):
    """Once it exists, all that a user can edit in the dashboard is theirs.

    Prefect's own would put back its parameters, tags, limits, schedules and triggers at each start.
    """

    reschedule: bool = False
    """Whether its schedule was asked for, and so replaces the saved one of that slug."""

    async def aapply(self, *arguments: Any, **keywords: Any) -> UUID:
        async with get_client() as client:
            try:
                saved = await client.read_deployment_by_name(self.full_name)
            except ObjectNotFound:
                self.parameters = _filled(self.parameters)
                return await super().aapply(*arguments, **keywords)
            update = DeploymentUpdate(
                version=self.version,
                entrypoint=self.entrypoint,
                parameter_openapi_schema=self._parameter_openapi_schema.model_dump(
                    exclude_unset=True
                ),
                parameters=_filled(saved.parameters | self.parameters),
                paused=False,
                work_pool_name=None,
                pull_steps=None,
            )
            await client.update_deployment(saved.id, update)
            for new in self.schedules or () if self.reschedule else ():
                if old := next((each for each in saved.schedules if each.slug == new.slug), None):
                    await client.update_deployment_schedule(saved.id, old.id, True, new.schedule)
                else:
                    added = DeploymentScheduleCreate.model_validate(new, from_attributes=True)
                    await client.create_deployment_schedules(saved.id, [added])
            return saved.id


def _filled(parameters: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in parameters.items() if value != ""}


def default_deployments(cron: str | None, parameters: dict[str, str]) -> list[RunnerDeployment]:
    """One for each flow. `parameters` are defaults for all of them; an empty one is forgotten."""

    def deploy(flow: Flow[..., Any], **options: Any) -> RunnerDeployment:
        deployment = LastingDeployment.from_flow(
            flow,
            name="default",
            # A path to a file would not be found once the package is installed as a wheel.
            entrypoint_type=EntrypointType.MODULE_PATH,
            description=(flow.description or "").partition("\n")[0],
            tags=["weightprint"],
            parameters=parameters,
            **options,
        )
        return deployment.model_copy(update={"reschedule": cron is not None})

    on_request = DeploymentEventTrigger(
        name="weightprint-index-on-request",
        expect={INDEX_REQUESTED},
        parameters={"model": "{{ event.resource.id }}"},
    )
    try:
        schedule = Cron(NIGHTLY if cron is None else cron, slug="recheck")
    except ValueError:
        raise UsageError(f"{cron!r} is not a cron schedule such as '{NIGHTLY}'.") from None
    return [
        deploy(index_model, triggers=[on_request]),
        deploy(compare_models),
        deploy(verify_model),
        deploy(reindex_catalog, schedule=schedule),
    ]
