"""`serve`, and the way into Prefect for any command."""

import os
from typing import Annotated

import typer

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
}


def turn_telemetry_off() -> None:
    """Unless the user has chosen. Prefect reads these as it is imported, so call this first."""
    for name, value in NO_TELEMETRY.items():
        os.environ.setdefault(name, value)


def serve(
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="For the server, if PREFECT_API_URL is not set.")
    ] = 4200,
    cron: Annotated[
        str | None, typer.Option(help="When reindex-catalog runs, in UTC. By default, 0 3 * * *.")
    ] = None,
    runner: Annotated[
        str | None, typer.Option(help="local, dask, or a Dask scheduler's address.")
    ] = None,
    store: Annotated[
        str | None, typer.Option(metavar="BLOCK", help="A Weightprint Store block.")
    ] = None,
    credentials: Annotated[
        str | None, typer.Option(metavar="BLOCK", help="A Weightprint Source Credentials block.")
    ] = None,
) -> None:
    """Start Prefect's server and dashboard, and serve the flows.

    An option holds for this start. One that is left out is as saved in the dashboard.
    """
    turn_telemetry_off()
    from weightprint.flows import serving

    parameters = {"runner": runner, "store": store, "credentials": credentials}
    given = {name: value for name, value in parameters.items() if value is not None}
    serving.serve(port, cron, given)
