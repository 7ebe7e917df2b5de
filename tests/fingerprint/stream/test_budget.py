import asyncio

import pytest

from weightprint.fingerprint.kernel.alignment import ALIGNMENT
from weightprint.fingerprint.stream.budget import Budget, BufferPool

pytestmark = pytest.mark.anyio


async def asked(budget, amount):
    task = asyncio.create_task(budget.lease(amount))
    await asyncio.sleep(0)
    return task


async def test_a_small_request_does_not_pass_a_large_one():
    budget = Budget(10)
    held = await budget.lease(6)
    large, small = await asked(budget, 9), await asked(budget, 2)
    assert budget.free == 4
    held.release()
    held.release()
    assert budget.free == 1
    (await large).release()
    assert (await small).amount == 2


async def test_more_than_everything_is_lent_alone():
    budget = Budget(10)
    with await budget.lease(50):
        waiting = await asked(budget, 1)
        assert not waiting.done()
    with await waiting:
        assert budget.free == 9


@pytest.mark.parametrize("granted_first", [False, True])
async def test_a_cancelled_request_takes_nothing(granted_first):
    budget = Budget(1)
    held, waiting = await budget.lease(), await asked(budget, 1)
    if granted_first:
        held.release()
    waiting.cancel()
    await asyncio.gather(waiting, return_exceptions=True)
    held.release()
    assert budget.is_idle


async def test_growing_lets_a_waiting_request_in():
    budget = Budget(1)
    with await budget.lease():
        waiting = await asked(budget, 1)
        budget.resize(2)
        (await waiting).release()
    assert budget.free == 2


def test_buffers_are_aligned_and_reused():
    buffers = BufferPool(100)
    with buffers.borrow(10) as first, buffers.borrow(10) as second:
        assert first is not second
    with buffers.borrow(10) as again, buffers.borrow(30) as larger:
        assert again is first
        assert (len(larger), larger.ctypes.data % ALIGNMENT) == (30, 0)
