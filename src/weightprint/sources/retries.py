"""When to try a remote read again, how long to wait, and when to give up."""

import random
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal, TypeVar

import anyio

from weightprint.errors import SourceError, TransientSourceError

T = TypeVar("T")
Cause = Literal["unreachable", "silent", "expired", "wrong", "other"]

RETRYABLE_STATUS = {408, 425, 429}
# S3 answers 400 to an expired token.
REFUSED_STATUS = {400, 401, 403}

FIRST_PAUSE = 0.05
# The Hub's quotas reset every five minutes. A longer wait is better left to a later run.
LONGEST_WAIT = 600.0


@dataclass
class RetryableError(Exception):
    """One failed attempt that the next may not repeat. `reason` holds no secret."""

    reason: str
    kind: Cause = "other"
    wait: float = 0.0
    """Seconds that the server asked for."""
    progressed: bool = False
    """Some bytes arrived first, so the next attempt starts further on."""
    error: type[SourceError] = TransientSourceError
    """What to raise if every attempt fails."""


@dataclass(frozen=True)
class RetryPolicy:
    """Limits on failures in a row. Any progress starts the count again."""

    tries: dict[Cause, int]
    longest_pause: float
    timeouts: tuple[float, ...]
    """Seconds of silence allowed to each attempt in turn. After the last, give up."""


# An expired link or a wrong answer seldom mends itself, so it gets few tries at any stage.
_FEW_TRIES: dict[Cause, int] = {"expired": 4, "wrong": 8}
# Even if a fifth of requests fail, ten failures in a row happen only once in ten million.
# A host that has never answered is given about ten seconds, a closed port under one.
# The last timeout outlasts the five seconds that a resolver waits for a dead name server.
FIRST_CONTACT = RetryPolicy(_FEW_TRIES | {"unreachable": 3, "other": 10}, 1.0, (2, 3, 6))
OPENING = RetryPolicy(FIRST_CONTACT.tries, 1.0, (5, 5, 5, 10, 10, 20))
# Half a minute in all, enough to outlast a server's restart: much work is at stake by now.
READING = RetryPolicy(_FEW_TRIES | {"unreachable": 14, "other": 14}, 4.0, (5, 5, 5, 10, 10, 20, 30))


async def retry(location: str, policy: RetryPolicy, attempt: Callable[[float], Awaitable[T]]) -> T:
    """Call `attempt(timeout)` until it raises no `RetryableError`, or the policy gives up."""
    limits = {**policy.tries, "silent": len(policy.timeouts)}
    failures: Counter[Cause] = Counter()
    waited = 0.0
    while True:
        step = min(failures["silent"] + failures["unreachable"], len(policy.timeouts) - 1)
        try:
            return await attempt(policy.timeouts[step])
        except RetryableError as caught:
            failure = caught
        if failure.progressed:
            failures.clear()
            waited = 0.0
            continue
        failures[failure.kind] += 1
        waited += failure.wait
        if waited > LONGEST_WAIT:
            raise failure.error(
                f"{location}: {failure.reason}, and asks to wait {failure.wait:.0f} s. "
                "Try again then."
            )
        if failures[failure.kind] >= limits[failure.kind]:
            raise failure.error(
                f"{location}: {failure.reason}; tried {failures.total()} times. "
                "Check the address, or try again later."
            )
        pause = min(FIRST_PAUSE * 2 ** (failures.total() - 1), policy.longest_pause)
        await anyio.sleep(failure.wait + pause * random.uniform(0.5, 1))
