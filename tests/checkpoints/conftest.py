import re

import pytest

from tests.processes import BIN, Host


class Trainer:
    """Runs two shardstep-workers on a model with BatchNorm, a schedule and clipping."""

    def __init__(self, host, images):
        self._host = host
        self._command = [
            *(BIN / "shardstep-worker", "--model", "cnn", "--data", images, "--batch-size", 8),
            *("--warmup", 1000, "--lr", 0.02, "--clip", 1, "--log-every", 1),
        ]

    def start(self, servers, steps, *flags, world_size=2, **variables):
        addresses = ",".join(server.address for server in servers)
        variables = {"SHARDSTEP_JOB": "job", "SHARDSTEP_CHUNK_BYTES": 16384} | variables
        command = [*self._command, "--steps", steps, *flags]
        return self._host.workers(world_size, *command, SHARDSTEP_SERVERS=addresses, **variables)

    def train(self, *arguments, **keywords):
        return "".join(worker.succeeds() for worker in self.start(*arguments, **keywords))

    def refused(self, servers, code, *phrases, flags=(), **keywords):
        for worker in self.start(servers, 5, *flags, **keywords):
            worker.fails(code, *phrases)

    def launch(self, folder, servers, steps, *options, job="job"):
        """The same under `shardstep run`."""
        return self._host.start(
            *(BIN / "shardstep", "run", "--servers", servers, "--workers", 2, "--job", job),
            *("--data-dir", folder, *options, "--", *self._command, "--steps", steps),
            SHARDSTEP_CHUNK_BYTES=16384,
        )

    @staticmethod
    def digest(output):
        (digest,) = set(re.findall(r"weight digest: (\w+)", output))
        return digest


@pytest.fixture
def trainer(host, images):
    return Trainer(host, images)


@pytest.fixture(scope="session")
def undisturbed(images, tmp_path_factory):
    """The digest after a number of steps of a run that never stopped."""
    digests = {}

    def digest_after(steps):
        if steps not in digests:
            with Host(tmp_path_factory.mktemp("undisturbed")) as host:
                digests[steps] = Trainer.digest(Trainer(host, images).train([host.server()], steps))
        return digests[steps]

    return digest_after


@pytest.fixture
def two(host):
    return [host.server(), host.server()]
