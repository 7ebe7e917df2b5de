"""Other processes, and waiting for what they do."""

import subprocess
import time
from contextlib import contextmanager

# Only a test that is failing waits this long.
PATIENCE = 600


class Signal(BaseException):
    """Like the one that Prefect raises to cancel a run, which its engine must get unwrapped."""


def eventually(condition, what):
    """The first true value of `condition`. The server learns of tasks and events with a lag."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.2)
    return value


def run_command(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)


@contextmanager
def background(command, log, **options):
    """A process that writes to `log`, and gets SIGTERM when the block ends."""
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT, **options)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(PATIENCE)
        finally:
            process.kill()
