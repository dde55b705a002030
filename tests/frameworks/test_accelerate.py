"""Accelerate gives what it gives on Gloo."""

import pytest

from tests.frameworks.scripts.regression import MAX_NORM
from tests.frameworks.ways import ON_SERVERS, assert_close, both_adapter_ways, every_way

TRAIN = "with_accelerate:train"


@every_way
def test_accumulation_clipping_evaluation_saving_and_resuming(launch, on_gloo, tmp_path, size, way):
    expected = on_gloo(size, TRAIN)
    norms = expected[0]["grad_norm"]
    assert norms.min() < MAX_NORM < norms.max()
    assert_close(launch(size, TRAIN, way, tmp_path), expected)
    later_epochs = [result | {"grad_norm": norms[len(norms) // 3 :]} for result in expected]
    assert_close(launch(size, TRAIN, way, tmp_path, resume=True), later_epochs)


@both_adapter_ways
def test_a_second_run_of_a_job_starts_afresh(launch, on_gloo, tmp_path, way):
    for _ in range(2):
        assert_close(launch(2, TRAIN, way, tmp_path), on_gloo(2, TRAIN))


@pytest.mark.parametrize("clipping", ["value", "inf", "some"])
def test_clipping_that_the_servers_lack(launch, on_gloo, tmp_path, clipping):
    actual = launch(2, TRAIN, ON_SERVERS, tmp_path, clipping=clipping)
    assert_close(actual, on_gloo(2, TRAIN, clipping=clipping))


@both_adapter_ways
def test_two_models(launch, on_gloo, tmp_path, way):
    script = "with_accelerate:train_two_models"
    assert_close(launch(2, script, way, tmp_path), on_gloo(2, script))


def test_the_stock_accelerator_names_the_adapter(launch):
    for message in launch(2, "with_accelerate:train_without_the_adapter"):
        assert "shardstep.integrations.accelerate.Accelerator" in message


def test_what_would_differ_from_ddp_names_the_way_out(launch):
    for refusals in launch(2, "with_accelerate:make_mistakes"):
        assert "2 workers were launched" in refusals["one process"]
        assert "Prepare the model first" in refusals["no model"]
        assert "Pass its optimizer to prepare()" in refusals["no optimizer"]
        assert "is in no optimizer" in refusals["stray"]
        assert "read it after" in refusals["early norm"]
