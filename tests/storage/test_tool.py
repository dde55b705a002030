"""list, show, verify, diff and reshard."""

import math
import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.storage.checkpoints import TOOL, Job, parts, report, run, text

KILLS = int(os.environ.get("SHARDSTEP_KILLS", "6"))


def job_with(w, name="job", ids=(-3, 9), moment=1.0):
    job = Job(name).add("w", w, torch.full_like(w, moment), torch.ones_like(w))
    return job.add_rows("table", torch.tensor(ids), torch.ones(len(ids), 2))


def test_list_tells_complete_checkpoints_from_others(tmp_path):
    for step in 10, 20, 30, 40:
        job_with(torch.ones(5)).save(tmp_path, step=step)
    for pattern in "*/*/*/*step-40.*.done", "server-0/*/*/*step-10.*", "server-1/*/*/*-20.*.sst":
        for file in tmp_path.glob(pattern):
            file.unlink()

    (job,) = report("list", tmp_path)["jobs"]
    assert [(each["step"], each["status"]) for each in job["checkpoints"]] == [
        (40, "unfinished"),
        (30, "complete"),
        (20, "missing shards"),
        (10, "partly pruned"),
    ]
    size = sum(part.stat().st_size for part in parts(tmp_path) if "step-30" in part.name)
    assert job["checkpoints"][1]["bytes"] == size
    assert "job  30    2023-11-14T22:13:20Z" in text("list", *tmp_path.iterdir())
    assert report("show", tmp_path)["step"] == 30
    assert "at step 40, only at 30" in text("show", tmp_path, "--step", "040", code=65)
    assert "lacks shard 1 of 3" in text("show", tmp_path, "--step", 20, code=65)


def test_a_wrong_folder_or_job_is_named(tmp_path):
    assert "No such file" in text("list", tmp_path / "absent", code=65)
    assert "is not a server's data folder" in text("list", tmp_path, code=65)
    for name in "a", "b":
        job_with(torch.ones(5), name).save(tmp_path)
    assert '"a", "b". Choose one with --job' in text("show", tmp_path, code=64)
    assert 'no job "c"' in text("verify", tmp_path, "--job", "c", code=65)
    assert 'no tensor "x"' in text("show", tmp_path, "--job", "a", "--tensor", "x", code=64)
    assert "not a whole number" in text("show", tmp_path, "--step=-1", code=64)
    assert "lacks shards 1, 2 of 3" in text("verify", tmp_path / "server-0", code=65)


def test_show_agrees_with_torch(tmp_path):
    w = torch.randn(700, 1000)
    w[0, :2] = torch.tensor([math.nan, -math.inf])
    job = job_with(w, moment=2.0).add("n", torch.tensor([2**63 - 1, 1]), kind="Buffer")
    job.save(tmp_path)
    finite = w[w.isfinite()].double()

    shown, table, integers = report("show", tmp_path)["tensors"]
    assert (shown["shape"], shown["dtype"], shown["non_finite"]) == ([700, 1000], "float32", 2)
    assert (shown["min"], shown["max"]) == (finite.min().item(), finite.max().item())
    assert shown["norm"] == pytest.approx(finite.norm().item(), rel=1e-12)
    assert (table["shape"], table["kind"], table["norm"]) == ([2, 2], "table", 2)
    assert integers["max"] == 2**63 - 1

    (shown,) = report("show", tmp_path, "--tensor", "w", "--values", 4, "--bins", 7)["tensors"]
    assert shown["values"] == ["nan", "-inf", *w[0, 2:4].tolist()]
    assert [each["count"] for each in shown["histogram"]] == finite.histc(7).tolist()
    state = [(each["name"], each["mean"]) for each in shown["optimizer_state"]]
    assert state == [("exp_avg", 2), ("exp_avg_sq", 1)]
    assert "optimizer state after 7 updates" in text("show", tmp_path, "--tensor", "w")
    assert "first ids: [-3, 9]" in text("show", tmp_path, "--tensor", "table")


def test_verify_names_the_damaged_shard_and_tensor(tmp_path):
    for step in 10, 20:
        job_with(torch.randn(600_000)).save(tmp_path, step=step)
    assert text("verify", tmp_path).count(": ok") == 2
    part = next(tmp_path.glob("server-1/jobs/*/*step-20.*.sst"))
    damaged = bytearray(part.read_bytes())
    damaged[500_000] ^= 4
    part.write_bytes(damaged)

    newer, older = report("verify", tmp_path, code=65)["checkpoints"]
    assert [(fault["shard"], fault["tensor"]) for fault in newer["faults"]] == [(1, "w")]
    assert older["ok"]
    assert "shard 1: " in text("verify", tmp_path, code=65)
    run("verify", tmp_path, "--step", 10)
    assert "is damaged" in text("diff", tmp_path, "--against-step", 10, code=2)


def test_diff_compares_steps_and_jobs_with_a_tolerance(tmp_path):
    w = torch.full((600_000,), 4.0)
    w[0] = math.nan
    job_with(w).save(tmp_path, step=10)
    job_with(w, "twin", moment=2.0).save(tmp_path, shards=2)
    w[500_001] += 0.5
    job_with(w).save(tmp_path, step=20)

    steps = "diff", tmp_path, "--job", "job", "--against-step", 10
    (difference,) = report(*steps, code=1)["differences"]
    assert (difference["count"], difference["first_index"]) == (1, 500_001)
    assert difference["max_abs_diff"] == 0.5
    assert "w: 1 of 600000 values differs" in text(*steps, "--atol", 0.49, code=1)
    run(*steps, "--atol", 0.5)
    run(*steps, "--rtol", 0.125)
    jobs = "diff", tmp_path, "--job", "job", "--step", 10, "--against-job", "twin"
    assert "are the same" in text(*jobs)
    assert "optimizer.w.exp_avg: 600000 of" in text(*jobs, "--optimizer", code=1)
    for trouble in ["--atol", "nan"], ["--no-such-flag"], ["--step", 99]:
        run(*steps, *trouble, code=2)


