"""The gate as a task, and the publishing of its result."""

from dataclasses import asdict

from anyio.to_thread import run_sync
from prefect import get_run_logger
from prefect.events import emit_event

from weightprint.blocks import SourceCredentials, WeightprintStore
from weightprint.pipeline.session import Session
from weightprint.pipeline.verify import gate
from weightprint.pipeline.verify.policy import read_policy
from weightprint.reports.markdown import escape, pair_markdown
from weightprint.reports.verification import details, headline
from weightprint.reports.wording import printable
from weightprint.results import Verification
from weightprint.tasks.artifacts import publish
from weightprint.tasks.events import VERIFICATION_FAILED, VERIFICATION_PASSED, model_resource
from weightprint.tasks.policy import open_store, reveal, step


@step(reads_source=True)
async def run_gate(
    model: str,
    base: str | None,
    expect: str | None,
    exact: bool,
    policy: str | None,
    *,
    store: WeightprintStore | None = None,
    credentials: SourceCredentials | None = None,
) -> Verification:
    """What `weightprint verify` does."""
    rules = None if policy is None else await run_sync(read_policy, policy)
    session = Session(open_store(store), reveal(credentials))
    return await run_sync(
        gate.verify, session, model, base, expect, exact, rules, abandon_on_cancel=True
    )


@step()
async def publish_verification(
    result: Verification, *, store: WeightprintStore | None = None
) -> None:
    """Log the result, publish it above the report of its pair, and emit it as an event."""
    pair, lines = result.pair, list(details(result))
    get_run_logger().info("%s", "\n".join(map(printable, (headline(result), *lines))))
    bullets = "\n".join(f"- {escape(line)}" for line in lines)
    report = await run_sync(pair_markdown, pair)
    markdown = f"# {escape(headline(result))}\n\n{bullets}\n\n{report}"
    await publish(open_store(store), markdown, "verify", pair.b)
    payload = {
        "ok": result.ok,
        "model": pair.b,
        "base": pair.a,
        "verdict": pair.verdict,
        "kind": pair.kind,
        "drift": pair.drift,
        "failures": [asdict(failure) for failure in result.failures],
    }
    event = VERIFICATION_PASSED if result.ok else VERIFICATION_FAILED
    emit_event(event, model_resource(pair.b), payload=payload)
