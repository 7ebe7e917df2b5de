"""What `weightprint serve` does."""

import asyncio
import json
import signal
from collections.abc import Sequence

from prefect import get_client
from prefect.client.schemas.schedules import CronSchedule
from prefect.deployments.runner import RunnerDeployment
from prefect.runner import Runner
from prefect.settings import get_current_settings, temporary_settings

from weightprint.flows.deployments import default_deployments
from weightprint.flows.keeper import keep_catalogues_current
from weightprint.flows.parameters import load_blocks
from weightprint.flows.server import prefect_server
from weightprint.reports.wording import printable
from weightprint.sources.spec import public_form
from weightprint.store.store import Store
from weightprint.tasks.runners import LOCAL, check_runner

# Prefect's own 10 s is a long wait after pressing Run.
POLL_SECONDS = 2

GREETING = """\
Weightprint is serving {names}.

  Dashboard  {dashboard}
  Catalogue  under Artifacts, as catalogue-...
  Schedule   reindex-catalog runs {schedule}{kept}

To index a model, use the dashboard's Run form, or in another shell:

  export PREFECT_API_URL={api}
  prefect deployment run index-model/default -p model=HuggingFaceTB/SmolLM2-135M --watch

Press Ctrl-C to stop."""


def serve(port: int, cron: str | None, parameters: dict[str, str]) -> None:
    """Serve the deployments until Ctrl-C or SIGTERM, which cancel the runs and pause them."""
    deployments = default_deployments(cron, parameters)
    # A bad setting or runner should stop this now, and not each run later.
    Store.open()
    check_runner(parameters.get("runner") or LOCAL)
    with (
        temporary_settings(set_defaults={"runner.poll_frequency": POLL_SECONDS}),
        prefect_server(port),
    ):
        asyncio.run(_run(deployments, parameters))


async def _run(deployments: Sequence[RunnerDeployment], parameters: dict[str, str]) -> None:
    await load_blocks(parameters.get("store"), parameters.get("credentials"))
    runner = Runner(name="weightprint", limit=get_current_settings().runner.process_limit)
    served = [await runner.aadd_deployment(deployment) for deployment in deployments]
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, runner.handle_sigterm)
    print(await _greeting(deployments), flush=True)
    keeper = asyncio.create_task(keep_catalogues_current(served))
    try:
        await runner.start()
    finally:
        keeper.cancel()


async def _greeting(deployments: Sequence[RunnerDeployment]) -> str:
    """What is in force, which the dashboard may have set."""
    async with get_client() as client:
        saved = {
            d.flow_name: await client.read_deployment_by_name(d.full_name) for d in deployments
        }
    times = [each.schedule for each in saved["reindex-catalog"].schedules if each.active]
    schedules = (
        f'at "{time.cron}" ({time.timezone or "UTC"})'
        if isinstance(time, CronSchedule)
        else "as set in the dashboard"
        for time in times
    )
    kept = "".join(
        f"\n  Defaults   {flow}: {printable(public_form(json.dumps(each.parameters)))}"
        for flow, each in saved.items()
        if each.parameters
    )
    settings = get_current_settings()
    return GREETING.format(
        names=", ".join(map(str, saved)),
        dashboard=public_form(f"{settings.ui_url}"),
        schedule=" and ".join(dict.fromkeys(schedules)) or "on no schedule",
        kept=kept,
        api=public_form(f"{settings.api.url}"),
    )
