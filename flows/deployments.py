"""The deployments that `weightprint serve` serves. deployments/prefect.yaml has the same."""

from typing import Any
from uuid import UUID

from prefect import Flow, get_client
from prefect.client.schemas.actions import DeploymentScheduleCreate, DeploymentUpdate
from prefect.client.schemas.schedules import CronSchedule
from prefect.deployments.runner import RunnerDeployment
from prefect.events import DeploymentEventTrigger
from prefect.exceptions import ObjectNotFound
from prefect.schedules import Cron
from prefect.types.entrypoint import EntrypointType
from prefect.variables import Variable
from pydantic import Field

from weightprint.errors import UsageError
from weightprint.flows import compare_models, index_model, reindex_catalog, verify_model
from weightprint.tasks.events import INDEX_REQUESTED

NIGHTLY = "0 3 * * *"
SLUG = "recheck"
# Stands for that schedule among the parameters. No flow has one of this name.
CRON = "cron"


class LastingDeployment(RunnerDeployment):
    """Once it exists, all that a user can edit in the dashboard is theirs.

    Prefect's own would put back its parameters, tags, limits, schedules and triggers at each start.
    """

    options: dict[str, str] = Field(default_factory=dict)
    """The parameters, and the `CRON`, that were asked for at this start. None outlasts it."""

    async def aapply(self, *arguments: Any, **keywords: Any) -> UUID:
        async with get_client() as client:
            try:
                saved = await client.read_deployment_by_name(self.full_name)
            except ObjectNotFound:
                await super().aapply(*arguments, **keywords)
                saved = await client.read_deployment_by_name(self.full_name)
            own = next((each for each in saved.schedules if each.slug == SLUG), None)
            cron = own.schedule.cron if own and isinstance(own.schedule, CronSchedule) else ""
            wanted = await _overlaid(saved.id, saved.parameters | {CRON: cron}, self.options)
            if (new := wanted.pop(CRON)) != cron:
                if own and new:
                    changed = CronSchedule(cron=new)
                    await client.update_deployment_schedule(saved.id, own.id, schedule=changed)
                elif own:
                    await client.delete_deployment_schedule(saved.id, own.id)
                else:
                    added = DeploymentScheduleCreate(schedule=CronSchedule(cron=new), slug=SLUG)
                    await client.create_deployment_schedules(saved.id, [added])
            update = DeploymentUpdate(
                version=self.version,
                entrypoint=self.entrypoint,
                parameter_openapi_schema=self._parameter_openapi_schema.model_dump(
                    exclude_unset=True
                ),
                parameters=_filled(wanted),
                paused=False,
                work_pool_name=None,
                pull_steps=None,
            )
            await client.update_deployment(saved.id, update)
            return saved.id


async def _overlaid(
    deployment: UUID, saved: dict[str, Any], given: dict[str, Any]
) -> dict[str, Any]:
    """Put this start's options in place of the last one's, and remember what they cover.

    A value that was edited in the dashboard since then stays.
    """
    name = f"weightprint-options-{deployment}"
    last = await Variable[dict[str, list[Any]]].aget(name) or {}
    saved = saved | {key: below for key, (top, below) in last.items() if saved.get(key, "") == top}
    if given:
        covering: dict[str, Any] = {key: [top, saved.get(key, "")] for key, top in given.items()}
        await Variable.aset(name, covering, tags=["weightprint"], overwrite=True)
    elif last:
        await Variable.aunset(name)
    return saved | given


def _filled(parameters: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in parameters.items() if value != ""}


def default_deployments(cron: str | None, parameters: dict[str, str]) -> list[RunnerDeployment]:
    """One for each flow. `parameters` are defaults for all of them."""

    def deploy(flow: Flow[..., Any], cron: str | None = None, **settings: Any) -> RunnerDeployment:
        deployment = LastingDeployment.from_flow(
            flow,
            name="default",
            # A path to a file would not be found once the package is installed as a wheel.
            entrypoint_type=EntrypointType.MODULE_PATH,
            description=(flow.description or "").partition("\n")[0],
            tags=["weightprint"],
            **settings,
        )
        return deployment.model_copy(
            update={"options": parameters | ({CRON: cron} if cron else {})}
        )

    on_request = DeploymentEventTrigger(
        name="weightprint-index-on-request",
        expect={INDEX_REQUESTED},
        parameters={"model": "{{ event.resource.id }}"},
    )
    try:
        Cron(NIGHTLY if cron is None else cron)
    except ValueError:
        raise UsageError(f"{cron!r} is not a cron schedule such as '{NIGHTLY}'.") from None
    return [
        deploy(index_model, triggers=[on_request]),
        deploy(compare_models),
        deploy(verify_model),
        deploy(reindex_catalog, cron, schedule=Cron(NIGHTLY, slug=SLUG)),
    ]
