"""The examples of elastic training, tiny and under kills."""

import difflib
import importlib
import multiprocessing
import re
import sys
import time

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import shardstep
from tests.elastic.forks import Forked
from tests.processes import BIN, ROOT, wait_until

ARGUMENTS = {
    "finetune_timm": "--model test_resnet --no-pretrained --limit 96 --pixels 32 --batch-size 4",
    "stream_lm": "--model tiny --held-out 20 --batch-size 3 --lr 0.01",
}


def run_example(name, arguments, gate, last_gate):
    """Imports it, and runs it slowly enough to be killed. The last gate is before step 13."""
    multiprocessing.set_start_method("fork", force=True)
    sys.path.insert(0, str(ROOT / "examples"))
    sys.argv = [name, *map(str, arguments)]
    example = importlib.import_module(name)
    mean = shardstep.Job.mean

    def slow_mean(job, value, weight=1, name=""):
        print("validating" if name else f"began {job.step} 0")
        time.sleep(0.02)
        wait_until(lambda: job.step < 13 or last_gate.exists(), "the last gate")
        return mean(job, value, weight, name)

    shardstep.Job.mean = slow_mean
    print("ready")
    wait_until(gate.exists, "the gate")
    example.main()


def results(workers):
    """Every line of metrics or digests. One that was printed again must be the same again."""
    text = "".join(worker.output for worker in workers)
    return set(re.findall(r"^(?:step \d+|epoch \d+|.* digest): .*\n", text, re.MULTILINE))


@pytest.mark.parametrize("name", ARGUMENTS)
def test_kills_workers_and_loader_workers_change_no_bit(host, cluster, tmp_path, name):
    arguments = ARGUMENTS[name].split()
    if name == "stream_lm":
        lines = (f"{n} and {n} make {2 * n}.\n" for n in range(95))
        (tmp_path / "text").write_text("\n".join(lines))
        arguments.append(tmp_path / "text")

    def start(job, loader_workers, gate):
        variables = {"SHARDSTEP_SERVERS": cluster.addresses, "SHARDSTEP_JOB": job}
        variables |= {"SHARDSTEP_SLOTS": 4, "SHARDSTEP_CHECKPOINT_EVERY": 2, "HF_HUB_OFFLINE": 1}
        flags = [*arguments, "--epochs", 3, "--loader-workers", loader_workers]
        gates = (tmp_path / gate, tmp_path / ("." if job == "alone" else "finish"))
        return Forked(host, run_example, name, flags, *gates, variables=variables)

    alone = start("alone", 0, ".")
    crew = [start("shared", 2, gate) for gate in ("go", "go", "go", "spare", "spare")]
    alone.succeeds()
    for worker in crew:
        worker.expect("ready")
    (tmp_path / "go").touch()
    crew[0].expect(r"began ([2-9]|1\d) ")
    crew[0].kill()
    crew[1].expect("validating|began 13 ")
    crew[1].kill()
    (tmp_path / "spare").touch()
    wait_until(lambda: any("began 13 " in each.output for each in crew), "step 13")
    cluster.restart_server(0)
    (tmp_path / "finish").touch()
    for worker in crew[2:]:
        worker.succeeds()

    assert cluster.logged('"shared": resumed at step')
    assert results(crew) == results([alone])
    losses = [float(each) for each in re.findall(r"step \d+: loss (\S+)", alone.output)]
    assert len(losses) == len(results([alone])) - 5 >= 18
    assert sum(losses[-3:]) < sum(losses[:3])


def test_the_cpp_example_is_the_same_elastic_and_fixed(host):
    def run(*flags):
        output = host.start(
            BIN / "shardstep", "run", *flags, "--", BIN / "example-elastic"
        ).succeeds()
        return set(re.findall(r"\] ((?:epoch|accuracy|weight) .*)", output))

    lines = run("--workers", 3, "--slots", 2)
    assert lines == run("--workers", 2) and len(lines) == 6
    assert float(re.search(r"of the average: (\S+)", "\n".join(lines))[1]) > 0.95


def test_the_manuals_elastic_loop_is_four_lines_from_ddps_and_runs(servers, monkeypatch):
    page = (ROOT / "docs" / "reference" / "elastic.md").read_text()
    ddp, elastic = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[:2]
    edits = difflib.SequenceMatcher(None, ddp.splitlines(), elastic.splitlines()).get_opcodes()
    assert sum(max(b - a, d - c) for tag, a, b, c, d in edits if tag != "equal") <= 4
    assert "DistributedDataParallel(" in ddp

    monkeypatch.setenv("SHARDSTEP_SERVERS", servers)
    monkeypatch.setenv("SHARDSTEP_JOB", "the manual's loop")
    names = {"torch": torch, "shardstep": shardstep, "epochs": 3, "total_steps": 12}
    names |= {"model": nn.Linear(1, 1), "loss_fn": nn.MSELoss()}
    names["dataset"] = TensorDataset(torch.randn(260, 1), torch.randn(260, 1))
    exec(elastic, names)
    assert (names["optimizer"].job.step, names["scheduler"].last_epoch) == (6, 6)
    assert names["scheduler"].get_last_lr() == pytest.approx([0.0005])
