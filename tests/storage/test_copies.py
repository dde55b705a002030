"""shardstep-ckpt on folders that have each part twice, as a job with replicas leaves them."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.storage.checkpoints import Job, parts, report, run, text

WEIGHTS = torch.arange(3_000_000.0)


@pytest.fixture
def data(tmp_path):
    """Steps 10 and 20. Each of three servers also has the shard of the one before it."""
    parent = tmp_path / "data"
    for step in 10, 20:
        job = Job().add("w", WEIGHTS).add_rows("table", torch.arange(9), torch.ones(9, 2))
        job.save(parent, step=step)
    for part in parts(parent):
        server = int(part.parents[2].name[-1])
        shutil.copy(part, parent / f"server-{(server + 1) % 3}" / "jobs" / part.parent.name)
    return parent


def copies(data, step, shard):
    return sorted(data.glob(f"*/jobs/*/*-step-{step}.shard-{shard}-*"))


def flip_late_bit(part):
    """Some of the tensor is read before the damage is met."""
    contents = bytearray(part.read_bytes())
    contents[len(contents) * 3 // 4] ^= 4
    part.write_bytes(contents)


def cut_short(part):
    part.write_bytes(part.read_bytes()[:1000])


def test_any_folders_that_cover_the_job_will_do_and_a_part_counts_once(data):
    size = sum(copies(data, 20, shard)[0].stat().st_size for shard in range(3))
    for folders, count in ([data], 2), ([data / "server-0", data / "server-2"], 1):
        newest = report("list", *folders)["jobs"][0]["checkpoints"][0]
        assert (newest["status"], newest["bytes"], newest["copies"]) == ("complete", size, count)
        assert report("verify", *folders)["checkpoints"][0]["bytes"] == size
        assert report("show", *folders)["tensors"][1]["shape"] == [9, 2]
    assert "lacks shard 1 of 3" in text("show", data / "server-0", code=65)


@pytest.mark.parametrize("damage", [flip_late_bit, cut_short])
def test_a_whole_copy_stands_in_for_a_damaged_one(data, tmp_path, damage):
    damaged = copies(data, 20, 1)[0]
    damage(damaged)
    file = tmp_path / "model"
    for command in (
        ("show", data),
        ("export", data, "--out", file),
        ("diff", data, "--against-step", 10),
        ("reshard", data, "--out", tmp_path / "copy"),
    ):
        assert run(*command).stderr.decode().count(f'warning: "{damaged}" is damaged') == 1
    assert torch.equal(load_file(file)["w"], WEIGHTS)

    (fault,) = report("verify", data, code=65)["checkpoints"][0]["faults"]
    assert str(damaged) in fault["message"] and fault["covered"]
    assert "is read instead" in text("reshard", data, "--shards", 2)
    run("verify", data)
    assert report("diff", data, file, "--step", 20)["same"]


def test_a_part_is_lost_only_with_all_its_copies(data):
    for part in copies(data, 20, 1):
        flip_late_bit(part)
    refusal = text("show", data, code=65)
    assert "is damaged" in refusal and "instead" not in refusal
    faults = report("verify", data, code=65)["checkpoints"][0]["faults"]
    assert [(fault["shard"], fault["covered"]) for fault in faults] == [(1, False)] * 2


def test_a_lost_part_is_not_taken_for_pruning(data):
    def status():
        return report("list", data)["jobs"][0]["checkpoints"][1]["status"]

    for part in copies(data, 10, 1):
        part.unlink()
    assert status() == "missing shards"
    for file in data.glob("server-[12]/jobs/*/*-step-10.*"):
        file.unlink()
    assert status() == "partly pruned"