def test_diff_says_how_models_differ(tmp_path):
    def save(name, n, ids, dtype):
        job = job_with(torch.ones(n), name, ids).add(name, torch.ones(1))
        job.add("count", torch.tensor(2**60 + n), kind="Buffer")
        job.add("half", torch.ones(2), dtype=dtype)
        job.add("base", torch.ones(2), kind="Local", hash=n).save(tmp_path)

    save("a", 2, (1, 2), torch.float32)
    save("b", 3, (1, 3), torch.bfloat16)
    command = "diff", tmp_path, "--job", "a", "--against-job", "b", "--atol", 10
    assert {each["name"]: each["kind"] for each in report(*command, code=1)["differences"]} == {
        "a": "only_first",
        "b": "only_second",
        "base": "hash",
        "count": "values",
        "half": "dtype",
        "table.ids": "values",
        "table.weight": "ids",
        "w": "shape",
    }
    assert "half" not in text(*command, "--ignore-dtype", code=1)


def test_reshard_copies_to_other_folders(tmp_path):
    for step in 10, 20:
        job_with(torch.randn(600_000)).save(tmp_path / "old", step=step)
    old, new = sorted((tmp_path / "old").iterdir()), [tmp_path / "a", tmp_path / "b"]
    assert "say with --out" in text("reshard", *old, "--shards", 2, code=64)
    assert report("reshard", *old, "--out", *new) == {"job": "job", "shards": 2, "steps": [20, 10]}
    for step in 10, 20:
        run("diff", *old, "--step", step, "--against", *new, "--against-step", step, "--optimizer")
    assert "already has a job" in text("reshard", *old, "--out", *new, code=64)
    assert report("reshard", *old, "--step", 10, "--out", tmp_path / "one")["steps"] == [10]


def test_writing_is_refused_beside_a_server(host, tmp_path):
    job_with(torch.ones(5)).save(tmp_path)
    host.server()  # On server-1.
    run("export", tmp_path, "--out", tmp_path / "file")
    for command in ["reshard", "--shards=2"], ["import", "--job=new", "--from", tmp_path / "file"]:
        assert "another server is using" in text(*command, tmp_path, code=69)
    assert len(parts(tmp_path)) == 3


def test_reading_copes_with_saving_and_pruning(host, tmp_path):
    parent, out = tmp_path / "run", tmp_path / "out"
    saver = host.start(*job_with(torch.randn(5000)).command(tmp_path, parent, count=10**9))
    saver.expect("saved")
    steps = set()
    while len(steps) < 15:
        steps.add(report("export", parent, "--out", out)["step"])
        assert report("verify", parent)["ok"]
        assert report("diff", parent, out)["same"]
        assert any(each["complete"] for each in report("list", parent)["jobs"][0]["checkpoints"])
        assert saver.running(), saver.output


def test_resharding_may_be_killed_at_any_moment(host, tmp_path):
    original, parent = tmp_path / "original", tmp_path / "run"
    for step in 10, 20:
        job_with(torch.randn(500_000), ids=range(20_000)).save(original, step=step)
    shutil.copytree(original, parent)
    start = time.monotonic()
    run("reshard", parent, "--shards", 4)
    duration = time.monotonic() - start

    seeded, kills = random.Random(5), 0
    while kills < KILLS:
        tool = host.start(TOOL, "reshard", parent, "--shards", seeded.randint(1, 5))
        time.sleep(seeded.uniform(0, duration))  # Chooses the moment, and waits for nothing.
        tool.kill()
        assert tool.wait() in (0, -signal.SIGKILL), tool.output
        kills += tool.wait() != 0 and "resharding" in tool.output
        run("verify", parent)
        for step in 10, 20:
            steps = "--step", step, "--against-step", step
            run("diff", parent, "--against", original, *steps, "--optimizer")
    run("reshard", parent, "--shards", 2)
    assert [part.name[-8:] for part in parts(parent)] == ["of-2.sst"] * 4


def test_a_checkpoint_of_format_1_still_opens(tmp_path):
    fixture = Path(__file__).parent / "format-1"
    run("verify", fixture)
    shown = report("show", fixture)
    assert (shown["job"], shown["step"], shown["groups"][0]["lr"]) == ("fixture", 10, 0.125)
    run("export", fixture, "--optimizer", "--out", tmp_path / "out")
    assert {name: each.tolist() for name, each in load_file(tmp_path / "out").items()} == {
        "w": [[0, 1, 2], [3, 4, 5]],
        "tied": [[0, 1, 2], [3, 4, 5]],
        "count": -7,
        "table.ids": [-3, 0, 1, 9],
        "table.weight": [[0], [1], [2], [3]],
        "optimizer.w.step": 7,
        "optimizer.w.exp_avg": [[0, 2, 4], [6, 8, 10]],
        "optimizer.w.exp_avg_sq": [[0, 3, 6], [9, 12, 15]],
        "optimizer.table.step": 7,
        "optimizer.table.sum": [[4], [5], [6], [7]],
    }
