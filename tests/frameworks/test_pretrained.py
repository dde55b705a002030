"""Fine-tuning a real model. It downloads 350 MB, so make test leaves it out."""

import pytest

from tests.frameworks.ways import BACKEND, GLOO, assert_close
from tests.processes import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.timeout(1800)
def test_distilgpt2_follows_gloos_loss_curve(launch, tmp_path):
    text = (ROOT / "README.md").read_text()[:3000]
    script = "with_trainer:fine_tune"
    expected, actual = (
        launch(2, script, way, tmp_path, "distilbert/distilgpt2", text, patience=900)[0]
        for way in (GLOO, BACKEND)
    )
    print(f"loss on Gloo: {expected}\nlargest difference: {(actual - expected).abs().max()}")
    assert expected[-4:].mean() < expected[:4].mean() - 0.5
    assert_close(actual, expected)
