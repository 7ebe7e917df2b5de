"""The `verify-model` flow."""

from typing import Literal

from prefect import flow
from prefect.runtime import flow_run

from weightprint.errors import VerificationError, first_causes
from weightprint.flows.frame import framed
from weightprint.flows.parameters import Text, require_filled
from weightprint.reports.verification import headline
from weightprint.reports.wording import printable
from weightprint.results import Verification
from weightprint.tasks.naming import run_name
from weightprint.tasks.runners import LOCAL
from weightprint.tasks.verification import publish_verification, run_gate


@flow(
    name="verify-model",
    flow_run_name=lambda: run_name(flow_run.parameters["model"]),
    persist_result=False,
    result_serializer="json",
)
async def verify_model(
    model: Text,
    base: Text = "",
    expect: Literal["", "identical", "quantized", "modified"] = "",
    exact: bool = False,
    policy: Text = "",
    *,
    runner: Text = LOCAL,
    store: Text = "",
    credentials: Text = "",
) -> Verification:
    """Hold a model against its parent and a policy. The run fails if the model does.

    Args:
        model: A name in the catalogue, a Hub id, a file, a folder or a URL.
        base: Its parent, given in the same way. By default, each one that its card names.
        expect: Pass only if the pair is of this kind.
        exact: Also hold every value against the rounding of its storage type.
        policy: The path of a TOML file of further rules, on the machine that runs the flow.
        runner: Has no effect here: the gate reads every model in the flow's own process.
        store: The name of a Weightprint Store block. By default the environment's store.
        credentials: The name of a Weightprint Source Credentials block.
    """
    require_filled(model=model)
    async with framed(store, credentials) as run:
        rules = base or None, expect or None, exact, policy or None
        result = await run_gate(model, *rules, store=run.store, credentials=run.credentials)
        await publish_verification(result, store=run.store)
        run.verdict = printable(headline(result))
        if not result.ok:
            broken = [printable(f"[{each.rule}] {each.reason}") for each in result.failures]
            raise VerificationError(f"{run.verdict}\n{first_causes(broken)}")
        return result
