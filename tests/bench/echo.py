"""The floor for a step: bare TCP streams that carry a model's bytes to the servers and back.

A server is: python echo.py HOST.
"""

import os
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

COMMAND = (sys.executable, __file__)


def _echo(connection):
    buffer = memoryview(bytearray(1 << 18))
    with connection:
        while count := connection.recv_into(buffer):
            connection.sendall(buffer[:count])


def _without_delay(connection):
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def serve(host):
    with socket.create_server((host, 0)) as listener:
        print(f"listening on {host}:{listener.getsockname()[1]}", flush=True)
        while True:
            connection = _without_delay(listener.accept()[0])
            threading.Thread(target=_echo, args=(connection,), daemon=True).start()


def take_part(workload, measure):
    addresses = [each.split(":") for each in os.environ["SHARDSTEP_SERVERS"].split(",")]
    connections = [_without_delay(socket.create_connection(tuple(each))) for each in addresses]
    size = workload.parameter_bytes() // len(connections)
    share, back = bytes(size), bytearray(size)
    threads = ThreadPoolExecutor(2 * len(connections))

    def step():
        sends = [threads.submit(each.sendall, share) for each in connections]
        reads = [threads.submit(c.recv_into, back, size, socket.MSG_WAITALL) for c in connections]
        assert [each.result() for each in reads] == [size] * len(reads)
        for each in sends:
            each.result()

    measure(step)


if __name__ == "__main__":
    serve(sys.argv[1])
