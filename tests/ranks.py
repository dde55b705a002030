"""Worker processes that many tests share."""

import multiprocessing.connection
import os
import pickle
import secrets
import traceback

import torch.distributed as dist

from tests.fork_server import CONTEXT, become_a_worker
from tests.processes import PATIENCE, clean_environment


def _serve(connection, backend, rank, world_size, store, variables):
    become_a_worker(variables | {"RANK": str(rank), "WORLD_SIZE": str(world_size)})
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=world_size)
    # Plain pickle throughout: multiprocessing's own would put tensors in shared memory.
    while True:
        try:
            os.environ["SHARDSTEP_JOB"], function, arguments = pickle.loads(connection.recv_bytes())
        except EOFError:
            return dist.destroy_process_group()
        try:
            reply = (function(*arguments), None)
        except BaseException:
            reply = (None, traceback.format_exc())
        connection.send_bytes(pickle.dumps(reply))


class Ranks:
    """`size` processes in one process group, with the environment that `shardstep run` gives."""

    def __init__(self, size, servers, folder, backend="gloo", nodes=None, **variables):
        """`nodes` gives each rank's, as torchrun numbers them. By default all are on one."""
        self._nodes = nodes or [0] * size
        self.size = size
        self._folder = folder
        self._backend = backend
        self._variables = clean_environment(
            SHARDSTEP_SERVERS=servers, GLOO_SOCKET_IFNAME="lo", **variables
        )
        self._name = secrets.token_hex(4)
        self._calls = 0
        self._members = []

    def _start(self):
        store = self._folder / f"store-{self._name}-{self._calls}"
        for rank in range(self.size):
            ours, theirs = CONTEXT.Pipe()
            variables = self._variables | {"GROUP_RANK": str(self._nodes[rank])}
            arguments = (theirs, self._backend, rank, self.size, store, variables)
            process = CONTEXT.Process(target=_serve, args=arguments)
            process.start()
            theirs.close()
            self._members.append((process, ours))

    def run(self, function, *arguments):
        """Calls `function` on every rank, under a fresh job name, and returns the results."""
        self._calls += 1
        if not self._members:
            self._start()
        try:
            request = pickle.dumps((f"job-{self._name}-{self._calls}", function, arguments))
            for _, connection in self._members:
                connection.send_bytes(request)
            return self._collect()
        except BaseException:
            self.close(patience=0)  # The other ranks may be stuck in a collective.
            raise

    def _collect(self):
        waiting = {connection: rank for rank, (_, connection) in enumerate(self._members)}
        results = [None] * self.size
        while waiting:
            ready = multiprocessing.connection.wait(waiting, 3 * PATIENCE)
            assert ready, f"ranks {list(waiting.values())} did not answer"
            for connection in ready:
                rank = waiting.pop(connection)
                results[rank], failure = pickle.loads(connection.recv_bytes())
                assert failure is None, f"on rank {rank}:\n{failure}"
        return results

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self, patience=PATIENCE):
        for _, connection in self._members:
            connection.close()
        for process, _ in self._members:
            process.join(patience)
            process.kill()
            process.join()
        self._members = []
