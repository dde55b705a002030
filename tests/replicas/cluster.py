"""Servers that can be lost with their folders, and the forked workers of one job on them."""

import re
import shutil

from tests.elastic.forks import Forked
from tests.processes import reserved_port, tool, wait_until
from tests.replicas import script

WHOLE = r"every shard has its \d copies"
TERM = r"coordinating term (\d+)(.*)\n"


class Cluster:
    def __init__(self, host, folder, size=3, folders=None):
        self.host = host
        self.folder = folder
        ports = [host.enter_context(reserved_port()) for _ in range(size)]
        self.servers = [
            host.server(listen=f"127.0.0.1:{port}", folder=folders and folders[place])
            for place, port in enumerate(ports)
        ]
        self._all_servers = list(self.servers)
        host.callback(self.show_logs)  # pytest shows them if the test fails.
        self.workers = []
        """Those of the latest launch."""

    def show_logs(self):
        for server in self._all_servers:
            print(f"---- {server.address}\n{server.output[-4000:]}")

    def addresses(self, places=None):
        places = range(len(self.servers)) if places is None else places
        return ",".join(self.servers[place].address for place in places)

    def launch(self, kind, count=2, places=None, last=None, **settings):
        """Workers that train until `finish()`, or to the step `last`."""
        self.workers = [
            self.start(kind, rank, count, places, last, **settings) for rank in range(count)
        ]
        return self.workers

    def start(self, kind, rank, count, places=None, last=None, **settings):
        variables = {"SHARDSTEP_SERVERS": self.addresses(places), "SHARDSTEP_JOB": "job"}
        variables |= {"RANK": rank, "WORLD_SIZE": count}
        settings = {"replicas": 2} | settings
        return Forked(
            self.host, script.train, kind, self.folder, last, variables=variables, **settings
        )

    def finish(self):
        """Gives the workers a last step, and returns that and what they all end with."""
        (self.folder / "stop").touch()
        outcome = self.result()
        steps = int((self.folder / "last").read_text())
        (self.folder / "last").unlink()
        return steps, outcome

    def result(self):
        (line,) = {re.search(r"result: (.*)", worker.succeeds())[1] for worker in self.workers}
        return line

    def destroy(self, place):
        self.servers[place].kill()
        shutil.rmtree(self.servers[place].folder)

    def revive(self, place, *flags):
        old = self.servers[place]
        self.servers[place] = self.host.server(*flags, listen=old.address, folder=old.folder)
        self._all_servers.append(self.servers[place])

    def logged(self, pattern):
        return re.findall(pattern, "".join(server.output for server in self._all_servers))

    def is_whole(self, without=()):
        """Whether the latest run is on all servers but those, and has all its copies."""
        runs = [
            (int(found[1]), found[2], server.output[found.end() :])
            for server in self._all_servers
            for found in re.finditer(TERM, server.output)
        ]
        _, absent, since = max(runs, default=(0, "", ""))
        expected = [self.servers[place].address for place in without]
        return re.findall(r"127[^,]*", absent) == expected and bool(re.search(WHOLE, since))

    def step(self):
        tails = "".join(worker.output[-1000:] for worker in self.workers)
        return max(map(int, re.findall(r"began (\d+) \d+\n", tails)), default=-1)

    def wait_until(self, condition, what):
        """No worker may exit meanwhile."""

        def is_there():
            for worker in self.workers:
                assert worker.running(), f"exit code {worker.wait()}: {worker.output[-3000:]}"
            return condition()

        wait_until(is_there, what)

    def wait_for_progress(self, steps=3):
        goal = self.step() + steps
        self.wait_until(lambda: self.step() >= goal, f"step {goal}")

    def wait_until_whole(self, without=()):
        self.wait_for_progress(1)
        self.wait_until(lambda: self.is_whole(without), "all copies")
        self.wait_for_progress()

    def move_command(self, old, new):
        return "jobs", "move", "job", "--servers", self.addresses(old), "--to", self.addresses(new)

    def move(self, old, new, *flags, code=0):
        return tool(*self.move_command(old, new), *flags, program="shardstep", code=code)

    def parts(self, place):
        """The (serial, shard, shards) of each part in that server's folder."""
        names = (path.name for path in self.servers[place].folder.glob("jobs/*/*.sst"))
        return {
            tuple(map(int, re.match(r"(\d+).*shard-(\d+)-of-(\d+)", n).groups())) for n in names
        }
