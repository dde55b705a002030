import contextlib
import resource
import signal

import pytest

from tests.limits.raw_client import RawClient
from tests.processes import BIN, wait_until

MIB = 1 << 20
MEMORY_CAP = 768 * MIB
"""On all that the server maps for itself, touched or not. Each thread's stack counts as 8 MiB."""
MOST_RESIDENT = 256 * MIB


class Guarded:
    """A server under a memory cap, on which an honest job trains all the while."""

    def __init__(self, host, *flags):
        self._host = host
        self.server = host.server("--memory", "128MiB", "--threads", 2, *flags)
        resource.prlimit(self.server.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
        self._honest = self.train("honest", "--endless")
        self._honest.expect("step 1\n")

    def train(self, job, *flags):
        address = self.server.address
        return self._host.start(BIN / "light-worker", "--servers", address, "--job", job, *flags)

    def client(self):
        return self._host.enter_context(contextlib.closing(RawClient(self.server.address)))

    def check_unharmed(self):
        seen = len(self._honest.output)

        def steps_on():
            assert self._honest.running(), self._honest.output[-2000:] + self.server.output[-2000:]
            return self._honest.output.count("step", seen) >= 2

        wait_until(steps_on, "the honest job's next steps")
        assert self.server.memory("VmHWM") < MOST_RESIDENT

    def finish(self):
        self.check_unharmed()
        self._honest.signal(signal.SIGUSR1)
        assert "has the right weights" in self._honest.succeeds()
        print(f"the server's peak was {self.server.memory('VmHWM') / MIB:.0f} MiB")


@pytest.fixture
def guarded_with(host):
    """Starts a Guarded with these flags, and checks its honest job after the test."""
    with contextlib.ExitStack() as checks:

        def start(*flags):
            guarded = Guarded(host, *flags)
            checks.callback(guarded.finish)
            return guarded

        yield start


@pytest.fixture
def guarded(guarded_with):
    return guarded_with()
