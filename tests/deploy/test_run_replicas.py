"""shardstep run, for a job with replicas."""

import os
import re
import shutil
import signal

import psutil
import pytest

from tests.deploy import train
from tests.processes import BIN, Host, tool, wait_until

STEPS = 300


def start(host, folder, *flags, servers=3, steps=STEPS, script=(), **variables):
    command = (BIN / "shardstep", "run", "--servers", servers, "--workers", 2, "--job", "job")
    program = (*train.COMMAND, "--steps", steps, *script)
    return host.start(*command, "--data-dir", folder / "data", *flags, "--", *program, **variables)


def start_slowly(host, folder, *flags, **keywords):
    """It crawls until there is a file "go"."""
    run = start(host, folder, *flags, script=("--slow-until", folder / "go"), **keywords)
    run.expect("has done step 2")
    return run


def server_of(run, number):
    (supervisor,) = psutil.Process(run.pid).children()
    name = f"server-{number}"
    return next(p for p in supervisor.children() if any(w.endswith(name) for w in p.cmdline()))


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    with Host(folder) as host:
        return train.digests(start(host, folder).succeeds())


def test_more_replicas_than_servers_are_refused_before_anything_starts(host, tmp_path):
    start(host, tmp_path, "--replicas", 4).fails(64, "--replicas is 4, and --servers is 3")
    start(host, tmp_path, SHARDSTEP_REPLICAS=4).fails(64, "SHARDSTEP_REPLICAS is 4")
    assert not (tmp_path / "data").exists()


def test_a_server_is_restarted_on_an_empty_folder_and_no_worker_is(host, tmp_path, undisturbed):
    run = start_slowly(host, tmp_path, "--replicas", 2, "--max-restarts", 1)
    server = server_of(run, 0)
    server.suspend()
    shutil.rmtree(tmp_path / "data" / "server-0")
    server.kill()
    run.expect(r"(?s)(\[server 0\] listening on \S+\n).*restarting server 0.*\1")
    wait_until(lambda: list(tmp_path.glob("data/server-0/jobs/*/*.done")), "its copies")
    (tmp_path / "go").touch()
    assert train.digests(run.succeeds()) == undisturbed
    assert run.output.count("starts at step") == 2


def test_the_run_goes_on_without_a_server_and_still_saves_on_request(host, tmp_path, undisturbed):
    run = start_slowly(host, tmp_path, SHARDSTEP_REPLICAS=2)
    server_of(run, 0).kill()
    run.expect("warning: the run goes on without server 0")
    run.expect(r"(?s)coordinating term \d+, without.*every shard has its 2 copies")
    step = max(map(int, re.findall(r"has done step (\d+)", run.output))) + 2
    run.expect(f"has done step {step}\n")
    os.kill(run.pid, signal.SIGUSR1)

    def saved():
        listing = ("jobs", "list", "--data-dir", tmp_path / "data", "--json")
        return tool(*listing, program="shardstep")[0]["step"] >= step

    wait_until(saved, "a checkpoint")
    (tmp_path / "go").touch()
    assert train.digests(run.succeeds()) == undisturbed
    assert run.output.count("starts at step") == 2


@pytest.mark.parametrize("servers", [2, 3])
def test_the_run_fails_once_no_majority_is_left(host, servers):
    flags = ("--servers", servers, "--replicas", 2)
    run = host.start(BIN / "shardstep", "run", *flags, "--", "bash", "-c", "echo ready; sleep 1000")
    run.expect("ready")
    for number in range(servers - 1):
        server_of(run, number).kill()
        run.expect(f"without server {number}")
    run.fails(128 + signal.SIGKILL, f"it needs 2 of its {servers} servers")


def test_a_stored_job_regains_its_replicas_on_another_number_of_servers(
    host, tmp_path, undisturbed
):
    for servers, first, last in (3, 0, 10), (4, 10, 20), (2, 20, STEPS):
        output = start(host, tmp_path, "--replicas", 2, servers=servers, steps=last).succeeds()
        assert f"starts at step {first}\n" in output
        (job,) = tool("list", tmp_path / "data", "--json")["jobs"]
        newest = job["checkpoints"][0]
        assert (newest["step"], newest["shards"], newest["copies"]) == (last, servers, 2)
    assert train.digests(output) == undisturbed


def test_it_goes_on_without_a_server_if_only_the_script_asks_for_replicas(
    host, tmp_path, undisturbed
):
    run = start(host, tmp_path, script=("--slow-until", tmp_path / "go", "--replicas", 2))
    run.expect("has done step 2")
    server_of(run, 0).kill()
    run.expect("the run goes on without server 0")
    (tmp_path / "go").touch()
    assert train.digests(run.succeeds()) == undisturbed
