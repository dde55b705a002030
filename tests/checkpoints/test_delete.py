"""`shardstep jobs delete` removes the whole of a job, or nothing."""

import shutil

import pytest
from torch import nn, optim

import shardstep
from tests.checkpoints.files import contents, part
from tests.processes import reserved_port, tool

BAD_DATA, UNAVAILABLE = 65, 69


def join(servers, job="job"):
    model = nn.Linear(2, 2)
    addresses = [server.address for server in servers]
    stock = optim.SGD(model.parameters())
    return shardstep.DistributedOptimizer(model, stock, servers=addresses, job=job)


def listed(servers):
    return "--servers", ",".join(server.address for server in servers)


def folders(servers):
    return [word for server in servers for word in ("--data-dir", server.folder)]


def delete(*arguments, code=0):
    return tool("jobs", "delete", *arguments, program="shardstep", code=code)


@pytest.mark.parametrize("source", [listed, folders])
def test_a_part_of_the_list_is_refused_and_any_order_will_do(host, two, tmp_path, source):
    others, empty = [host.server(), host.server()], host.server()
    for servers in (two, others):
        join(servers).close()
    shutil.copytree(two[0].folder / "jobs", tmp_path / "twin" / "jobs")
    twin = host.server(folder=tmp_path / "twin")
    everybody = [*two, *others, empty, twin]
    for server in everybody if source is folders else []:
        server.kill()
    before = contents(*everybody)
    for servers, lacking in [
        (two[:1], 1),
        (two[1:], 0),
        ([two[0], empty], 1),
        ([two[0], twin], 1),
        ([two[0], others[1]], 1),
    ]:
        assert f"lack shard {lacking}" in delete(*source(servers), "job", code=BAD_DATA)
        assert contents(*everybody) == before
    assert "deleted" in delete(*source([two[1], empty, two[0]]), "job")
    assert not contents(*two)


def test_what_is_left_of_a_job_is_deleted_by_force(two):
    join(two).close()
    shutil.rmtree(two[0].folder / "jobs")
    assert "--force" in delete(*listed(two), "job", code=BAD_DATA)
    delete(*listed(two), "--force", "job")
    assert not contents(*two)


def test_nothing_goes_unless_every_server_answers_and_every_job_can_go(two):
    join(two).close()
    with join(two, "running"), reserved_port() as port:
        down = f"{listed(two)[1]},127.0.0.1:{port}"
        assert "no server at" in delete("--servers", down, "--force", "job", code=UNAVAILABLE)
        assert "no job" in delete(*listed(two), "job", "jbo", code=BAD_DATA)
        assert "is running" in delete(*listed(two), "--force", "job", "running", code=UNAVAILABLE)
    with join(two) as optimizer:
        assert optimizer.job.resumed


def test_a_job_without_a_readable_header_is_deleted_by_its_name(two):
    join(two).close()
    for server in two:
        part(server, 0).write_bytes(b"")
    (job,) = tool("jobs", "list", *listed(two), "--json", program="shardstep")
    assert "no job" in delete(*listed(two), job["name"], code=BAD_DATA)
    assert "lack shard 1" in delete(*listed(two[:1]), "job", code=BAD_DATA)
    delete(*listed(two), "job")
    assert not contents(*two)


def test_a_failure_halfway_is_not_called_success(two):
    join(two).close()
    obstacle = part(two[1], 0).parent.with_name("old.removed") / "folder"
    obstacle.mkdir(parents=True)
    assert "only partly deleted" in delete(*listed(two), "job", code=BAD_DATA)
    obstacle.rmdir()
    delete(*listed(two), "--force", "job")
    assert not contents(*two)
