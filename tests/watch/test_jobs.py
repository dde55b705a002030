"""One cluster with two jobs, seen through each of the reports."""

import itertools
import json
import re
import signal
import time
from types import SimpleNamespace

import pytest

from tests.processes import BIN, ROOT, Host, tool, wait_until
from tests.watch.watched import (
    HOSTILE_NAME,
    fetch,
    is_timed,
    job_when,
    metrics,
    start_server,
    start_worker,
)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, images):
    """Each server is the first of one job. Both jobs have trained, and stand still."""
    with Host(tmp_path_factory.mktemp("watch")) as host:
        first, second = start_server(host), start_server(host)
        ranks = [
            start_worker(host, images, [first, second], "fixed", RANK=rank, WORLD_SIZE=2)
            for rank in range(2)
        ]
        hogs = [
            start_worker(host, images, [second, first], HOSTILE_NAME, "--mode", "async")
            for _ in range(2)
        ]
        job_when(first, "fixed", lambda job: is_timed(job) and job["steps_per_second"] > 0)
        job_when(second, HOSTILE_NAME, lambda job: is_timed(job) and len(job["staleness"]) > 1)
        first.signal(signal.SIGUSR1)
        job_when(first, "fixed", lambda job: job["checkpoint"])
        for worker in (ranks[1], *hogs):
            worker.signal(signal.SIGSTOP)
        job_when(
            first,
            "fixed",
            lambda job: job["seconds_since_step"] > 1 and job["workers"][0]["waiting"],
        )
        job_when(second, HOSTILE_NAME, lambda job: job["seconds_since_step"] > 1)
        yield SimpleNamespace(first=first, second=second, ranks=ranks)


def status(cluster, *flags):
    servers = f"{cluster.second.address},{cluster.first.address}"
    return tool("status", "--servers", servers, *flags, program="shardstep")


def entry(server, name):
    return job_when(server, name, lambda job: True)


def test_the_rank_that_holds_up_the_step_is_named(cluster):
    job = entry(cluster.first, "fixed")
    assert "rank 1" in job["waiting_for"] and "rank 0" not in job["waiting_for"]
    assert (job["mode"], job["state"], job["slots"], job["shards"]) == ("sync", "running", 2, 2)
    for worker, process in zip(job["workers"], cluster.ranks, strict=True):
        assert worker["process"].endswith(f":{process.pid}")
    assert re.search(r'job "fixed": sync, running\n  waiting: .*rank 1', status(cluster))


def test_the_command_joins_the_views_of_the_servers(cluster):
    views = [entry(server, "fixed") for server in (cluster.first, cluster.second)]
    assert [view["shards_seen"] for view in views] == [[0], [1]]
    assert [view["coordinator_seen"] for view in views] == [True, False]
    jobs = status(cluster, "--json")["jobs"]
    assert sorted(job["name"] for job in jobs) == [HOSTILE_NAME, "fixed"]
    assert all(job["shards_seen"] == [0, 1] and len(job["workers"]) == 2 for job in jobs)
    job = next(job for job in jobs if job["name"] == "fixed")
    assert job["step"] == views[0]["step"]
    for field in ("received_bytes", "sent_bytes", "reserved_bytes"):
        assert job[field] == views[0][field] + views[1][field] > views[0][field] > 0


def test_one_later_server_says_what_it_does_not_know(cluster):
    text = tool("status", "--servers", cluster.second.address, program="shardstep")
    assert re.search(r'job "fixed": sync, only its first server.*\n(.*\n)?.*1 of 2 shards', text)


def test_the_last_checkpoint_is_the_one_on_disk(cluster):
    checkpoint = entry(cluster.first, "fixed")["checkpoint"]
    stored = tool("jobs", "list", "--servers", cluster.first.address, "--json", program="shardstep")
    assert checkpoint["step"] == next(job["step"] for job in stored if job["name"] == "fixed")
    assert 0 < time.time() - checkpoint["time_ms"] / 1000 < 600
    assert f"checkpoint: step {checkpoint['step']}, at " in status(cluster)
    samples = metrics(cluster.first)
    assert samples['shardstep_job_checkpoint_step{job_name="fixed"}'] == checkpoint["step"]
    saved = samples['shardstep_job_checkpoint_timestamp_seconds{job_name="fixed"}']
    assert saved == checkpoint["time_ms"] / 1000


