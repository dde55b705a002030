"""A job with two replicas, on servers with their HTTP port open."""

import json
import re

from tests.processes import reserved_port, tool, wait_until
from tests.watch.watched import fetch, start_server, start_worker


class Replicated:
    """The job "job" has trained, and has all its copies."""

    def __init__(self, host, images, size=3):
        self._host = host
        ports = [host.enter_context(reserved_port()) for _ in range(size)]
        self.servers = [start_server(host, listen=f"127.0.0.1:{port}") for port in ports]
        self.worker = start_worker(host, images, self.servers, "job", SHARDSTEP_REPLICAS=2)
        self.settle()

    def addresses(self, *places):
        return ",".join(self.servers[i].address for i in places or range(len(self.servers)))

    def command(self, *words, code=0):
        return tool(*words, "--servers", self.addresses(), program="shardstep", code=code)

    def view(self, condition):
        """The first server whose entry of the job meets the condition, and that entry."""

        def look():
            assert self.worker.running(), self.worker.output
            for server in self.servers:
                jobs = json.loads(fetch(server, "/status").text)["jobs"] if server.running() else []
                for job in jobs:
                    if job["name"] == "job" and condition(job):
                        return server, job
            return None

        return wait_until(look, "the job to be as the test needs it")

    def settle(self):
        """Until it steps with all its copies, on the servers that run. Returns as view()."""
        absent = [server.address for server in self.servers if not server.running()]

        def is_settled(job):
            copies = job.get("copies")
            steps = copies and job["state"] == "running" and job["steps_per_second"] > 0
            return steps and copies["missing"] == 0 and copies["absent_servers"] == absent

        return self.view(is_settled)

    def stop(self):
        """Returns the step at which the job is saved."""
        step = int(re.search(r"has stopped.* step (\d+)", self.command("jobs", "stop", "job"))[1])
        self.worker.fails(79)
        return step

    def restart(self, place):
        old = self.servers[place]
        self.servers[place] = start_server(self._host, listen=old.address, folder=old.folder)
