"""The checkpoint in version-1/ still opens, and its job still trains on."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoints.version_1_job import SAVED_STEP, Script, fingerprints, make_model
from tests.processes import tool

FIXTURE = Path(__file__).parent / "version-1"
SAVED = json.loads((FIXTURE / "step-5.json").read_text())


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "copy")


def test_it_verifies_and_exports_what_was_saved(copy, tmp_path):
    assert 'job "fixture" at step 5: ok (2 shards' in tool("verify", copy)
    tool("export", copy, "--optimizer", "--out", tmp_path / "all.safetensors")
    assert fingerprints(load_file(tmp_path / "all.safetensors")) == SAVED

    tool("export", copy, "--out", tmp_path / "model.safetensors")
    model = make_model(seed=1)
    model.load_state_dict(load_file(tmp_path / "model.safetensors"), strict=True)
    assert fingerprints(model.state_dict()).items() <= SAVED.items()


def resume_and_train(servers):
    script = Script(seed=1, servers=servers, resume="must")
    with script.optimizer:
        assert (script.job.resumed, script.job.step) == (True, SAVED_STEP)
        assert fingerprints(script.tensors()) == SAVED
        assert script.scheduler.last_epoch == SAVED_STEP
        assert script.optimizer.param_groups[0]["lr"] == 0.01
        assert script.tally.seen == SAVED_STEP * (1 + script.job.rank)
        script.train(until=10)
        assert script.optimizer.param_groups[0]["lr"] == 0.0025
    return dict(script.model.named_parameters())


@pytest.mark.parametrize("shards", [2, 3])
def test_it_resumes_and_trains_on(host, pair, copy, shards):
    if shards != 2:
        tool("reshard", copy, "--shards", shards)
    servers = [host.server(folder=copy / f"server-{shard}").address for shard in range(shards)]
    first, second = pair.run(resume_and_train, servers)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    # Another CPU or torch may round the gradients in its own way.
    torch.testing.assert_close(first, load_file(FIXTURE / "step-10.safetensors"), rtol=0, atol=1e-5)
    assert "at step 10: ok" in tool("verify", copy)
