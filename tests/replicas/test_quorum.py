"""Who may go on, and with which data."""

import shutil
import signal

import pytest

from tests.checkpoints.first_release_jobs import LAST_STEP, SAVED_STEP, run
from tests.checkpoints.test_first_release import FIXTURE, TRACES
from tests.processes import tool
from tests.replicas.cluster import Cluster


@pytest.mark.parametrize(("kind", "place"), [("fixed", 0), ("elastic", 0), ("tables", 2)])
def test_a_server_that_wakes_with_old_data_is_fenced_and_catches_up(
    cluster, undisturbed, kind, place
):
    cluster.launch(kind, timeout=4)
    cluster.wait_until_whole()
    cluster.servers[place].signal(signal.SIGSTOP)
    cluster.wait_until_whole(without=[place])
    cluster.servers[place].signal(signal.SIGCONT)
    cluster.wait_until_whole()
    cluster.destroy(1)  # So that the job now rests on what the sleeper has caught up with.
    cluster.wait_until_whole(without=[1])
    steps, outcome = cluster.finish()
    assert outcome == undisturbed(kind, steps)


def test_servers_can_be_restarted_one_by_one(cluster, undisturbed):
    cluster.launch("on-workers")
    for place in range(3):
        cluster.wait_until_whole()
        cluster.servers[place].signal(signal.SIGTERM)
        cluster.servers[place].succeeds()
        cluster.wait_until_whole(without=[place])
        cluster.revive(place)
    steps, outcome = cluster.finish()
    assert outcome == undisturbed("on-workers", steps)


def test_one_server_of_three_never_goes_on(cluster):
    workers = cluster.launch("fixed", timeout=3, replicas=3)
    cluster.wait_until_whole()
    for place in (1, 2):
        cluster.servers[place].kill()
    for worker in workers:
        worker.fails(75, "has not gone on from step", "finds no server at")


def test_an_empty_server_has_no_vote(cluster, undisturbed):
    """With one that has old data it would make a majority that knows nothing of the last steps."""
    cluster.launch("fixed", last=5, replicas=3)
    cluster.result()
    cluster.servers[0].kill()
    cluster.launch("fixed", last=10, replicas=3)
    cluster.result()
    cluster.destroy(1)
    cluster.servers[2].kill()
    for place in (0, 1):
        cluster.revive(place)
    for worker in cluster.launch("fixed", last=15, replicas=3, timeout=2):
        worker.fails(69, "needs 2 of its 3 servers with their data, and has 1")

    cluster.revive(2)
    workers = cluster.launch("fixed", last=15, replicas=3)
    assert cluster.result() == undisturbed("fixed", 15)
    assert "resumes from the checkpoint of step 10" in workers[0].output


def test_two_servers_wait_for_each_other_and_lose_nothing(host, tmp_path, undisturbed):
    cluster = Cluster(host, tmp_path, size=2)
    workers = cluster.launch("fixed", timeout=20)
    for place in range(2):
        cluster.wait_until_whole()
        cluster.destroy(place)
        cluster.wait_until(
            lambda n=place: all(w.output.count("reconnects to the job") > n for w in workers),
            "both",
        )
        terms = len(cluster.logged("coordinating term"))
        assert not cluster.logged("without")
        cluster.revive(place)
        cluster.wait_until(lambda n=terms: len(cluster.logged("coordinating term")) > n, "a run")
    steps, outcome = cluster.finish()
    assert outcome == undisturbed("fixed", steps)


def test_a_host_that_takes_a_worker_with_it_costs_no_step(cluster, undisturbed):
    workers = cluster.launch("fixed")
    cluster.wait_until_whole()
    cluster.wait_for_progress(10)
    workers[0].signal(signal.SIGSTOP)
    reached = cluster.step()
    cluster.destroy(0)
    for worker in workers:
        worker.kill()
    workers = cluster.launch("fixed", last=reached + 10)
    assert cluster.result() == undisturbed("fixed", reached + 10)
    # The last step's registered state was to come with the next.
    assert int(workers[0].expect(r"resumes from the checkpoint of step (\d+)")[1]) >= reached - 2


