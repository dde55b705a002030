"""What an operator does with a running job: look, stop, export, resume, and take a worker away."""

import re
import signal

import pytest
import torch
from safetensors.torch import load_file
from torch import nn, optim

import shardstep
from tests.elastic import script
from tests.elastic.cluster import begun, result
from tests.elastic.forks import Forked
from tests.processes import BIN, tool, wait_until

STEPS, PLACE = 6, (3, 1)


def command(cluster, *words, code=0):
    return tool(*words, "--servers", cluster.addresses, program="shardstep", code=code)


def wait_for(path):
    wait_until(path.exists, path.name)


def train_with_a_wait(path, **settings):
    worker = script.Script(**settings)
    for step, slot in worker.slots(STEPS):
        if (step, slot) == PLACE:
            print("reached the place")
            wait_for(path)
        worker.compute(step, slot)


def hold(cluster, tmp_path, **settings):
    """A worker that waits in the middle of a slot until there is a file "wake"."""
    worker = cluster.start(train_with_a_wait, tmp_path / "wake", **settings)
    worker.expect("reached the place")
    return worker


def test_a_job_is_listed_at_its_real_step_and_stopped_there(cluster, alone, tmp_path):
    worker = hold(cluster, tmp_path)
    assert re.search(r"running +3 .* job\n", command(cluster, "jobs", "list"))
    (entry,) = command(cluster, "jobs", "list", "--json")
    assert (entry["current_step"], entry["step"]) == (3, 0)
    assert "there is no job" in command(cluster, "jobs", "stop", "job", "other", code=65)
    elsewhere = ("jobs", "stop", "job", "--servers", cluster.servers[1].address)
    assert "its first server" in tool(*elsewhere, program="shardstep", code=69)

    assert "has stopped, and is saved at step 3" in command(cluster, "jobs", "stop", "job")
    (tmp_path / "wake").touch()
    worker.fails(79, "StoppedError", "stopped at step 3 by `shardstep jobs stop`")
    assert "was not running, and is saved at step 3" in command(cluster, "jobs", "stop", "job")
    assert result(cluster.start(script.train, STEPS)) == alone(STEPS)


def train_for_ever(step_on):
    model = nn.Linear(2, 2)
    optimizer = shardstep.DistributedOptimizer(
        model, optim.Adam(model.parameters()), step_on=step_on
    )
    while True:
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        print("did", optimizer.job.step)


@pytest.mark.parametrize("step_on", ["servers", "workers"])
def test_a_fixed_job_is_stopped_at_its_last_step(host, cluster, step_on):
    variables = {"SHARDSTEP_SERVERS": cluster.addresses, "WORLD_SIZE": 2}
    ranks = [
        Forked(host, train_for_ever, step_on, variables=variables | {"RANK": rank})
        for rank in range(2)
    ]
    ranks[0].expect("did 20\n")
    saved = int(re.search(r"saved at step (\d+)", command(cluster, "jobs", "stop", "default"))[1])
    for rank in ranks:
        rank.fails(79)
    assert abs(saved - int(re.findall(r"did (\d+)", ranks[0].output)[-1])) <= 2


def test_the_launcher_does_not_restart_the_workers_of_a_stopped_job(host, images):
    flags = ("--slots", 2, "--workers", 2, "--max-restarts", 3, "--job", "job")
    program = ("shardstep-worker", "--model", "mlp", "--data", images, "--steps", 10**9)
    run = host.start(BIN / "shardstep", "run", *flags, "--", *program)
    address = run.expect(r"listening on (\S+)")[1]
    run.expect("arrived")
    tool("jobs", "stop", "job", "--servers", address, program="shardstep")
    run.fails(79)
    assert "restarting" not in run.output


def test_a_running_job_is_exported_from_its_servers_while_they_prune(cluster, tmp_path):
    settings = {"variant": "table", "checkpoint_every": 1, "checkpoint_keep": 2}
    worker = cluster.start_endless(**settings)
    cluster.wait_for_progress([worker])
    near, far = tmp_path / "near.safetensors", tmp_path / "far.safetensors"
    export = ("export", "--servers", cluster.addresses, "--optimizer", "--out", far)
    steps = [tool(*export, "--json")["step"] for _ in range(10)]
    assert steps == sorted(steps)
    cluster.finish([worker])
    tool(*export)
    tool("export", *(each.folder for each in cluster.servers), "--optimizer", "--out", near)
    assert far.read_bytes() == near.read_bytes() and "table.ids" in load_file(far)


def test_an_export_says_what_it_lacks(cluster, tmp_path):
    result(cluster.start(script.train, 1))
    out = ("--out", tmp_path / "weights")
    assert "give data folders or --servers" in tool("export", *out, code=64)
    assert "lacks shard 1" in tool("export", "--servers", cluster.servers[0].address, *out, code=65)
    every = ("export", "--servers", cluster.addresses, *out)
    assert 'only "job"' in tool(*every, "--job", "other", code=65)
    assert "without ema_decay" in tool(*every, "--ema", code=64)
    cluster.servers[1].kill()
    assert f"no server at {cluster.servers[1].address}" in tool(*every, code=69)
    assert not (tmp_path / "weights").exists()


