"""What the status, the metrics and `shardstep jobs` say of a job with replicas."""

import signal

import pytest

from tests.processes import ROOT, tool, wait_until
from tests.watch.replicated import Replicated
from tests.watch.watched import job_when, metrics, start_server, start_worker

BAD_DATA, UNAVAILABLE = 65, 69


@pytest.fixture
def cluster(host, images):
    return Replicated(host, images)


def gauges(server, *names):
    samples = metrics(server)
    return [samples.get(f'shardstep_job_{name}{{job_name="job"}}') for name in names]


def jobs(*words, code=0):
    return tool("jobs", *words, program="shardstep", code=code)


def folders(servers):
    return [word for server in servers for word in ("--data-dir", server.folder)]


def test_each_server_is_shown_with_its_shards(cluster):
    (job,) = cluster.command("status", "--json")["jobs"]
    assert (job["replicas"], job["shards_seen"], job["backups"]) == (2, [0, 1, 2], [0, 1, 2])
    assert [role["serves"] for role in job["roles"]] == [[0], [1], [2]]
    text = cluster.command("status")
    assert "copies:     2 of each shard\n" in text and "without:" not in text
    for server, role in zip(cluster.servers, job["roles"], strict=True):
        duties = f"serves {role['serves'][0]}; backs up {role['backups'][0]}"
        assert f"{server.address} {'coordinates; ' * role['coordinator']}{duties}\n" in text
        assert gauges(server, "replicas", "served_shards", "backup_shards") == [2, 1, 1]

    names = set(job) | set(job["copies"]) | set(job["roles"][0])
    manual = (ROOT / "docs" / "reference" / "monitoring.md").read_text()
    assert [name for name in names if f"`{name}`" not in manual] == []


def test_a_run_without_its_first_server_is_shown_by_the_new_coordinator(cluster):
    lost = cluster.servers[0]
    lost.kill()
    coordinator, _ = cluster.settle()
    text = cluster.command("status", code=UNAVAILABLE)
    assert 'job "job": sync, running' in text and f"without:    {lost.address}\n" in text
    assert f"{coordinator.address} coordinates" in text and "of 3 shards" not in text
    assert gauges(coordinator, "absent_servers", "missing_copies", "electing") == [1, 0, 0]
    (other,) = (server for server in cluster.servers[1:] if server is not coordinator)
    alone = tool("status", "--servers", other.address, program="shardstep")
    assert "only its coordinator knows" in alone
    assert gauges(other, "step", "missing_copies") == [None, None]


def test_copies_that_cannot_be_made_are_counted_and_explained(host, images):
    servers = [start_server(host) for _ in range(3)]
    start_worker(host, images, servers, "job", SHARDSTEP_REPLICAS=3)
    job_when(servers[0], "job", lambda job: job.get("step") and job["copies"]["missing"] == 0)
    servers[2].kill()

    def short():
        listed = ",".join(server.address for server in servers)
        report = tool("status", "--servers", listed, program="shardstep", code=UNAVAILABLE)
        return "3 of each shard wanted, 3 MISSING, 0 being rebuilt" in report and report

    assert f"rebuilt: server {servers[2].address} " in wait_until(short, "the shortfall")
    counts = [gauges(server, "missing_copies", "rebuilding_copies") for server in servers[:2]]
    assert [3, 0] in counts


def test_a_stalled_election_says_what_it_needs(host, images):
    servers = [start_server(host) for _ in range(3)]
    servers[2].kill()
    start_worker(host, images, servers, "job", SHARDSTEP_REPLICAS=2)
    why = "it needs all its servers for its first run, and most of them after that"
    why += f", and server {servers[2].address}"
    job_when(servers[0], "job", lambda job: why in (job["election"] or ""))
    listed = ",".join(server.address for server in servers)
    text = tool("status", "--servers", listed, program="shardstep", code=UNAVAILABLE)
    assert f"electing a coordinator\n  election:   {why}" in text
    assert gauges(servers[0], "electing", "step") == [1, None]


def test_a_job_without_a_majority_is_shown_as_parked_and_cannot_be_stopped(cluster):
    for server in cluster.servers[:2]:
        server.signal(signal.SIGSTOP)  # So that no run begins between the two deaths.
    for server in cluster.servers[:2]:
        server.kill()
    last, _ = cluster.view(lambda job: len(job["parked"]) == 2 and not job["election"])
    text = cluster.command("status", code=UNAVAILABLE)
    assert "parked until its next run\n  waiting:    for a worker that can reach 2 of its 3" in text
    assert f"{last.address} has parked " in text
    assert gauges(last, "parked_shards", "step") == [2, None]
    for command in ("list",), ("stop", "job"):
        assert "no server at" in cluster.command("jobs", *command, code=UNAVAILABLE)
    refusal = jobs("stop", "job", "--servers", last.address, code=UNAVAILABLE)
    assert "has no coordinator that could save it: its shards are parked" in refusal


def test_a_job_is_listed_and_stopped_without_a_minority(cluster):
    lost = cluster.servers[0]
    lost.kill()
    assert f"warning: no server at {lost.address}" in cluster.command("jobs", "list")
    step = cluster.stop()
    (job,) = cluster.command("jobs", "list", "--json")
    assert (job["step"], job["replicas"]) == (step, 2)
    assert "no server at" in cluster.command("jobs", "stop", "other", code=UNAVAILABLE)


