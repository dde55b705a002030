"""shardstep run --max-restarts with real training, and the chaos demonstration."""

import re
import sys

import psutil
import pytest

from tests.processes import BIN, ROOT

RUN_AGAIN = 75
TRAINER = ["--model", "cnn", "--batch-size", 8, "--clip", 1, "--log-every", 1]


def digest(output):
    (only,) = set(re.findall(r"weight digest: (\w+)", output))
    return only


@pytest.fixture
def run(host, images, tmp_path):
    """A fixed job whose workers train for as many steps as a file says when they start."""

    def start(*flags):
        script = f'exec "$@" --steps "$(cat {tmp_path}/steps)"'
        return host.start(
            *(BIN / "shardstep", "run", "--servers", 2, "--workers", 2, "--checkpoint-every", 5),
            *(*flags, "--", "sh", "-c", script, "sh", BIN / "shardstep-worker", *TRAINER),
            *("--data", images),
            TMPDIR=tmp_path,
        )

    (tmp_path / "steps").write_text(str(10**9))
    return start


def child(process, name):
    return next(p for p in psutil.Process(process.pid).children(True) if p.exe().endswith(name))


@pytest.mark.parametrize("victim", ["shardstep-worker", "shardstep-server"])
def test_a_fixed_job_exits_75_and_resumes_to_the_bit(run, tmp_path, victim):
    process = run("--max-restarts", 1)
    process.expect("step 20/")
    target = child(process, victim)
    target.suspend()
    steps = 50 + max(map(int, re.findall(r"step (\d+)/", process.output)))
    (tmp_path / "steps").write_text(str(steps))
    target.kill()
    output = process.succeeds()
    assert f"exited with code {RUN_AGAIN}" in output
    resumed = int(re.search(r"resuming at step (\d+)", output)[1])
    assert resumed >= 10
    (tmp_path / "steps").write_text(str(max(steps, resumed)))
    assert digest(output) == digest(run().succeeds())


def chaos(host, images, tmp_path, *flags):
    command = (sys.executable, ROOT / "deploy" / "chaos.py", "--bin", BIN, "--data", images)
    return host.start(*command, *flags, TMPDIR=tmp_path)


def test_the_chaos_demonstration_ends_with_equal_digests(host, images, tmp_path):
    output = chaos(host, images, tmp_path, "--steps", 120, "--losses", 3).succeeds()
    assert output.count("after 3 lost servers. No worker was restarted.") == 2
    digests = re.findall(r"^(?:undisturbed|with faults): +(\w{16})$", output, re.MULTILINE)
    assert (len(digests), digests[::2]) == (6, digests[1::2])
    assert "will be repeated" in output
    assert "resumed at step" in output


def test_the_chaos_demonstration_fails_if_no_fault_fired(host, images, tmp_path):
    chaos(host, images, tmp_path, "--steps", 1).fails(1, "no fault")