def test_a_damaged_part_is_read_from_its_other_copy(cluster, undisturbed):
    cluster.launch("tables", last=6)
    cluster.result()
    newest = max(cluster.servers[1].folder.glob("jobs/*/*shard-1-of-3.sst"))
    data = bytearray(newest.read_bytes())
    data[len(data) // 2] ^= 1
    newest.write_bytes(data)
    workers = cluster.launch("tables", last=12)
    assert cluster.result() == undisturbed("tables", 12)
    assert "resumes from the checkpoint of step 6" in workers[0].output
    assert cluster.logged("is damaged in shard 1.*Another server has a copy")


def test_every_kept_checkpoint_is_copied_to_an_empty_server(cluster):
    cluster.launch("fixed", last=6, checkpoint_every=2)
    cluster.result()
    cluster.destroy(2)
    cluster.revive(2)
    cluster.launch("fixed", checkpoint_keep=10)
    cluster.wait_until_whole()
    names = {path.name.partition("-")[2] for path in cluster.servers[2].folder.glob("jobs/*/*")}
    for step in (2, 4, 6):
        assert {f"step-{step}.of-3.done", f"step-{step}.shard-2-of-3.sst"} <= names
    cluster.finish()


@pytest.mark.parametrize("job", ["elastic", "table"])
def test_a_job_of_format_1_gains_replicas(host, tmp_path, monkeypatch, job):
    copy = shutil.copytree(FIXTURE, tmp_path / "copy")
    cluster = Cluster(host, tmp_path, size=2, folders=sorted(copy.glob("server-*")))
    monkeypatch.setenv("SHARDSTEP_REPLICAS", "2")
    first, _, _, trace = run(job, cluster.addresses().split(","), LAST_STEP, 1, "must")
    assert (first, trace) == (SAVED_STEP, TRACES[job][0])
    for server in cluster.servers:
        assert f"at step {LAST_STEP}: ok" in tool("verify", server.folder, "--job", job)


def test_a_wrong_list_does_not_bind_a_job_that_has_no_replicas_yet(cluster, undisturbed):
    cluster.launch("fixed", last=2, places=[0, 1], replicas=1)
    cluster.result()
    for worker in cluster.launch("fixed", last=4):
        worker.fails(78, "is in 2 shards, and the server list has 3")
    cluster.launch("fixed", last=4, places=[0, 1], replicas=1)
    assert cluster.result() == undisturbed("fixed", 4)


def test_a_server_that_returns_without_room_does_not_end_the_job(cluster, undisturbed):
    cluster.launch("fixed")
    cluster.wait_until_whole()
    cluster.destroy(2)
    cluster.wait_until_whole(without=[2])
    cluster.revive(2, "--memory", "4KiB")
    cluster.wait_until(lambda: cluster.logged("has no room for it.*--memory"), "its refusal")
    cluster.wait_until_whole(without=[2])
    steps, outcome = cluster.finish()
    assert outcome == undisturbed("fixed", steps)


def test_a_damaged_record_costs_only_that_servers_vote(cluster, undisturbed):
    cluster.launch("fixed", last=2)
    cluster.result()
    cluster.servers[0].kill()
    (record,) = cluster.servers[0].folder.glob("jobs/*/servers.json")
    record.write_text(record.read_text()[:40])
    cluster.revive(0)
    assert 'servers.json" is damaged' in cluster.servers[0].output
    cluster.launch("fixed", last=4)
    assert cluster.result() == undisturbed("fixed", 4)


def test_mistakes_are_named(cluster):
    for worker in cluster.launch("fixed", last=2, replicas=4):
        worker.fails(64, "replicas is 4, and the server list has 3")
    cluster.launch("fixed", last=2)
    cluster.result()
    for worker in cluster.launch("fixed", last=4, replicas=1):
        worker.fails(78, "is stored with replicas=2, and this worker has 1")
    for worker in cluster.launch("fixed", last=4, places=[1, 0, 2]):
        worker.fails(78, "List them all in that order")
    cluster.servers[2].kill()
    for worker in cluster.launch("fixed", last=2, job="new", timeout=2):
        worker.fails(69, "needs all its servers for its first run", cluster.servers[2].address)
