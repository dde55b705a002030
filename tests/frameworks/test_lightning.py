"""Lightning gives what it gives on Gloo."""

import pytest

from tests.frameworks.scripts.regression import MAX_NORM
from tests.frameworks.ways import ON_SERVERS, assert_close, both_adapter_ways, every_way

TRAIN = "with_lightning:train"
REFUSAL = "with_lightning:refusal"


def assert_trains_and_resumes(launch, expected, folder, way, **keywords):
    size, norms = len(expected), expected[0]["grad_norm"]
    assert norms.min() < MAX_NORM < norms.max()
    assert_close(launch(size, TRAIN, way, folder, **keywords), expected)
    later_epochs = [result | {"grad_norm": norms[len(norms) // 3 :]} for result in expected]
    resumed = launch(size, TRAIN, way, folder, resume=folder / "epoch=0.ckpt", **keywords)
    assert_close(resumed, later_epochs)


@every_way
def test_accumulation_clipping_evaluation_saving_and_resuming(launch, on_gloo, tmp_path, size, way):
    assert_trains_and_resumes(launch, on_gloo(size, TRAIN), tmp_path, way)


def test_an_optimizer_that_the_script_wraps(launch, on_gloo, tmp_path):
    assert_trains_and_resumes(launch, on_gloo(2, TRAIN), tmp_path, ON_SERVERS, wraps=True)


@both_adapter_ways
def test_clipping_by_value(launch, on_gloo, tmp_path, way):
    actual = launch(2, TRAIN, way, tmp_path, algorithm="value")
    assert_close(actual, on_gloo(2, TRAIN, algorithm="value"))


@both_adapter_ways
def test_two_optimizers_by_hand(launch, on_gloo, tmp_path, way):
    script = "with_lightning:train_two_optimizers"
    for _ in range(2):  # The second run finds both jobs on the servers.
        assert_close(launch(2, script, way, tmp_path), on_gloo(2, script))


@pytest.mark.parametrize("devices", [1, 2])
def test_a_stock_strategy_names_the_adapter(launch, tmp_path, devices):
    for message in launch(2, REFUSAL, tmp_path, with_adapter=False, wraps=True, devices=devices):
        assert "shardstep.integrations.lightning.ShardstepStrategy" in message


def test_too_few_devices_would_give_every_rank_all_the_data(launch, tmp_path):
    for message in launch(2, REFUSAL, tmp_path, with_adapter=True, devices=1):
        assert "2 workers were launched" in message


def test_loss_scaling_names_the_way_out(launch, tmp_path):
    (message,) = launch(1, REFUSAL, tmp_path, with_adapter=True, scales=True, devices=1)
    assert 'step_on="workers"' in message
