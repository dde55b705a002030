"""Hugging Face's Trainer gives what it gives on Gloo."""

import sys

import pytest

from tests.frameworks.ways import ON_SERVERS, assert_close, both_adapter_ways, every_way
from tests.processes import BIN, ROOT

TRAIN = "with_trainer:train"


@every_way
def test_accumulation_clipping_evaluation_saving_and_resuming(launch, on_gloo, tmp_path, size, way):
    expected = on_gloo(size, TRAIN)
    assert expected[0]["grad_norm"].min() < 1 < expected[0]["grad_norm"].max()
    assert len(expected[0]["eval_loss"]) >= 2
    assert_close(launch(size, TRAIN, way, tmp_path), expected)
    # The servers have step 10 of the same job by now, and Trainer's checkpoint must count.
    assert_close(launch(size, TRAIN, way, tmp_path, resume=tmp_path / "checkpoint-4"), expected)


@every_way
def test_a_peft_adapter(launch, on_gloo, tmp_path, size, way):
    expected = on_gloo(size, TRAIN, lora=True)
    assert expected[0]["eval_loss"][-1] < expected[0]["eval_loss"][0]
    assert_close(launch(size, TRAIN, way, tmp_path, lora=True), expected)


@both_adapter_ways
@pytest.mark.parametrize(
    "changes",
    [{"max_grad_norm": 0}, {"runs": 2, "load_best_model_at_end": True, "greater_is_better": True}],
    ids=["the-norm-without-clipping", "training-on-from-the-best-model"],
)
def test_other_settings(launch, on_gloo, tmp_path, way, changes):
    assert_close(launch(2, TRAIN, way, tmp_path, **changes), on_gloo(2, TRAIN, **changes))


def test_an_optimizer_that_the_script_wraps(launch, on_gloo, tmp_path):
    script = "with_trainer:train_with_own_optimizer"
    for resume in (None, tmp_path / "checkpoint-4"):
        assert_close(launch(2, script, ON_SERVERS, tmp_path, resume), on_gloo(2, script))


def test_the_stock_trainer_names_the_adapter(launch, tmp_path):
    for message in launch(2, "with_trainer:train_without_the_adapter", tmp_path):
        assert "shardstep.integrations.transformers.Trainer" in message


def test_a_job_that_the_servers_know_draws_one_warning_and_none_about_the_schedule(host, tmp_path):
    command = (BIN / "shardstep", "run", "--data-dir", tmp_path / "data", "--job", "job", "--")
    script = (sys.executable, ROOT / "examples" / "with_trainer.py", "--out", tmp_path / "out")
    host.start(*command, *script).succeeds()
    output = host.start(*command, *script).succeeds()
    assert "takes the weights and optimizer state of this script" in output
    assert "a scheduler set the learning rate" not in output
