"""shardstep run: the time that a script has to save, and readers of the output that misbehave."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.processes import BIN, PATIENCE, clean_environment, wait_until

SCRIPT = f"{sys.executable} {Path(__file__).with_name('saving_script.py')} ."
WRAPPERS = {
    "none": f"exec {SCRIPT}",
    "shell": f"{SCRIPT}; exit $?",
    "two shells": f"trap 'echo bye' EXIT; sh -c '{SCRIPT}; true'; true",
    "pipeline": f"{SCRIPT} | tee log",
    "own group": f"setsid --wait {SCRIPT}; true",
    "python": f"exec {sys.executable} -c \"import os; os.system('{SCRIPT}')\"",
    "python that exits": (
        f'exec {sys.executable} -c "import signal, subprocess; '
        f"signal.signal(15, lambda *_: exit()); subprocess.Popen('{SCRIPT}'.split()).wait()\""
    ),
}


def command(folder, script, *flags):
    launcher = ("env", "--default-signal=HUP", "--chdir", folder, BIN / "shardstep", "run")
    return [*launcher, *flags, "--", "bash", "-c", script]


@pytest.fixture
def run(host, tmp_path):
    def start(script, *flags, **variables):
        process = host.start(*command(tmp_path, script, *flags), **variables)
        process.expect("ready")
        return process

    return start


def let_it_save(folder):
    time.sleep(0.3)  # For a launcher that does not wait to show it.
    (folder / "go").touch()
    wait_until((folder / "saved").exists, "the save")


@pytest.mark.parametrize(
    ("wrapper", "sent", "caught"),
    [
        *((wrapper, "TERM", "TERM") for wrapper in WRAPPERS),
        ("pipeline", "INT", "INT"),
        ("shell", "HUP", "HUP"),
        ("none", "XCPU", "TERM"),
    ],
)
def test_a_script_saves_with_its_children_alive(run, tmp_path, wrapper, sent, caught):
    process = run(WRAPPERS[wrapper])
    process.signal(number := signal.Signals[f"SIG{sent}"])
    process.expect("caught")
    let_it_save(tmp_path)
    process.fails(128 + number, "[worker 0] saving")
    assert (tmp_path / "saved").read_text() == f"SIG{caught}"


def test_a_warning_reaches_the_script_and_kills_nothing(run, tmp_path):
    process = run(WRAPPERS["two shells"])
    process.signal(signal.SIGUSR2)
    process.expect("saving every job, on SIGUSR2")
    let_it_save(tmp_path)
    process.succeeds()


def test_a_script_saves_if_its_wrapper_dies_first(run, tmp_path):
    process = run(WRAPPERS["shell"])
    (wrapper,) = (p for p in psutil.Process(process.pid).children(True) if p.name() == "bash")
    wrapper.terminate()
    process.expect("caught SIGTERM")
    let_it_save(tmp_path)
    process.fails(128 + signal.SIGTERM)


def test_a_second_ctrl_c_kills(run):
    process = run(WRAPPERS["shell"])

    def has_ended():
        process.signal(signal.SIGINT)
        return not process.running()

    wait_until(has_ended, "the end")
    process.fails(128 + signal.SIGINT, "caught SIGINT", "passing SIGKILL")


@pytest.mark.parametrize(
    ("flags", "own", "torchruns"),
    [(("--shutdown-timeout", "0.2s"), 900, 900), ((), "0.2\r", 900), ((), "", 0.2)],
)
def test_the_time_to_save_is_a_setting(run, flags, own, torchruns):
    variables = {"SHARDSTEP_SHUTDOWN_TIMEOUT": own, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": torchruns}
    process = run(WRAPPERS["shell"], *flags, **variables)
    process.signal(signal.SIGTERM)
    process.fails(128 + signal.SIGTERM, "have 0.2 s", "SIGKILL to worker 0", "--shutdown-timeout")


@pytest.mark.parametrize("text", ["-1", "nan", "2 minutes", "1e99"])
def test_a_time_to_save_that_is_no_time_is_refused(host, tmp_path, text):
    process = host.start(*command(tmp_path, "true"), SHARDSTEP_SHUTDOWN_TIMEOUT=text)
    process.fails(64, f'SHARDSTEP_SHUTDOWN_TIMEOUT: "{text}" is not a number of seconds')


@pytest.fixture
def unread(host, tmp_path):
    """Starts a run whose output nothing reads yet."""

    def start(script):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(command(tmp_path, script), env=clean_environment(), **pipes)
        host.enter_context(process)
        host.callback(process.kill)
        return process

    return start


@pytest.mark.parametrize("reader", ["gone", "stalled"])
def test_a_run_saves_and_stops_without_a_reader(unread, tmp_path, reader):
    wait = "touch printed; while sleep 0.02; do :; done"
    process = unread(f"trap 'seq 50000; touch saved' TERM; seq 50000; {wait}")
    if reader == "gone":
        process.stdout.close()
    wait_until((tmp_path / "printed").exists, "the worker to get past its output")
    process.terminate()
    assert process.wait(PATIENCE) == 128 + signal.SIGTERM
    assert (tmp_path / "saved").exists()


LINES = 40_000
FLOOD = f"seq -f %01000g {LINES}; touch printed"


def test_a_slow_reader_loses_nothing(unread):
    process = unread(FLOOD)
    output = bytearray()
    while piece := os.read(process.stdout.fileno(), 1 << 16):
        output += piece
        time.sleep(0.001)
    assert list(map(int, re.findall(rb"\[worker 0\] (\d+)", output))) == list(range(1, LINES + 1))


def test_a_stalled_reader_is_told_how_much_it_lost(unread, tmp_path):
    process = unread(FLOOD)
    wait_until((tmp_path / "printed").exists, "the worker to get past its output")
    output = process.stdout.read()
    dropped = int(re.search(rb"shardstep: (\d+) lines were dropped", output)[1])
    assert output.count(b"[worker 0]") + dropped == LINES
    assert process.wait(PATIENCE) == 0
