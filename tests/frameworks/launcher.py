"""Starts ranks as torchrun does, as forks of one process that has imported the frameworks."""

import contextlib
import gc
import multiprocessing.connection
import os
import pickle
import pkgutil
import signal
import traceback

from tests.fork_server import CONTEXT, become_a_worker
from tests.processes import PATIENCE, clean_environment, reserved_port

_FORK = multiprocessing.get_context("fork")


def _be_rank(connection, variables, function, arguments, keywords):
    os.environ.update({name: str(value) for name, value in variables.items()})
    try:
        reply = (function(*arguments, **keywords), None)
    except BaseException:
        reply = (None, f"on rank {variables['RANK']}:\n{traceback.format_exc()}")
    # Plain pickle throughout: multiprocessing's own would put tensors in shared memory.
    connection.send_bytes(pickle.dumps(reply))
    connection.recv_bytes()  # Rank 0 has the store, which slower ranks may still need.


def _launch(size, variables, *call):
    """Each rank's result and None, or None and the first failure."""
    waiting, results = {}, [None] * size
    with contextlib.ExitStack() as stack:
        port = stack.enter_context(reserved_port())
        variables |= {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_PORT": port}
        for rank in range(size):
            ours, theirs = _FORK.Pipe()
            own = variables | {"RANK": rank, "LOCAL_RANK": rank}
            process = _FORK.Process(target=_be_rank, args=(theirs, own, *call))
            process.start()
            theirs.close()
            stack.enter_context(ours)
            stack.callback(process.join)
            stack.callback(process.kill)
            waiting[ours] = rank
        while waiting:
            for connection in multiprocessing.connection.wait(waiting):
                rank = waiting.pop(connection)
                try:
                    results[rank], failure = pickle.loads(connection.recv_bytes())
                except EOFError:
                    failure = f"rank {rank} died"
                if failure is not None:
                    return None, failure
    return results, None


def _serve(connection, variables):
    os.setpgid(0, 0)
    become_a_worker(variables)
    while True:
        size, variables, name, *arguments = pickle.loads(connection.recv_bytes())
        function = pkgutil.resolve_name(f"tests.frameworks.scripts.{name}")
        gc.freeze()
        connection.send_bytes(pickle.dumps(_launch(size, variables, function, *arguments)))


class Launcher:
    """Every launch has new processes, since frameworks keep their settings in globals."""

    def __init__(self, servers):
        self._variables = clean_environment(
            SHARDSTEP_SERVERS=servers, MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo"
        )
        self._process = None

    def run(self, size, job, name, *arguments, patience=PATIENCE, **keywords):
        """Calls `name`, a "module:function" of the scripts, on every rank. Returns the results."""
        if self._process is None:
            self._connection, theirs = CONTEXT.Pipe()
            self._process = CONTEXT.Process(target=_serve, args=(theirs, self._variables))
            self._process.start()
            theirs.close()
        try:
            request = (size, {"SHARDSTEP_JOB": job}, name, arguments, keywords)
            self._connection.send_bytes(pickle.dumps(request))
            assert self._connection.poll(patience), f"{name} did not end"
            results, failure = pickle.loads(self._connection.recv_bytes())
        except BaseException:
            self.close()
            raise
        assert failure is None, failure
        return results

    def close(self):
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
            self._process.join()
            self._connection.close()
            self._process = None
