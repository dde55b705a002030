"""One server, job after job: what it holds when it is idle does not grow."""

import os
import re
from dataclasses import dataclass

from tests.processes import BIN, wait_until

MIB = 1 << 20
MODES = ("fixed", "elastic", "async")


@dataclass
class Holdings:
    resident: int
    mapped: int
    threads: int
    files: int


def holdings(server):
    counts = (len(os.listdir(f"/proc/{server.pid}/{folder}")) for folder in ("task", "fd"))
    return Holdings(server.memory("VmRSS"), server.memory("VmData"), *counts)


def serve(host, server, files, name, jobs, workers):
    """Runs the jobs, and returns what the server holds once it has no more than `files` open."""
    flags = ("--job", name, "--jobs", jobs, "--workers", workers, "--modes", *MODES)
    output = host.start(BIN / "light-worker", "--servers", server.address, *flags).succeeds(500)
    assert output.count("has the right weights") == jobs
    wait_until(lambda: len(re.findall(rf'"{name}-\d+": closed', server.output)) >= jobs, "the end")
    wait_until(lambda: holdings(server).files <= files, "the server to close its connections")
    return holdings(server)


def check_flat(host, jobs, workers, warm_up, slack):
    server = host.server("--threads", 2)
    files = holdings(server).files
    warm = serve(host, server, files, "warm", warm_up, workers)
    after = serve(host, server, files, "more", jobs - warm_up, workers)
    print(f"after {warm_up} jobs of {workers} workers: {warm}\nafter {jobs}: {after}")
    print(f"the peak was {server.memory('VmHWM') / MIB:.1f} MiB")
    assert after.resident <= warm.resident + slack
    # A job's checkpoints and its rows have a thread each, while the last job's are finishing.
    assert after.threads <= warm.threads + 2
    assert after.mapped <= warm.mapped + slack + 2 * 8 * MIB


def test_500_jobs_in_a_row(host):
    check_flat(host, jobs=500, workers=2, warm_up=50, slack=MIB)


def test_64_workers_at_once(host):
    check_flat(host, jobs=12, workers=64, warm_up=6, slack=4 * MIB)
