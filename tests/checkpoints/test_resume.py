"""A run that stops and goes on ends with the bits of one that never stopped."""

import re
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoints.files import marked_steps
from tests.processes import tool, wait_until

RUN_AGAIN, BAD_DATA, MISMATCH, UNAVAILABLE = 75, 65, 78, 69
FOREVER = 10**9


def resumed_step(output):
    return int(re.search(r"resumes from the checkpoint of step (\d+)", output)[1])


def test_a_stop_changes_no_bit_on_any_number_of_shards(trainer, undisturbed, tmp_path):
    assert "resumes" not in trainer.launch(tmp_path / "saved", 3, 50).succeeds()
    assert undisturbed(100) != undisturbed(50)
    for shards in (3, 1, 2, 5):
        folder = shutil.copytree(tmp_path / "saved", tmp_path / f"on-{shards}")
        output = trainer.launch(folder, shards, 100).succeeds()
        assert resumed_step(output) == 50
        assert "resuming at step 50 of 100: batch 19 of epoch 2" in output
        assert trainer.digest(output) == undisturbed(100), shards


def test_the_chunk_size_may_change_between_runs(trainer, undisturbed, two):
    trainer.train(two, 50)
    output = trainer.train(two, 100, SHARDSTEP_CHUNK_BYTES=2**20)
    assert (resumed_step(output), trainer.digest(output)) == (50, undisturbed(100))


def test_a_checkpoint_taken_on_the_run_is_that_of_a_paused_run(trainer, tmp_path):
    trainer.launch(tmp_path / "paused", 1, 49).succeeds()
    trainer.launch(tmp_path / "running", 2, 50, "--checkpoint-every", 1).succeeds()

    def export(name, step):
        out = tmp_path / f"{name}-{step}.safetensors"
        tool("export", tmp_path / name, "--job", "job", "--step", step, "--optimizer", "--out", out)
        return load_file(out)

    paused, running, later = export("paused", 49), export("running", 49), export("running", 50)
    assert any("exp_avg_sq" in name for name in paused)
    torch.testing.assert_close(running, paused, rtol=0, atol=0)
    assert not all(torch.equal(later[name], paused[name]) for name in paused)


def test_every_nth_step_is_saved_and_only_the_newest_stay(trainer, two):
    trainer.train(two, 23, "--checkpoint-every", 2, "--checkpoint-keep", 4)
    two[0].expect("closed after 23 steps")
    saved = re.findall(r"checkpoint of step (\d+) is durable", two[0].output)
    assert list(map(int, saved)) == [*range(0, 23, 2), 23]
    assert marked_steps(*two) == [18, 20, 22, 23]
    assert [len(list(server.folder.glob("jobs/*/*"))) for server in two] == [8, 8]


def test_time_alone_brings_checkpoints(trainer, two):
    trainer.start(two, FOREVER, "--checkpoint-seconds", 0.1)
    two[0].expect(r"(?s)(checkpoint of step [1-9]\d* is durable.*){2}")


@pytest.mark.parametrize("target", ["first server", "second server", "worker"])
def test_sigusr1_saves_and_training_goes_on(trainer, two, target):
    workers = trainer.start(two, FOREVER)
    workers[0].expect("step 10/")
    {"first server": two[0], "second server": two[1], "worker": workers[1]}[target].signal(
        signal.SIGUSR1
    )
    step = int(two[0].expect(r"checkpoint of step ([1-9]\d*) is durable")[1])
    workers[0].expect(f"step {step // 10 * 10 + 20}/")


def test_sigusr1_to_the_launcher_saves(trainer, tmp_path):
    run = trainer.launch(tmp_path / "data", 2, FOREVER)
    run.expect("step 10/")
    run.signal(signal.SIGUSR1)
    run.expect(r"checkpoint of step [1-9]\d* is durable")


