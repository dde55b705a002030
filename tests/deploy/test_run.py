"""shardstep run."""

import os
import re
import signal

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
