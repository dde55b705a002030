"""Servers that stay away, stop in good order, or come back changed."""

import re
import shutil
import signal
import subprocess

import pytest

from shardstep._optimizer_state import StateBridge
from tests.elastic import script
from tests.elastic.cluster import result
from tests.processes import BIN, reserved_port, wait_until

BAD_DATA, RUN_AGAIN = 65, 75
NAME = "shard.test"
PRIVATE_MOUNTS = ["unshare", "--map-root-user", "--mount"]


def test_workers_exit_with_75_if_a_server_stays_away(cluster):
    worker = cluster.start_endless(timeout=2)
    cluster.wait_for_progress([worker])
    cluster.servers[1].kill()
    worker.fails(RUN_AGAIN, cluster.servers[1].address)


@pytest.mark.parametrize("shard", [0, 1])
def test_a_server_that_is_stopped_in_good_order_costs_no_whole_step(cluster, alone, shard):
    workers = [cluster.start_endless(variant="table") for _ in range(2)]
    for worker in workers:
        worker.expect(r"began \d\d")
    reached = cluster.furthest_step()
    cluster.servers[shard].signal(signal.SIGTERM)
    cluster.servers[shard].succeeds()
    cluster.restart_server(shard)
    assert int(cluster.servers[0].expect(r"resumed at step (\d+):")[1]) >= reached - 1
    steps, outcome = cluster.finish(workers)
    assert outcome == alone(steps, "table")


def train_with_a_pause(folder):
    """Stops in the middle of the job's creation, between its weights and its optimizer state."""
    upload = StateBridge._upload

    def pause(*arguments):
        print("paused")
        wait_until((folder / "go").exists, "the server to be back")
        upload(*arguments)

    StateBridge._upload = pause
    script.train(3, "table", resume="never")


@pytest.mark.parametrize("shard", [0, 1])
def test_a_server_may_be_lost_while_the_job_is_created(cluster, alone, tmp_path, shard):
    worker = cluster.start(train_with_a_pause, tmp_path)
    worker.expect("paused")
    cluster.restart_server(shard)
    (tmp_path / "go").touch()
    assert result(worker) == alone(3, "table")


@pytest.mark.parametrize("shards", [[0], [1], [0, 1]], ids=str)
def test_servers_that_come_back_empty_are_an_error_and_no_fresh_start(cluster, shards):
    worker = cluster.start_endless()
    cluster.wait_for_progress([worker], 4)
    for shard in shards:
        cluster.servers[shard].kill()
        shutil.rmtree(cluster.servers[shard].folder)
    for shard in shards:
        cluster.restart_server(shard)
    worker.fails(BAD_DATA, "no checkpoint" if len(shards) == 2 else f"{shards[0]} of 2 is missing")


@pytest.fixture
def names(tmp_path):
    """A hosts file, and a command prefix under which it alone resolves names."""
    hosts, switch = tmp_path / "hosts", tmp_path / "nsswitch.conf"
    hosts.write_text(f"127.0.0.1 {NAME}\n")
    switch.write_text("hosts: files\n")
    mount = 'mount --bind "$1" /etc/hosts && mount --bind "$2" /etc/nsswitch.conf'
    prefix = [*PRIVATE_MOUNTS, "sh", "-c", f'{mount} && shift 2 && exec "$@"', "sh", hosts, switch]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode != 0:
        pytest.skip("private mount namespaces are not permitted here")
    return hosts, prefix


@pytest.mark.parametrize("mover", [0, 1])
def test_a_server_may_come_back_at_another_address_under_its_name(
    host, images, tmp_path, names, mover
):
    hosts, prefix = names
    ports = [host.enter_context(reserved_port()) for _ in range(2)]
    addresses = [f"{NAME if i == mover else '127.0.0.1'}:{port}" for i, port in enumerate(ports)]

    def serve(shard, ip):
        flags = ("--listen", f"{ip}:{ports[shard]}", "--data-dir", tmp_path / f"shard-{shard}")
        server = host.start(*prefix, BIN / "shardstep-server", *flags)
        server.expect("listening on")
        return server

    def train(job, steps):
        return host.start(
            *(*prefix, BIN / "shardstep-worker", "--model", "cnn", "--data", images, "--job", job),
            *("--servers", ",".join(addresses), "--slots", 2, "--batch-size", 8, "--steps", steps),
            *("--checkpoint-every", 5, "--log-every", 1),
        )

    def last_step():
        assert worker.running(), worker.output
        return max(map(int, re.findall(r"step (\d+)/", worker.output)), default=0)

    servers = [serve(shard, "127.0.0.1") for shard in range(2)]
    worker = train("moved", 10**9)
    wait_until(lambda: last_step() > 12, "some steps")
    servers[mover].kill()
    worker.expect("reconnects to the job")
    goal = last_step() + 10
    with hosts.open("r+") as file:  # In place, since a mount holds the file and not its name.
        file.write(f"127.0.0.2 {NAME}\n")
    servers[mover] = serve(mover, "127.0.0.2")
    wait_until(lambda: last_step() > goal, "steps after the move")
    said = len(servers[0].output)
    worker.kill()
    loss = wait_until(lambda: re.search(r"at step (\d+), worker", servers[0].output[said:]), "it")
    steps = int(loss[1]) + 5
    digests = [train(job, steps).expect(r"digest: (\w+)\n")[1] for job in ("moved", "unmoved")]
    assert digests[0] == digests[1]