@pytest.mark.parametrize("victims", [[0], [1], [0, 1]])
def test_sigterm_saves_the_last_step_first(host, trainer, undisturbed, two, victims):
    workers = trainer.start(two, FOREVER)
    workers[0].expect("step 20/")
    for victim in victims:
        two[victim].signal(signal.SIGTERM)
    for worker in workers:
        worker.fails(RUN_AGAIN, "is shutting down")
    for victim in victims:
        two[victim].succeeds()
        two[victim] = host.server(folder=two[victim].folder)
    seen = int(re.findall(r"step (\d+)/", workers[0].output)[-1])
    output = trainer.train(two, seen + 30)
    assert resumed_step(output) >= seen
    assert trainer.digest(output) == undisturbed(seen + 30)


def test_a_killed_workers_job_goes_on_from_its_last_step(trainer, undisturbed, two):
    seen = 0
    for victim in (0, 1, 0):
        workers = trainer.start(two, FOREVER)
        workers[0].expect(f"step {seen + 7}/")
        workers[victim].kill()
        workers[1 - victim].fails(RUN_AGAIN)
        workers[0].wait()
        assert seen == 0 or resumed_step(workers[0].output) in (seen, seen + 1)
        seen = int(re.findall(r"step (\d+)/", workers[0].output)[-1])
    assert trainer.digest(trainer.train(two, seen + 5)) == undisturbed(seen + 5)


def test_resume_may_be_forbidden_or_required(trainer, two):
    trainer.refused(two, BAD_DATA, "no checkpoint to resume from", flags=("--resume", "must"))
    trainer.train(two, 3, "--resume", "never")
    trainer.refused(two, MISMATCH, "already has a checkpoint, of step 3", SHARDSTEP_RESUME="never")
    assert resumed_step(trainer.train(two, 5, "--resume", "must")) == 3


@pytest.mark.parametrize(
    ("change", "phrases"),
    [
        ({"flags": ("--width", 64)}, ["has shape [128, 288] in the checkpoint", "[64, 288]"]),
        ({"flags": ("--optimizer", "sgd")}, ["the optimizer is AdamW in the checkpoint", "SGD"]),
        ({"world_size": 3}, ["the world size is 2 in the checkpoint of step 3 and 3 in this run"]),
    ],
)
def test_another_model_under_the_same_name_is_refused(trainer, two, change, phrases):
    trainer.train(two, 3)
    trainer.refused(two, MISMATCH, *phrases, **change)
    assert resumed_step(trainer.train(two, 5)) == 3


def test_jobs_are_listed_and_deleted(trainer, two, tmp_path):
    name = "../odd\x1b[31m ñame"
    servers = ("--servers", ",".join(server.address for server in two))
    trainer.train(two, 4, SHARDSTEP_JOB=name)
    workers = trainer.start(two, FOREVER)
    workers[0].expect("step 10/")

    def jobs(*arguments, **keywords):
        return tool("jobs", *arguments, program="shardstep", **keywords)

    listed = {job["name"]: job for job in jobs("list", *servers, "--json")}
    assert [listed[name][key] for key in ("state", "step", "shards")] == ["idle", 4, 2]
    assert listed["job"]["state"] == "running"
    assert "\x1b" not in jobs("list", *servers) + two[0].output
    assert "is running" in jobs("delete", *servers, "job", code=UNAVAILABLE)
    assert "another server" in jobs("delete", "--data-dir", tmp_path, name, code=UNAVAILABLE)
    assert "there is no job" in jobs("delete", *servers, "jbo", code=BAD_DATA)
    jobs("delete", *servers, name)
    assert [job["name"] for job in jobs("list", "--data-dir", tmp_path, "--json")] == ["job"]

    for server in two:
        server.signal(signal.SIGTERM)
    wait_until(lambda: not any(server.running() for server in two), "the servers to stop")
    jobs("delete", "--data-dir", tmp_path, "--job", "job")
    assert not list(tmp_path.glob("*/jobs/*"))
