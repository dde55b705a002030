"""A TCP proxy on the loopback interface that records or breaks its connections."""

import contextlib
import random
import select
import socket
import threading


class Proxy:
    """Forwards to a server. With `mean_bytes` it cuts each connection after a random number."""

    def __init__(self, target, mean_bytes=2**60, seed=0, record=False):
        name, port = target.rsplit(":", 1)
        self._target = (name, int(port))
        self._mean_bytes = mean_bytes
        self._random = random.Random(seed)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.cuts = []
        self.forwarded = []
        self.recording = bytearray() if record else None
        self._sockets = []
        self._relays = []
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                ends = (self._listener.accept()[0], socket.create_connection(self._target))
                self._sockets += ends
                allowance = 1 + int(self._random.expovariate(1 / self._mean_bytes))
                relay = threading.Thread(target=self._relay, args=(*ends, allowance), daemon=True)
                self._relays.append(relay)
                relay.start()

    def _relay(self, worker, server, allowance):
        with contextlib.suppress(OSError), worker, server:
            for end in (worker, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            waiting = select.poll()
            for end in (worker, server):
                waiting.register(end, select.POLLIN)
            while allowance > 0:
                is_push = self._random.choice(waiting.poll())[0] == worker.fileno()
                source, sink = (worker, server) if is_push else (server, worker)
                if not (data := source.recv(min(allowance, 2**16))):
                    return
                self.forwarded.append(len(data))
                if self.recording is not None:
                    self.recording += data
                sink.sendall(data)
                allowance -= len(data)
            self.cuts.append("push" if is_push else "answer")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self._listener.close()
        for end in self._sockets:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        for relay in self._relays:
            relay.join()