def test_a_job_without_replicas_still_needs_every_server(cluster, host, images):
    start_worker(host, images, cluster.servers, "plain", steps=1).succeeds()
    cluster.servers[2].kill()
    text = cluster.command("jobs", "list", code=UNAVAILABLE)
    assert 'without replicas are left out: "plain"' in text and "  job\n" in text
    assert "no server at" in cluster.command("jobs", "stop", "plain", code=UNAVAILABLE)


def test_the_copies_that_an_idle_job_lacks_are_counted(cluster):
    step = cluster.stop()

    def missing(*source):
        (job,) = jobs("list", *source, "--json")
        return job.get("missing_copies")

    servers = ("--servers", cluster.addresses())
    wait_until(lambda: missing(*servers) == 0, "the job to be idle")
    assert "lacks" not in jobs("list", *servers)
    next(cluster.servers[1].folder.glob(f"jobs/*/*-step-{step}.shard-1-*")).unlink()
    assert missing(*servers) == missing(*folders(cluster.servers)) == 1
    cluster.servers[1].kill()
    assert "lacks 2 of its 6 copies" in jobs("list", *servers)


@pytest.mark.parametrize("offline", [False, True], ids=["servers", "folders"])
def test_deleting_needs_every_server_or_force(cluster, offline):
    cluster.stop()
    for server in cluster.servers if offline else []:
        server.kill()

    def source(*places):
        chosen = [cluster.servers[place] for place in places]
        return folders(chosen) if offline else ("--servers", cluster.addresses(*places))

    refusal = jobs("delete", "job", *source(0, 1), code=BAD_DATA)
    assert "replicas on 3 servers, and is on only 2" in refusal
    assert all(list(server.folder.glob("jobs/*/*.sst")) for server in cluster.servers)
    jobs("delete", "job", *(source(0, 1, 2) if offline else (*source(0, 1), "--force")))
    left = [bool(list(server.folder.glob("jobs/*"))) for server in cluster.servers]
    assert left == [False, False, not offline]


def test_a_job_that_has_moved_is_listed_with_its_servers_until_it_is_deleted(cluster, host):
    cluster.stop()
    new = host.cluster(2)
    cluster.command("jobs", "move", "job", "--to", new)
    for source in ("--servers", cluster.addresses()), folders(cluster.servers):
        (job,) = jobs("list", *source, "--json")
        assert (job["state"], job["moved_to"]) == ("moved", new)
        assert f"it has moved to {new}\n" in jobs("list", *source)
    assert f"has moved to {new}" in cluster.command("jobs", "stop", "job", code=BAD_DATA)

    cluster.servers[2].kill()
    jobs("delete", "job", *folders(cluster.servers[2:]))
    jobs("delete", "job", "--servers", cluster.addresses(0, 1))
    assert jobs("list", *folders(cluster.servers), "--json") == []
    (job,) = jobs("list", "--servers", new, "--json")
    assert (job["state"], job["missing_copies"]) == ("idle", 0)


def test_a_server_that_was_away_does_not_make_the_checkpoints_look_broken(cluster, tmp_path):
    cluster.servers[0].kill()
    coordinator, job = cluster.settle()
    for _ in range(3):
        before = job["checkpoint"]
        coordinator.signal(signal.SIGUSR1)
        job = job_when(coordinator, "job", lambda job, old=before: job["checkpoint"] != old)
    step = cluster.stop()
    stored = [server.folder for server in cluster.servers]
    assert tool("verify", *stored, "--json")["checkpoints"][0]["step"] == step
    (listed,) = tool("list", *stored, "--json")["jobs"]
    assert {each["status"] for each in listed["checkpoints"]} == {"complete", "partly pruned"}

    cluster.restart(0)
    file = tmp_path / "model"
    assert tool("export", "--servers", cluster.addresses(), "--out", file, "--json")["step"] == step
    assert tool("diff", *stored[1:], file, "--json")["same"]


def test_an_export_goes_on_without_one_server_of_three_and_not_without_two(cluster, tmp_path):
    step = cluster.stop()
    whole, short = tmp_path / "whole", tmp_path / "short"
    export = ("export", "--servers", cluster.addresses(), "--out")
    tool(*export, whole)
    cluster.servers[0].kill()
    assert tool(*export, short, "--json")["step"] == step
    assert short.read_bytes() == whole.read_bytes()
    cluster.servers[1].kill()
    assert f"no server at {cluster.servers[0].address}" in tool(*export, short, code=69)


def test_servers_and_folders_count_the_same_kept_checkpoints(cluster):
    coordinator, job = cluster.settle()
    for _ in range(3):
        before = job["checkpoint"]
        coordinator.signal(signal.SIGUSR1)
        job = job_when(coordinator, "job", lambda job, old=before: job["checkpoint"] != old)
    cluster.stop()
    for source in ("--servers", cluster.addresses()), folders(cluster.servers):
        (job,) = jobs("list", *source, "--json")
        assert job["checkpoints"] == 3
