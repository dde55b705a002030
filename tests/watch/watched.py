"""Servers with their HTTP port open, and jobs to look at through it."""

import http.client
import json
import re
from typing import NamedTuple

from tests.processes import BIN, PATIENCE, wait_until

TOKEN = "a-token-with-%41-and-+-in-it"
HOSTILE_NAME = '<img src=x onerror="window.broken=1"> \x1b[2J \\n\n} é'


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    text: str


def start_server(host, *flags, **keywords):
    server = host.server("--http", "127.0.0.1:0", *flags, **keywords)
    server.http = server.expect(r"http on (\S+)\n")[1]
    return server


def start_worker(host, images, servers, job, *flags, steps=10**9, **variables):
    return host.start(
        *(BIN / "shardstep-worker", "--model", "mlp", "--data", images, "--batch-size", 8),
        *("--steps", steps, "--log-every", 10**9, *flags),
        SHARDSTEP_SERVERS=",".join(server.address for server in servers),
        SHARDSTEP_JOB=job,
        SHARDSTEP_TIMEOUT=600,
        **variables,
    )


def fetch(server, route, token=None, method="GET", **headers):
    if token is not None:
        headers["Authorization"] = f"Bearer {token}"
    connection = http.client.HTTPConnection(server.http, timeout=PATIENCE)
    try:
        connection.request(method, route, headers=headers)
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read().decode())
    finally:
        connection.close()


def job_when(server, name, condition, token=None):
    """The job's entry in /status, once it meets the condition."""

    def look():
        jobs = json.loads(fetch(server, "/status", token).text)["jobs"]
        return next((job for job in jobs if job["name"] == name and condition(job)), None)

    return wait_until(look, f"job {name!r} to be as the test needs it")


def is_timed(job):
    """Whether the job trains, and every worker has told of its times."""
    workers = job.get("workers", [])
    timed = all(worker["compute_seconds"] > 0 and worker["wait_seconds"] > 0 for worker in workers)
    return workers and timed and job["step"] > 0


def metrics(server):
    """Each sample's value, by its name and labels as they are printed."""
    lines = [line for line in fetch(server, "/metrics").text.split("\n")[:-1] if line[0] != "#"]
    samples = dict(re.fullmatch(r"(\w+(?:\{.*\})?) (\S+)", line).groups() for line in lines)
    assert len(samples) == len(lines), "a series is there twice"
    return {series: float(value) for series, value in samples.items()}
