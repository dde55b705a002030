"""shardstep run."""

import os
import re
import signal
import sys

import psutil
import pytest

from tests.processes import BIN, wait_until


@pytest.fixture
def run(host, tmp_path):
    def start(script, *flags, **variables):
        command = (BIN / "shardstep", "run", "--servers", 2, "--workers", 2, *flags)
        command = ("env", "--default-signal=HUP", *command)  # The tests may run under nohup.
        return host.start(*command, "--", "bash", "-c", script, TMPDIR=tmp_path, **variables)

    return start


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_workers_get_their_variables_and_labelled_lines(run):
    script = (
        'echo "$RANK $LOCAL_RANK $WORLD_SIZE $SHARDSTEP_JOB $SHARDSTEP_SERVERS"; printf end >&2'
    )
    output = run(script, "--job", "mine").succeeds()
    addresses = ",".join(
        re.search(rf"\[server {i}\] listening on (\S+)", output)[1] for i in (0, 1)
    )
    for rank in range(2):
        assert f"[worker {rank}] {rank} {rank} 2 mine {addresses}\n" in output
        assert f"[worker {rank}] end\n" in output


def test_cores_are_shared_unless_the_user_has_chosen(run):
    share = int(
        re.search(r"n=(\d+)", run("echo n=$OMP_NUM_THREADS", OMP_NUM_THREADS=None).succeeds())[1]
    )
    assert 1 <= share <= max(1, len(os.sched_getaffinity(0)) // 2)
    assert "n=7" in run("echo n=$OMP_NUM_THREADS", OMP_NUM_THREADS=7).succeeds()


def test_the_first_failure_is_returned_and_the_rest_are_stopped(run):
    process = run("if ((RANK == 1)); then exit 42; fi; sleep 1000")
    process.fails(42, "worker 1 exited with code 42", "sending SIGTERM to worker 0")


def test_a_program_that_does_not_exist_is_named(host):
    host.start(BIN / "shardstep", "run", "--", "no-such-program").fails(64, '"no-such-program"')


def test_a_server_that_cannot_start_fails_the_run(run, tmp_path):
    (tmp_path / "file").touch()
    run("true", "--data-dir", tmp_path / "file").fails(65, "cannot make the data folder")


@pytest.mark.parametrize("name", ["INT", "TERM", "HUP"])
def test_a_signal_is_passed_on_and_the_run_does_not_exit_0(run, name):
    process = run(f"trap 'echo caught; exit 0' {name}; echo ready; while sleep 0.05; do :; done")
    process.expect(r"(?s)ready.*ready")
    process.signal(number := signal.Signals[f"SIG{name}"])
    process.fails(128 + number, "[worker 0] caught", "[worker 1] caught")


def test_sigusr1_is_passed_on_and_stops_nothing(run):
    process = run("trap 'exit 0' USR1; echo ready; while :; do sleep 0.05; done")
    process.expect(r"(?s)ready.*ready")
    process.signal(signal.SIGUSR1)
    process.succeeds()


@pytest.mark.parametrize("victim", ["launcher", "supervisor"])
def test_nothing_is_left_behind_even_after_sigkill(run, tmp_path, victim):
    process = run("setsid sleep 1000 & sleep 1000 & echo ready; wait")
    process.expect(r"(?s)ready.*ready")
    descendants = psutil.Process(process.pid).children(recursive=True)
    assert len(descendants) == 1 + 2 + 2 * 3
    assert len(list(tmp_path.iterdir())) == 1
    os.kill(process.pid if victim == "launcher" else descendants[0].pid, signal.SIGKILL)
    wait_until(lambda: not any(map(alive, descendants)), "every process to end")
    assert process.wait() != 0
    assert not list(tmp_path.iterdir())


def test_what_a_finished_worker_left_running_is_ended(run):
    pids = re.findall(r"pid (\d+)", run("setsid sleep 1000 & echo pid $!").succeeds())
    assert len(pids) == 2
    assert not any(psutil.pid_exists(int(pid)) for pid in pids)


def test_the_kind_of_job_reaches_the_workers(run):
    script = "echo slots=$SHARDSTEP_SLOTS mode=$SHARDSTEP_MODE."
    assert "slots=5 mode=." in run(script, "--slots", 5).succeeds()
    assert "slots= mode=async." in run(script, "--mode", "async").succeeds()


def test_only_the_worker_that_failed_is_restarted(run, tmp_path):
    script = f"echo began $RANK; ((RANK == 0)) || ! mkdir {tmp_path}/once"
    output = run(script, "--max-restarts", 3).succeeds()
    assert (output.count("began 0"), output.count("began 1")) == (1, 2)
    assert "restarting worker 1, for time 1 of 3" in output


def test_restarts_run_out(run):
    process = run("echo began $RANK; exit $((RANK * 75))", "--max-restarts", 2)
    process.fails(75)
    assert process.output.count("began 1") == 3


@pytest.mark.parametrize("code", [64, 65, 76, 78])
def test_an_error_that_would_only_happen_again_is_not_restarted(run, code):
    process = run(f"exit {code}", "--max-restarts", 2, "--slots", 2)
    process.fails(code)
    assert "restarting" not in process.output


def test_an_interrupted_run_restarts_nobody(run):
    process = run("echo ready; sleep 1000", "--max-restarts", 2)
    process.expect(r"(?s)ready.*ready")
    process.signal(signal.SIGTERM)
    process.fails(128 + signal.SIGTERM)
    assert "restarting" not in process.output


@pytest.mark.parametrize("flags", [("--slots", 2), ("--mode", "async")], ids=["elastic", "async"])
def test_a_job_that_needs_no_given_worker_fails_only_if_none_finishes(run, tmp_path, flags):
    script = f"((RANK == 0)) || exit 42; until [[ -e {tmp_path}/go ]]; do sleep 0.02; done"
    process = run(script, *flags)
    process.expect("worker 1 exited with code 42")
    (tmp_path / "go").touch()
    process.succeeds()
    run("exit 42", *flags).fails(42)


ELASTIC = """
import os, pathlib, time, torch, shardstep
model = torch.nn.Linear(2, 1)
optimizer = shardstep.DistributedOptimizer(model, torch.optim.SGD(model.parameters()), slots=2)
if os.environ["RANK"] == "1":
    os.kill(os.getpid(), 9)
while not pathlib.Path(os.environ["TMPDIR"], "go").exists():
    time.sleep(0.02)
for slot in optimizer.job.slots(3):
    model(torch.ones(2)).backward()
    optimizer.step()
optimizer.close()
print("ends at step", optimizer.job.step)
"""


def test_it_goes_on_without_a_worker_if_only_the_script_makes_the_job_elastic(run, tmp_path):
    (tmp_path / "elastic.py").write_text(ELASTIC)
    process = run(f"exec {sys.executable} {tmp_path}/elastic.py", SHARDSTEP_TOKEN="t" * 32)
    process.expect("worker 1 was killed")
    (tmp_path / "go").touch()
    assert "ends at step 3" in process.succeeds()


def test_a_killed_server_is_restarted_on_its_port(run, tmp_path):
    script = f"echo ready; until [[ -e {tmp_path}/go ]]; do sleep 0.02; done"
    process = run(script, "--max-restarts", 1)
    process.expect(r"(?s)ready.*ready")
    (supervisor,) = psutil.Process(process.pid).children()
    next(p for p in supervisor.children() if p.cmdline()[0].endswith("shardstep-server")).kill()
    process.expect(r"(?s)(\[server \d\] listening on \S+\n).*restarting server.*\1")
    (tmp_path / "go").touch()
    assert process.succeeds().count("ready") == 2
