"""The LocalSteps callbacks, in a stock Trainer and in Lightning."""

import pytest
import torch

SCRIPTS = ["with_local_steps:trainer", "with_local_steps:lightning_fit"]


@pytest.mark.parametrize("size", [1, 2], ids=["alone", "an island"])
@pytest.mark.parametrize("script", SCRIPTS)
def test_it_is_diloco(launch, tmp_path, script, size):
    ours, theirs = (launch(size, script, tmp_path, is_ours, 11) for is_ours in (True, False))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_newcomer_s_schedule_and_end_follow_the_job(launch, tmp_path, script):
    *_, last_rate = launch(1, script, tmp_path, False, 11)[0]
    launch(1, script, tmp_path, True, 8)
    weights, *progress = launch(1, script, tmp_path, True, 11)[0]
    assert (tmp_path / "checkpoint-3").exists() == script.endswith("trainer")
    assert progress == [3, pytest.approx(last_rate)]
    torch.testing.assert_close(launch(1, script, tmp_path, True, 11)[0][0], weights, atol=0, rtol=0)