def test_staleness_counts_every_push(cluster):
    job = entry(cluster.second, HOSTILE_NAME)
    counts = {entry["staleness"]: entry["pushes"] for entry in job["staleness"]}
    assert sum(counts.values()) == job["step"]
    assert f"most {max(counts)}, over {job['step']} pushes" in status(cluster)
    buckets = {
        float(found[1]): value
        for series, value in metrics(cluster.second).items()
        if (found := re.fullmatch(r'shardstep_job_staleness_bucket.*le="(.*)"\}', series))
    }
    assert buckets[float("inf")] == job["step"]
    for bound, value in buckets.items():
        assert value == sum(pushes for staleness, pushes in counts.items() if staleness <= bound)


def test_metrics_agree_with_the_status(cluster):
    job, samples = entry(cluster.first, "fixed"), metrics(cluster.first)
    assert samples["shardstep_jobs"] == 2
    assert samples['shardstep_job_step{job_name="fixed"}'] == job["step"]
    assert samples['shardstep_job_received_bytes_total{job_name="fixed"}'] == job["received_bytes"]
    labels = '{job_name="fixed",rank="1",seat="1"}'
    for kind in ("compute", "wait"):
        seconds = samples[f"shardstep_worker_{kind}_seconds_total{labels}"]
        assert seconds == job["workers"][1][f"{kind}_seconds"]
    resident = cluster.first.memory("VmRSS")
    assert samples["process_resident_memory_bytes"] == pytest.approx(resident, rel=0.2)


def test_the_manual_has_every_metric_and_field(cluster):
    manual = (ROOT / "docs" / "reference" / "monitoring.md").read_text()
    text = fetch(cluster.first, "/metrics").text + fetch(cluster.second, "/metrics").text
    names = set(re.findall(r"# TYPE (?:shardstep_)?(\w+)", text))
    for server in (cluster.first, cluster.second):
        json.loads(fetch(server, "/status").text, object_hook=names.update)
    assert {"job_staleness", "silent_seconds"} <= names
    assert [name for name in names if f"`{name}`" not in manual] == []


def test_a_hostile_name_stays_a_name(cluster):
    assert entry(cluster.second, HOSTILE_NAME)["mode"] == "async"
    label = r'job_name="<img src=x onerror=\"window.broken=1\"> \\x1b[2J \\\\n\\x0a} é"'
    assert metrics(cluster.second)[f"shardstep_job_workers{{{label}}}"] == 2
    text = status(cluster)
    assert r'job "<img src=x onerror="window.broken=1"> \x1b[2J \n\x0a} é": async' in text
    for output in (text, *(fetch(cluster.second, r).text for r in ("/status", "/timeline"))):
        assert "\x1b" not in output


def test_the_timeline_has_a_process_for_each_job_and_a_track_for_each_worker(cluster, tmp_path):
    status(cluster, "--timeline", tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    jobs = {e["args"]["name"]: e["pid"] for e in events if e["name"] == "process_name"}
    assert set(jobs) == {"fixed", HOSTILE_NAME} and len(set(jobs.values())) == 2
    tracks = {}
    for track in (e for e in events if e["name"] == "thread_name"):
        slices = [e for e in events if e["ph"] == "X" and e["tid"] == track["tid"]]
        assert {e["pid"] for e in slices} == {track["pid"]}
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(slices))
        assert sum(e["dur"] for e in slices) > 0
        if track["pid"] == jobs["fixed"]:
            tracks[track["args"]["name"].split(" (")[0]] = slices
    assert {name: {e["name"] for e in slices} for name, slices in tracks.items()} == {
        "steps": {"step"},
        "checkpoints": {"checkpoint"},
        "rank 0": {"compute", "wait"},
        "rank 1": {"compute", "wait"},
    }
    steps = [e["args"]["step"] for e in tracks["steps"]]
    assert steps == list(range(steps[0], steps[-1] + 1))
    assert entry(cluster.first, "fixed")["step"] - steps[-1] in (0, 1)


def test_a_watch_shows_the_rate_of_a_job_that_goes_on(cluster, host):
    watch = host.start(
        *(BIN / "shardstep", "status", "--watch", "--interval", 0.1),
        SHARDSTEP_SERVERS=cluster.first.address,
    )
    watch.expect(r'job "fixed".*\n.*\n.*\n  bytes: +received [\d.]+ \w+ \(0 B/s\)')
    step = entry(cluster.first, "fixed")["step"]
    cluster.ranks[1].signal(signal.SIGCONT)
    try:
        watch.expect(r"received [\d.]+ \w+ \([\d.]+ [KMG]iB/s\)")
        wait_until(lambda: entry(cluster.first, "fixed")["step"] > step, "a step")
    finally:
        cluster.ranks[1].signal(signal.SIGSTOP)
        job_when(cluster.first, "fixed", lambda job: job["seconds_since_step"] > 1)
