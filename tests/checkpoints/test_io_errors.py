"""A file that cannot be read or written is not a damaged one, and costs no step."""

import contextlib
import os
import resource
import subprocess

import pytest
import torch
from torch import nn, optim

import shardstep
from tests.checkpoints.files import contents, marked_steps, part
from tests.checkpoints.test_damage import limit_file_size
from tests.processes import BIN, PATIENCE, tool

BAD_DATA, UNAVAILABLE = 65, 69
AS_A_USER = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.getuid() == 0 else []
"""Makes root obey the modes of files."""
ROWS, DIM = 1000, 1024
"""A step adds 4 MB of rows to a table."""


def start(host, folder):
    command = (BIN / "shardstep-server", "--listen", "127.0.0.1:0", "--data-dir", folder)
    server = host.start(*AS_A_USER, *command)
    server.folder, server.address = folder, server.expect(r"listening on (\S+)\n")[1]
    return server


def ckpt(*arguments, code, program="shardstep-ckpt"):
    command = [*AS_A_USER, BIN / program, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == code, done
    return done.stdout + done.stderr


@contextlib.contextmanager
def closed(path):
    mode = path.stat().st_mode
    path.chmod(0)
    try:
        yield
    finally:
        path.chmod(mode)


def wrap(servers, with_table=False, **settings):
    model = nn.Linear(200, 200)
    if with_table:
        model.table = shardstep.Embedding("table", DIM, optimizer="sgd", lr=1.0, init_std=0.0)
    place = {"servers": [server.address for server in servers], "job": "job", "resume": "allow"}
    settings = place | settings
    return model, shardstep.DistributedOptimizer(model, optim.SGD(model.parameters()), **settings)


def train(servers, steps, **settings):
    model, optimizer = wrap(servers, **settings)
    with optimizer:
        first = optimizer.job.step
        for _ in range(steps):
            model(torch.ones(200)).sum().backward()
            optimizer.step()
    return first


def add_rows(model, optimizer, steps):
    """Step n leaves its rows at -(n + 1)."""
    job = optimizer.job
    for step, _ in job.slots(steps) if job.slot_count > 1 else ((n, 0) for n in range(steps)):
        optimizer.zero_grad()
        (model.table(torch.arange(ROWS) + step * ROWS).sum() * (step + 1)).backward()
        optimizer.step()


@pytest.fixture
def saved(host, tmp_path):
    """Two servers, with checkpoints of steps 0, 2 and 4."""
    servers = [start(host, tmp_path / "data" / f"server-{shard}") for shard in range(2)]
    train(servers, 4, checkpoint_every=2)
    return servers


def unreadable_things(server):
    newest = part(server, 4)
    return [newest, newest.parent, newest.parent.parent, server.folder]


@pytest.mark.parametrize("shard", [0, 1])
def test_a_resume_stops_at_what_it_cannot_read(saved, shard):
    before = contents(*saved)
    for path in unreadable_things(saved[shard]):
        cause = f"{saved[shard].address} cannot restore it: .*Permission denied"
        with closed(path), pytest.raises(shardstep.UnavailableError, match=cause):
            train(saved, 1)
        assert contents(*saved) == before
    assert "damaged" not in saved[0].output
    assert train(saved, 1) == 4


def test_no_command_takes_what_it_cannot_read_for_damage(saved, tmp_path):
    for server in saved:
        server.kill()
    data, out = tmp_path / "data", tmp_path / "out"
    before = contents(*saved)
    for path in unreadable_things(saved[1]):
        with closed(path):
            outputs = [
                ckpt("list", data, code=0 if path.suffix else BAD_DATA),
                ckpt("verify", data, code=UNAVAILABLE if path.suffix else BAD_DATA),
                ckpt("show", data, code=BAD_DATA),
                ckpt("diff", data, "--against-step", 2, code=2),
                ckpt("export", data, "--out", out, code=BAD_DATA),
                ckpt("reshard", data, "--shards", 1, code=BAD_DATA),
                ckpt("reshard", data, "--out", out, code=BAD_DATA),
            ]
        for output in outputs:
            assert "Permission denied" in output
            assert not any(word in output for word in ("damaged", "FAILED", "lacks"))
        assert contents(*saved) == before
        assert not out.exists()
    with closed(part(saved[1], 2)):
        assert ckpt("list", data, code=0).count("unreadable") == 1
        assert "at step 2: unreadable" in ckpt("verify", data, code=UNAVAILABLE)
        assert "Permission denied" in ckpt("reshard", data, "--shards", 1, code=BAD_DATA)
    with closed(part(saved[1], 4)):
        listed = ckpt("jobs", "list", "--data-dir", data, program="shardstep", code=0)
        assert "Permission denied" in listed
    with closed(saved[1].folder / "server.json"):
        assert "Permission denied" in ckpt("reshard", data, "--shards", 1, code=BAD_DATA)
    assert contents(*saved) == before


def test_a_resume_stops_if_its_rows_have_no_room_to_spill(host):
    server = host.server("--table-memory", "1MiB")
    model, optimizer = wrap([server], with_table=True)
    with optimizer:
        add_rows(model, optimizer, 2)
    before = contents(server)
    limit_file_size(server, 1)
    with pytest.raises(shardstep.UnavailableError, match=r"table rows.*File too large"):
        wrap([server], with_table=True)
    assert contents(server) == before


@pytest.mark.parametrize(
    "settings", [{}, {"slots": 2}, {"mode": "async"}], ids=["fixed", "elastic", "async"]
)
def test_a_job_whose_rows_cannot_spill_is_saved_once_there_is_room(host, settings):
    servers = [host.server(), host.server("--table-memory", "1MiB")]
    model, optimizer = wrap(servers, with_table=True, **settings)
    servers[0].expect("step 0 is durable")
    limit_file_size(servers[1], 2**20)
    with pytest.raises(shardstep.DataError, match="cannot write table rows"), optimizer:
        add_rows(model, optimizer, 100)
    # An elastic worker is leased a step while the shards still apply the one before.
    reached = optimizer.job.step - ("slots" in settings)
    servers[0].expect("keep the step in memory")
    limit_file_size(servers[1], resource.RLIM_INFINITY)

    model, optimizer = wrap(servers, with_table=True, **settings)
    with optimizer, torch.no_grad():
        steps = optimizer.job.step
        rows = model.table(torch.arange((steps + 1) * ROWS)).view(steps + 1, ROWS * DIM)
    assert steps >= max(reached, 1)
    for step in range(steps):
        assert (rows[step] == -(step + 1)).all()
    # An asynchronous job may hold a part of the push that failed.
    partly = -(steps + 1) if "mode" in settings else 0
    assert ((rows[steps] == 0) | (rows[steps] == partly)).all()
    tool("verify", *(server.folder for server in servers))


def test_a_job_whose_spilled_rows_are_damaged_goes_back_to_its_checkpoint(host):
    server = host.server("--table-memory", "1MiB")
    model, optimizer = wrap([server], with_table=True)
    add_rows(model, optimizer, 14)  # Three memtables, so the first has been written out.
    with min(server.folder.glob("scratch/*/*.sst")).open("r+b") as file:
        file.seek(100_000)
        file.write(b"damage")
    with pytest.raises(shardstep.DataError, match="has lost rows"):
        optimizer.close()
    assert marked_steps(server) == [0]
    assert train([server], 0, with_table=True) == 0
