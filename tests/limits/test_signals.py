"""A server loses nothing to a signal, or to whoever reads its output."""

import fcntl
import json
import os
import re
import signal
import subprocess

import pytest

from tests.processes import BIN, PATIENCE, clean_environment, reserved_port, tool


def train(host, address, *flags, **variables):
    return host.start(BIN / "light-worker", "--servers", address, *flags, **variables)


def saved_step(folder):
    (job,) = tool("jobs", "list", "--json", "--data-dir", folder, program="shardstep")
    return job["step"]


def start_with_hangup(host, folder, hangup):
    flags = ("--listen", 0, "--data-dir", folder, "--log-level", "info")
    server = host.start("env", f"--{hangup}-signal=HUP", BIN / "shardstep-server", *flags)
    server.address = server.expect(r"listening on (\S+)\n")[1]
    return server


@pytest.mark.parametrize("name", ["INT", "TERM", "HUP", "QUIT", "XCPU", "ALRM", "PWR"])
def test_a_signal_to_stop_saves_first(host, tmp_path, name):
    server = start_with_hangup(host, tmp_path, "default")
    train(host, server.address, "--endless").expect("step 5\n")
    server.signal(signal.Signals[f"SIG{name}"])
    assert f"before stopping, on SIG{name}" in server.succeeds()
    assert saved_step(tmp_path) >= 4


def test_other_signals_stop_nothing(host, tmp_path):
    server = start_with_hangup(host, tmp_path, "ignore")
    worker = train(host, server.address, "--endless")
    worker.expect("step 5\n")
    for name in ["HUP", "PIPE", "XFSZ", "TTOU", "URG", "WINCH", "TSTP", "CONT", "USR1", "USR2"]:
        server.signal(signal.Signals[f"SIG{name}"])
    server.expect("saving every job, on SIGUSR1")
    server.expect("saving every job, on SIGUSR2")
    worker.signal(signal.SIGUSR1)
    assert "has the right weights" in worker.succeeds()


@pytest.fixture
def piped(host, tmp_path):
    """Starts a server whose output goes to a pipe that is full. Its `reader` is the other end."""

    def start(*flags, redirections="", blocking=True):
        read_end, write_end = os.pipe()
        os.write(write_end, b"\n" * fcntl.fcntl(write_end, fcntl.F_SETPIPE_SZ, 4096))
        os.set_blocking(write_end, blocking)
        address = f"127.0.0.1:{host.enter_context(reserved_port())}"
        command = [BIN / "shardstep-server", "--listen", address, "--data-dir", tmp_path, *flags]
        server = subprocess.Popen(
            ["sh", "-c", f'exec "$@" {redirections}', "sh", *command],
            env=clean_environment(),
            stdout=write_end,
            stderr=write_end,
        )
        os.close(write_end)
        host.callback(server.wait)
        host.callback(server.kill)
        server.address, server.reader = address, host.enter_context(os.fdopen(read_end))
        return server

    return start


@pytest.mark.parametrize("reader", ["gone", "stalled", "never there"])
def test_a_server_trains_and_saves_without_a_reader(host, piped, tmp_path, reader):
    server = piped(redirections="<&- >&- 2>&-" if reader == "never there" else "")
    if reader == "gone":
        server.reader.close()
    train(host, server.address, "--endless").expect("step 5\n")
    server.terminate()
    assert server.wait(PATIENCE) == 0
    assert saved_step(tmp_path) >= 4
    assert all(b"listening" not in file.read_bytes() for file in tmp_path.glob("server.*"))


@pytest.mark.parametrize("blocking", [True, False])
def test_a_reader_that_comes_back_gets_every_line(host, piped, blocking):
    server = piped("--log-format", "json", blocking=blocking)
    train(host, server.address, "--jobs", 20).succeeds()
    server.terminate()
    first, *lines = server.reader.read().strip().splitlines()
    assert first == f"listening on {server.address}"
    log = "\n".join(json.loads(line)["message"] for line in lines)
    assert set(re.findall(r'"light-(\d+)": closed', log)) == set(map(str, range(20)))
