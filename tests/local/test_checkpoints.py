"""What the servers keep of a job of local steps."""

import pytest
import torch
from safetensors.torch import load_file

import shardstep
from tests.local.walker import Walker
from tests.processes import reserved_port, tool

NESTEROV = {"outer_lr": 0.5, "outer_momentum": 0.5}


@pytest.mark.parametrize("wire", ["fp32", "int4"])
def test_a_job_resumes_with_its_momentum_and_is_exported(host, tmp_path, wire):
    server = host.server()
    whole = Walker(host, server.address, stride=7, job="whole", wire=wire, **NESTEROV)
    whole.walk(16)
    first = Walker(host, server.address, stride=7, wire=wire, **NESTEROV)
    first.walk(8)
    first.optimizer.close()
    second = Walker(host, server.address, stride=7, wire=wire, resume="must", slots=3, **NESTEROV)
    assert (second.job.resumed, second.job.step, second.position) == (True, 8, first.position)
    second.walk(8)
    second.optimizer.close()
    assert second.position == pytest.approx(whole.position, rel=1e-6)
    tool("export", server.folder, "--job", "default", "--out", tmp_path / "out")
    torch.testing.assert_close(
        load_file(tmp_path / "out"), dict(second.model.state_dict()), atol=0, rtol=0
    )
    shown = tool("show", server.folder, "--job", "default", "--json")
    assert (shown["mode"], shown["step"], shown["groups"][0]["lr"]) == ("local", 16, 0.5)
    third = Walker(host, server.address, wire=wire, resume="must", fragments=2, **NESTEROV)
    server.expect("fragments was 1 and is now 2")
    assert third.position == second.position


def test_a_checkpoint_while_a_fragment_is_away_changes_no_result(host):
    server = host.server()
    settings = {"fragments": 2, "delay": 2, **NESTEROV}
    plain, saving = (Walker(host, server.address, job=name, **settings) for name in "ab")
    plain.walk(11)
    for _ in range(11):
        saving.walk(1)
        saving.job.checkpoint()
    assert saving.job.digest() == plain.job.digest()
    assert tool("show", server.folder, "--job", "b", "--json")["step"] == 10


def test_workers_go_on_from_the_checkpoint_of_a_server_that_was_killed(host):
    with reserved_port() as port:
        server = host.server(listen=f"127.0.0.1:{port}")
        walker = Walker(host, server.address, checkpoint_every=7)
        walker.walk(13)
        server.expect("checkpoint of step 8 is durable")
        server.kill()
        host.server(listen=server.address, folder=server.folder)
        while walker.job.step >= 13:
            walker.walk(1)
        assert (walker.job.step, walker.position) == (8, 8)
        walker.walk(6)
        walker.optimizer.close()
        assert (walker.job.step, walker.position) == (14, 14)


def test_a_close_that_finds_the_job_rolled_back_says_so(host):
    with reserved_port() as port:
        server = host.server(listen=f"127.0.0.1:{port}")
        walker = Walker(host, server.address)
        walker.walk(8)
        server.kill()
        host.server(listen=server.address, folder=server.folder)
        with pytest.raises(shardstep.PeerLostError, match=r"had reached step 8.* is at step 0"):
            walker.optimizer.close()
