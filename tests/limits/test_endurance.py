"""One server, job after job: what it holds when it is idle does not grow."""

import os
import re
import time
from dataclasses import dataclass

from tests.processes import BIN, wait_until

MIB = 1 << 20
MODES = ("fixed", "elastic", "async")


@dataclass(frozen=True)
class Holdings:
    resident: int
    mapped: int
    threads: int
    files: int


def holdings(server):
    counts = (len(os.listdir(f"/proc/{server.pid}/{folder}")) for folder in ("task", "fd"))
    return Holdings(server.memory("VmRSS"), server.memory("VmData"), *counts)


def at_rest(server):
    """What it holds once that stands still for longer than it waits before returning memory."""
    since = {}

    def stands_still():
        now = holdings(server)
        return time.monotonic() - since.setdefault(now, time.monotonic()) > 0.5 and now

    return wait_until(stands_still, "the server to come to rest")


def serve(host, server, files, name, jobs, workers):
    """Runs the jobs, and returns what the server holds once it has no more than `files` open."""
    flags = ("--job", name, "--jobs", jobs, "--workers", workers, "--modes", *MODES)
    output = host.start(BIN / "light-worker", "--servers", server.address, *flags).succeeds(500)
    assert output.count("has the right weights") == jobs
    wait_until(lambda: len(re.findall(rf'"{name}-\d+": closed', server.output)) >= jobs, "the end")
    wait_until(lambda: holdings(server).files <= files, "the server to close its connections")
    return at_rest(server)


def check_flat(host, jobs, workers, warm_up, slack):
    server = host.server("--threads", 2)
    files = holdings(server).files
    warm = serve(host, server, files, "warm", warm_up, workers)
    after = serve(host, server, files, "more", jobs - warm_up, workers)
    print(f"after {warm_up} jobs of {workers} workers: {warm}\nafter {jobs}: {after}")
    print(f"the peak was {server.memory('VmHWM') / MIB:.1f} MiB")
    wait_until(lambda: holdings(server).resident <= warm.resident + slack, "the memory to return")
    # A job's checkpoints and its rows have a thread each, while the last job's are finishing.
    assert after.threads <= warm.threads + 2
    assert after.mapped <= warm.mapped + slack + 2 * 8 * MIB


def test_500_jobs_in_a_row(host):
    check_flat(host, jobs=500, workers=2, warm_up=50, slack=MIB)


def test_64_workers_at_once(host):
    check_flat(host, jobs=12, workers=64, warm_up=6, slack=4 * MIB)


def test_the_memory_of_closed_connections_goes_back_to_the_system(host):
    server = host.server("--threads", 2)
    files, fresh = holdings(server).files, server.memory("RssAnon")
    serve(host, server, files, "crowd", 6, 64)
    print(f"it began with {fresh / MIB:.1f} MiB, and has {server.memory('RssAnon') / MIB:.1f}")
    wait_until(lambda: server.memory("RssAnon") <= fresh + 3 * MIB, "the memory to return")
