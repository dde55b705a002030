"""A client that sends what it is told to, and reads only when it is told to.

It speaks ZeroMQ's wire protocol itself, and flatc turns messages to and from JSON.
"""

import json
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.processes import PATIENCE, ROOT

_SCHEMA = ROOT / "common" / "wire" / "wire.fbs"
_MORE, _LONG, _COMMAND = 1, 2, 4


def _flatc(name, contents, *flags):
    with tempfile.TemporaryDirectory() as folder:
        given = Path(folder, name)
        given.write_bytes(contents)
        made = Path(folder, "made")
        subprocess.run(["flatc", "-o", made, *flags, given], check=True)
        return next(made.iterdir()).read_bytes()


def encode(kind, epoch=0, version=1, **fields):
    envelope = {"version": version, "epoch": epoch, "body_type": kind, "body": fields}
    return _flatc("message.json", json.dumps(envelope).encode(), "--binary", _SCHEMA)


def decode(header):
    flags = ("--json", "--strict-json", "--defaults-json", _SCHEMA, "--")
    return json.loads(_flatc("message.bin", header, *flags))


def frame_start(size, flags=0):
    return bytes([flags | _LONG]) + size.to_bytes(8, "big")


def frames(*parts):
    """One message, as it goes on the wire."""
    flags = [_MORE] * (len(parts) - 1) + [0]
    return b"".join(frame_start(len(p), f) + p for p, f in zip(parts, flags, strict=True))


class RawClient:
    def __init__(self, address):
        self.address = address
        host, port = address.rsplit(":", 1)
        self.socket = socket.create_connection((host, int(port)), timeout=PATIENCE)
        ready = b"\5READY\13Socket-Type\0\0\0\6DEALER"
        greeting = (b"\xff" + bytes(8) + b"\x7f\3\0NULL").ljust(64, b"\0")
        self.socket.sendall(greeting + frame_start(len(ready), _COMMAND) + ready)
        # ZeroMQ hangs up on a message that comes before its own READY.
        try:
            self._read(64)
            if not (answer := self._read_frame()[1]).startswith(b"\5READY"):
                raise ConnectionRefusedError(answer)
        except ConnectionError:
            self.close()
            raise

    def close(self):
        self.socket.close()

    def send(self, kind, payload=None, **fields):
        parts = [encode(kind, **fields)] + ([] if payload is None else [payload])
        self.socket.sendall(frames(*parts))

    def _read(self, size):
        data = b""
        while len(data) < size:
            piece = self.socket.recv(size - len(data))
            if not piece:
                raise ConnectionResetError("the server hung up")
            data += piece
        return data

    def _read_frame(self):
        (flags,) = self._read(1)
        return flags, self._read(int.from_bytes(self._read(8 if flags & _LONG else 1), "big"))

    def next_header(self):
        parts = []
        while True:
            flags, part = self._read_frame()
            if flags & _COMMAND:
                continue
            parts.append(part)
            if not flags & _MORE:
                return parts[0]

    def receive(self, *kinds):
        """The next message of one of these kinds. No Failure may come before it."""
        while (message := decode(self.next_header()))["body_type"] not in kinds:
            assert message["body_type"] != "Failure", message
        return message

    def refusal(self):
        return self.receive("Failure")["body"]

    def describe_job(self, name, tensors=({"name": "t", "shape": [4]},), **changes):
        self.send("Hello")
        spec = {
            "name": name,
            "tensors": list(tensors),
            "world_size": 1,
            "chunk_bytes": 1 << 20,
            "timeout_ms": PATIENCE * 1000,
            "server_ids": [self.receive("Welcome")["body"]["server_id"]],
            "addresses": [self.address],
        }
        return spec | changes

    def start_job(self, spec):
        """Returns the Started, or the Failure."""
        self.send("Attach", spec=spec)
        answer = self.receive("Admitted", "Failure")
        if answer["body_type"] == "Failure":
            return answer
        self.send("Open", epoch=answer["epoch"], spec=spec)
        return self.receive("Started", "Failure")
