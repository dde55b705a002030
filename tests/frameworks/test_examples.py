"""The frameworks' examples, run as their first lines say."""

import re
import sys

import pytest

from tests.processes import BIN, ROOT


@pytest.mark.parametrize("framework", ["trainer", "accelerate", "lightning"])
def test_the_example_learns(host, tmp_path, monkeypatch, framework):
    monkeypatch.chdir(tmp_path)
    launcher = (BIN / "shardstep", "run", "--servers", 1, "--workers", 2, "--")
    script = ROOT / "examples" / f"with_{framework}.py"
    output = host.start(*launcher, sys.executable, script).succeeds()
    first, second = re.findall(r"final loss ([\d.]+)", output)
    assert first == second
    assert float(first) < 0.2