def test_an_evaluator_loads_the_weights_without_joining(cluster, tmp_path):
    result(cluster.start(script.train, STEPS, out=tmp_path / "out"))
    model, where = script.Net("plain"), {"servers": cluster.addresses.split(","), "job": "job"}
    assert shardstep.load_weights(model, **where) == STEPS
    torch.testing.assert_close(model.state_dict(), torch.load(tmp_path / "out")[0], rtol=0, atol=0)
    assert len(cluster.logged("started|resumed|arrived")) == 1

    model = script.Net("plain")
    model.layers[6] = nn.Linear(96, 2)
    with pytest.raises(shardstep.MismatchError, match=r'"layers.6.bias" is of shape \[1\] in job'):
        shardstep.load_weights(model, **where)
    assert torch.equal(model.layers[0].weight, script.Net("plain").layers[0].weight)
    with pytest.raises(shardstep.DataError, match=r"^job .* no complete checkpoint at step 2"):
        shardstep.load_weights(model, step=2, **where)


def test_workers_that_were_started_by_hand_have_names(cluster, tmp_path):
    first = hold(cluster, tmp_path)
    second = cluster.start(script.train, STEPS, worker_name="spot-7")
    second.expect('worker "spot-7" enters the running job')
    assert re.search(rf'worker "\S+:{first.pid}" is alive', waiting_status(cluster))
    names = [each["name"] for each in command(cluster, "status", "--json")["jobs"][0]["workers"]]
    assert names[0].endswith(f":{first.pid}") and names[1] == "spot-7"
    odd = cluster.start(script.train, STEPS, worker_name="odd", seed=1)
    odd.fails(78, 'and 1 on worker "odd"')
    second.kill()
    cluster.servers[0].expect('worker "spot-7" disconnected')
    assert "rank 0" not in cluster.servers[0].output + second.output + odd.output


def waiting_status(cluster):
    return wait_until(lambda: "is alive" in (text := command(cluster, "status")) and text, "a wait")


def test_with_a_server_down_the_status_does_not_say_that_no_job_runs(cluster, tmp_path):
    hold(cluster, tmp_path)
    cluster.servers[0].kill()
    cluster.servers[1].expect("the coordinator at")
    text = command(cluster, "status", code=69)
    assert "no job is running" not in text and "until every server answers" in text


def test_a_resume_names_every_setting_that_differs(cluster):
    result(cluster.start(script.train, 1))
    refused = cluster.start(script.train, 2, "table", slots=2)
    refused.fails(78, "number of slots is 4", "the optimizer is AdamW", "To start afresh")
    output = cluster.start(script.train, 2, seed=5, wire="bf16").succeeds()
    assert "seed was 0 and is now 5; wire was fp32 and is now bf16. To start afresh" in output
    assert "was" not in cluster.start(script.train, 3, seed=5, wire="bf16").succeeds()


@pytest.mark.parametrize("slots", [2, None], ids=["elastic", "fixed"])
def test_a_resume_says_that_the_old_schedule_holds(servers, request, slots):
    def run(steps):
        model = nn.Linear(1, 1)
        settings = {"servers": servers, "job": request.node.name, "slots": slots, "resume": "allow"}
        with shardstep.DistributedOptimizer(
            model, optim.SGD(model.parameters()), **settings
        ) as opt:
            scheduler = optim.lr_scheduler.CosineAnnealingLR(opt, steps)
            for _ in opt.job.slots(steps, scheduler=scheduler):
                opt.step()

    run(2)
    with pytest.warns(match="T_max was 2 and is now 4. To start afresh"):
        run(4)


def test_on_sigterm_a_worker_delivers_its_slot_and_leaves(cluster, alone, tmp_path):
    worker = hold(cluster, tmp_path)
    for _ in range(2):
        worker.signal(signal.SIGTERM)
    (tmp_path / "wake").touch()
    worker.fails(-signal.SIGTERM, "leaves on SIGTERM")
    assert begun(worker)[-1] == PLACE
    heir = cluster.start(script.train, STEPS)
    assert result(heir) == alone(STEPS)
    assert begun(heir)[0] == (3, 2)
    assert cluster.logged("left on SIGTERM") and not cluster.logged("repeated|disconnected")


def test_a_worker_that_waits_leaves_at_once(cluster, tmp_path):
    hold(cluster, tmp_path)
    waiter = cluster.start(script.train, STEPS, grace=10**6)
    waiting_status(cluster)
    waiter.signal(signal.SIGTERM)
    waiter.fails(-signal.SIGTERM, "leaves on SIGTERM")


def test_a_slot_that_outlasts_the_grace_is_given_up(cluster, tmp_path):
    worker = hold(cluster, tmp_path, grace=0.2)
    worker.signal(signal.SIGTERM)
    worker.fails(-signal.SIGTERM, "not done within its grace")
    cluster.servers[0].expect("slot 1 of step 3 will be repeated")


def wait_after_the_loop(path):
    script.train(1, grace=10**6)
    wait_for(path)


def test_after_its_loop_a_worker_takes_sigterm_as_ever(cluster, tmp_path):
    worker = cluster.start(wait_after_the_loop, tmp_path / "never")
    worker.expect("result")
    worker.signal(signal.SIGTERM)
    assert worker.wait() == -signal.SIGTERM
