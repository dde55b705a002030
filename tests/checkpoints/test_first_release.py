"""The data folders in first-release/ still open, and each of their jobs trains on as it did."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoints.first_release_jobs import LAST_STEP, SAVED_STEP, SCRIPTS, run
from tests.processes import tool

FIXTURE = Path(__file__).parent / "first-release"
TRACES = json.loads((FIXTURE / "traces.json").read_text())


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "copy")


def tensors_at(job, step):
    prefix = f"{job}/{step}/"
    tensors = load_file(FIXTURE / "tensors.safetensors")
    return {name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix)}


def test_every_job_is_listed_and_whole(copy):
    listed = tool("jobs", "list", "--data-dir", copy, "--json", program="shardstep")
    assert {job["name"]: job["step"] for job in listed} == dict.fromkeys(SCRIPTS, SAVED_STEP)
    assert tool("verify", copy).count(f"at step {SAVED_STEP}: ok (2 shards") == len(SCRIPTS)


@pytest.mark.parametrize("job", SCRIPTS)
def test_a_job_resumes_and_trains_on(host, request, copy, job):
    ids = [path.read_bytes() for path in sorted(copy.glob("*/server.json"))]
    servers = [host.server(folder=copy / f"server-{shard}").address for shard in range(2)]
    arguments = (job, servers, LAST_STEP, 1, "must")
    if job == "fixed":
        results = request.getfixturevalue("pair").run(run, *arguments)
    else:
        results = [run(*arguments)]
    for (first, before, after, trace), expected in zip(results, TRACES[job], strict=True):
        assert (first, trace) == (SAVED_STEP, expected)
        torch.testing.assert_close(before, tensors_at(job, SAVED_STEP), rtol=0, atol=0)
        # Another CPU or torch may round the gradients in its own way.
        torch.testing.assert_close(after, tensors_at(job, LAST_STEP), rtol=0, atol=1e-5)
    assert f"at step {LAST_STEP}: ok" in tool("verify", copy, "--job", job)
    assert [path.read_bytes() for path in sorted(copy.glob("*/server.json"))] == ids
