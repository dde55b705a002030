import pytest

from tests.processes import BIN


@pytest.fixture
def worker(host, images):
    """Starts a shardstep-worker that trains until it is stopped, unless `steps` is given."""

    def start(servers, rank=0, world_size=1, *flags, steps=10**9, timeout=100, job="job"):
        return host.start(
            *(BIN / "shardstep-worker", "--model", "mlp", "--data", images, "--batch-size", 8),
            *("--steps", steps, "--log-every", 20, *flags),
            SHARDSTEP_SERVERS=servers,
            SHARDSTEP_JOB=job,
            SHARDSTEP_TIMEOUT=timeout,
            RANK=rank,
            WORLD_SIZE=world_size,
        )

    return start


@pytest.fixture
def still_serves(worker):
    """Checks that a cluster runs a new job."""

    def check(servers):
        for process in [worker(servers, rank, 2, steps=3, job="new") for rank in range(2)]:
            assert "weight digest" in process.succeeds()

    return check
