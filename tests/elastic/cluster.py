"""Servers that can be killed and brought back, and the forked workers of one job on them."""

import re

from tests.elastic import script
from tests.elastic.forks import Forked
from tests.processes import reserved_port, wait_until


def begun(worker):
    """The (step, slot) pairs that it has begun, in order."""
    return [(int(t), int(slot)) for t, slot in re.findall(r"began (\d+) (\d+)\n", worker.output)]


def result(*workers):
    """What they all end with."""
    (line,) = {re.search(r"result: (.*)", worker.succeeds())[1] for worker in workers}
    return line


class Cluster:
    def __init__(self, host, folder, size=2):
        self._host = host
        self._folder = folder
        ports = [host.enter_context(reserved_port()) for _ in range(size)]
        self.servers = [host.server(listen=f"127.0.0.1:{port}") for port in ports]
        self._coordinators = self.servers[:1]
        self.addresses = ",".join(server.address for server in self.servers)
        self.workers = []
        """All that were ever started."""

    def start(self, function, *arguments, **keywords):
        variables = {"SHARDSTEP_SERVERS": self.addresses, "SHARDSTEP_JOB": "job"}
        worker = Forked(self._host, function, *arguments, variables=variables, **keywords)
        self.workers.append(worker)
        return worker

    def start_endless(self, **settings):
        return self.start(script.train_until_told, self._folder, **settings)

    def finish(self, workers):
        """Gives endless workers a last step, and returns that and their result."""
        (self._folder / "rest").touch()
        steps = 3 + max(int(worker.expect(r"resting at (\d+)\n")[1]) for worker in workers)
        (self._folder / "draft").write_text(str(steps))
        (self._folder / "draft").rename(self._folder / "last")
        return steps, result(*workers)

    def restart_server(self, shard):
        old = self.servers[shard]
        old.kill()
        self.servers[shard] = self._host.server(listen=old.address, folder=old.folder)
        if shard == 0:
            self._coordinators.append(self.servers[0])

    def logged(self, pattern):
        """The matches in the logs of the present coordinator and of those before it."""
        return re.findall(pattern, "".join(server.output for server in self._coordinators))

    def furthest_step(self):
        tails = "".join(worker.output[-1000:] for worker in self.workers)
        return max(map(int, re.findall(r"began (\d+) \d+\n", tails)), default=-1)

    def wait_for_progress(self, workers, steps=2):
        """Until the job is that much further than ever. No process may exit meanwhile."""
        goal = self.furthest_step() + steps

        def is_there():
            for process in (*self.servers, *workers):
                assert process.running(), f"exit code {process.wait()}: {process.output[-2000:]}"
            return self.furthest_step() >= goal

        wait_until(is_there, f"step {goal}")
