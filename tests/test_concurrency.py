import anyio
import pytest

from tests.support.processes import Signal
from weightprint.concurrency import map_at_once

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("error", [ValueError("gone"), Signal("gone")])
async def test_the_first_error_ends_the_other_jobs_and_is_raised_as_itself(error):
    async def job(item):
        if item == 2:
            raise error
        await anyio.sleep_forever()

    with pytest.raises(type(error), match="gone"):
        await map_at_once(job, range(9), 3)
