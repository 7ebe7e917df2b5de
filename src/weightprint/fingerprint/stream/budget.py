"""Limits that hold for a whole process, whichever threads and event loops draw on them."""

import asyncio
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from weightprint.fingerprint.kernel.alignment import aligned


class Budget:
    """An amount that is lent out in the order of asking."""

    def __init__(self, capacity: int) -> None:
        self.capacity = self.free = capacity
        self._lock = threading.Lock()
        self._waiting: deque[Lease] = deque()

    @property
    def is_idle(self) -> bool:
        return self.free == self.capacity

    async def lease(self, amount: int = 1) -> "Lease":
        """Wait until `amount` is free, or the whole budget is. A cancelled call holds nothing."""
        lease = Lease(self, amount)
        with self._lock:
            if not self._waiting and self._can_lend(amount):
                self.free -= amount
                return lease
            lease.granted = Future()
            lease.granted.set_running_or_notify_cancel()
            self._waiting.append(lease)
        try:
            await asyncio.wrap_future(lease.granted)
        except BaseException:
            lease.release()
            raise
        return lease

    def resize(self, capacity: int) -> None:
        with self._lock:
            self.free += capacity - self.capacity
            self.capacity = capacity
            self._grant()

    def take_back(self, lease: "Lease") -> None:
        with self._lock:
            if lease in self._waiting:
                self._waiting.remove(lease)
            else:
                self.free += lease.amount
            lease.amount = 0
            self._grant()

    def _can_lend(self, amount: int) -> bool:
        return amount <= self.free or self.is_idle

    def _grant(self) -> None:
        while self._waiting and self._can_lend(self._waiting[0].amount):
            first = self._waiting.popleft()
            self.free -= first.amount
            first.granted.set_result(None)


class Lease:
    """A share of a budget. It may be released from any thread, and more than once."""

    granted: Future[None]

    def __init__(self, budget: Budget, amount: int) -> None:
        self._budget, self.amount = budget, amount

    def release(self) -> None:
        self._budget.take_back(self)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.release()


class BufferPool(Budget):
    """A budget of bytes that keeps its buffers, since fresh pages cost more than the kernel."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self._spares: list[NDArray[np.uint8]] = []

    @contextmanager
    def borrow(self, size: int) -> Iterator[NDArray[np.uint8]]:
        """Lend an aligned buffer. The caller must hold a lease of its size."""
        with self._lock:
            while self._spares and len(self._spares[-1]) != size:
                self._spares.pop()
            buffer = self._spares.pop() if self._spares else aligned(size)
        try:
            yield buffer
        finally:
            with self._lock:
                self._spares.append(buffer)

    def drop_spares(self) -> None:
        with self._lock:
            self._spares.clear()
