"""Real Shardstep processes for tests and benchmarks."""

import contextlib
import json
import os
import re
import socket
import subprocess
import threading
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BIN = Path(os.environ.get("SHARDSTEP_TEST_BIN", ROOT / "build" / "bin"))
PATIENCE = 120
"""Seconds. It only turns a hang into a failure, and no test waits it out."""

_JOB_VARIABLES = re.compile(r"SHARDSTEP_.*|SLURM_.*|RANK|WORLD_SIZE|JOB_COMPLETION_INDEX")


def clean_environment(**extra):
    inherited = {k: v for k, v in os.environ.items() if not _JOB_VARIABLES.fullmatch(k)}
    path = os.pathsep.join(filter(None, [str(ROOT), inherited.get("PYTHONPATH")]))
    variables = inherited | {"OMP_NUM_THREADS": "1", "PYTHONPATH": path} | extra
    return {name: str(value) for name, value in variables.items() if value is not None}


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return result


@contextlib.contextmanager
def reserved_port():
    """A loopback port that refuses connections, and that only a server told to can take."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


class Process:
    """A child whose standard output and error are collected together."""

    def __init__(self, *command, **variables):
        self._popen = subprocess.Popen(
            [str(word) for word in command],
            env=clean_environment(**variables),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        self.pid = self._popen.pid
        self.output = ""
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with self._popen.stdout as lines:
            for line in lines:
                self.output += line

    def expect(self, pattern):
        """Waits for output that matches, and returns the match."""

        def find():
            ended = not self._reader.is_alive()
            match = re.search(pattern, self.output)
            assert match or not ended, f"no {pattern!r} in:\n{self.output}"
            return match

        return wait_until(find, repr(pattern))

    def wait(self, patience=PATIENCE):
        code = self._popen.wait(patience)
        self._reader.join(patience)
        return code

    def succeeds(self, patience=PATIENCE):
        assert self.wait(patience) == 0, self.output
        return self.output

    def fails(self, code, *phrases):
        assert self.wait() == code, self.output
        for phrase in phrases:
            assert phrase in self.output, self.output

    def running(self):
        return self._popen.poll() is None

    def signal(self, number):
        self._popen.send_signal(number)

    def kill(self):
        self._popen.kill()
        self._popen.wait()

    def memory(self, field):
        """A line of /proc/PID/status, such as VmHWM, in bytes."""
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(re.search(rf"{field}:\s*(\d+) kB", status)[1]) * 1024


class Host(contextlib.ExitStack):
    """Starts processes, and kills those that are left when it closes."""

    def __init__(self, folder):
        super().__init__()
        self._folder = Path(folder)
        self._servers = 0

    def start(self, *command, **variables):
        process = Process(*command, **variables)
        self.callback(process.kill)
        return process

    def launch_server(self, *flags, listen="127.0.0.1:0", folder=None):
        if folder is None:
            folder = self._folder / f"server-{self._servers}"
            self._servers += 1
        server = self.start(
            BIN / "shardstep-server", "--listen", listen, "--data-dir", folder, *flags
        )
        server.folder = folder
        return server

    def server(self, *flags, **keywords):
        """A server that is listening at its `address`."""
        server = self.launch_server(*flags, **keywords)
        server.address = server.expect(r"listening on (\S+)\n")[1]
        return server

    def cluster(self, count, *flags):
        return ",".join(self.server(*flags).address for _ in range(count))

    def workers(self, count, *command, **variables):
        return [
            self.start(*command, RANK=rank, WORLD_SIZE=count, **variables) for rank in range(count)
        ]


def tool(*arguments, program="shardstep-ckpt", code=0):
    """Runs a command that ends by itself, and returns what it printed, parsed if it is JSON."""
    words = [str(word) for word in (BIN / program, *arguments)]
    result = subprocess.run(
        words, env=clean_environment(), capture_output=True, text=True, timeout=PATIENCE
    )
    assert result.returncode == code, result.stdout + result.stderr
    return json.loads(result.stdout) if "--json" in words else result.stdout + result.stderr
