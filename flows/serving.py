"""What `weightprint serve` does."""

import asyncio
import signal
from collections.abc import Sequence

from prefect.deployments.runner import RunnerDeployment
from prefect.runner import Runner
from prefect.settings import get_current_settings, temporary_settings

from weightprint.flows.deployments import default_deployments
from weightprint.flows.parameters import load_blocks
from weightprint.flows.server import prefect_server
from weightprint.sources.spec import public_form
from weightprint.store.store import Store
from weightprint.tasks.runners import LOCAL, check_runner

# Prefect's own 10 s is a long wait after pressing Run.
POLL_SECONDS = 2

GREETING = """\
Weightprint is serving {names}.

  Dashboard  {dashboard}
  Schedule   reindex-catalog runs at "{cron}" (UTC)

To index a model, use the dashboard's Run form, or in another shell:

  export PREFECT_API_URL={api}
  prefect deployment run index-model/default -p model=HuggingFaceTB/SmolLM2-135M --watch

Press Ctrl-C to stop."""


def serve(port: int, cron: str, parameters: dict[str, str]) -> None:
    """Serve the deployments until Ctrl-C or SIGTERM, which cancel the runs and pause them."""
    deployments = default_deployments(cron, parameters)
    # A bad setting or runner should stop this now, and not each run later.
    Store.open()
    check_runner(parameters.get("runner", LOCAL))
    with (
        temporary_settings(set_defaults={"runner.poll_frequency": POLL_SECONDS}),
        prefect_server(port),
    ):
        asyncio.run(_run(deployments, cron, parameters))


async def _run(
    deployments: Sequence[RunnerDeployment], cron: str, parameters: dict[str, str]
) -> None:
    await load_blocks(parameters.get("store"), parameters.get("credentials"))
    runner = Runner(name="weightprint", limit=get_current_settings().runner.process_limit)
    for deployment in deployments:
        await runner.aadd_deployment(deployment)
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, runner.handle_sigterm)
    settings = get_current_settings()
    greeting = GREETING.format(
        names=", ".join(f"{deployment.flow_name}" for deployment in deployments),
        dashboard=public_form(f"{settings.ui_url}"),
        cron=cron,
        api=public_form(f"{settings.api.url}"),
    )
    print(greeting, flush=True)
    await runner.start()
