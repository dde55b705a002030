"""Python workers that call a function, in a process from the fork server."""

import os
import subprocess
import sys
import threading

import shardstep
from tests.fork_server import CONTEXT, become_a_worker
from tests.processes import Process, clean_environment


def _main(output, variables, function, arguments, keywords):
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output.fileno(), stream.fileno())
        stream.reconfigure(line_buffering=True)
    become_a_worker(variables)
    try:
        function(*arguments, **keywords)
    except shardstep.Error as error:
        print(repr(error))
        sys.exit(error.exit_code)


class _Fork:
    """The part of subprocess.Popen that Process uses."""

    def __init__(self, *call):
        ours, theirs = CONTEXT.Pipe(duplex=False)
        with ours, theirs:
            self._process = CONTEXT.Process(target=_main, args=(theirs, *call))
            self._process.start()
            self.stdout = os.fdopen(os.dup(ours.fileno()), errors="replace")
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, patience=None):
        self._process.join(patience)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self._process.name, patience)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self._process.kill()


class Forked(Process):
    """A process of `host` that calls `function`. It exits as a script would on Shardstep errors."""

    def __init__(self, host, function, *arguments, variables=None, **keywords):
        self._popen = _Fork(clean_environment(**variables or {}), function, arguments, keywords)
        host.callback(self.kill)
        self.pid = self._popen.pid
        self.output = ""
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
