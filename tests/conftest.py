import os
import signal
import tempfile

import pytest
from hypothesis import settings
from threadpoolctl import threadpool_limits

from tests.support.servers import closed_port

pytest_plugins = ["tests.support.postgres", "tests.support.service"]

# A background job ignores Ctrl-C, and so would the commands that tests stop with it.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

# No test may reach the developer's own Prefect server or profile.
for name in [name for name in os.environ if name.startswith("PREFECT_")]:
    del os.environ[name]
prefect_home = tempfile.TemporaryDirectory(prefix="prefect-home-")
hub_cache = tempfile.TemporaryDirectory(prefix="hub-cache-")

os.environ.update(
    PREFECT_HOME=prefect_home.name,
    DO_NOT_TRACK="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY="false",
    PREFECT_LOGGING_TO_API_BATCH_INTERVAL="0.2",
    # On a busy machine, a Dask process can spend longer on its imports than Dask waits for it.
    DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT="10 minutes",
    DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP="10 minutes",
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_CACHE=hub_cache.name,
    OPENBLAS_NUM_THREADS="1",
)
# The tests run side by side, so BLAS's threads would only spin. NumPy may be loaded already.
threadpool_limits(1, "blas")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Every test has an empty store of its own."""
    path = tmp_path / "weightprint-home"
    monkeypatch.setenv("WEIGHTPRINT_HOME", str(path))
    return path


@pytest.fixture(autouse=True)
def no_public_hub(request, monkeypatch):
    """A name that is not a path is tried on the Hub, which only the tests marked so may reach."""
    if not request.node.get_closest_marker("hub"):
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{closed_port()}")
