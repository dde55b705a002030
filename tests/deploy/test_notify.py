"""What a server tells systemd."""

import signal
import socket
import uuid

import pytest

from tests.processes import BIN, PATIENCE, reserved_port


@pytest.fixture(params=["path", "abstract"])
def manager(request, tmp_path_factory):
    """A socket such as systemd listens on, and its name as NOTIFY_SOCKET gives it."""
    path = tmp_path_factory.mktemp("notify") / "socket"
    name = str(path) if request.param == "path" else f"@shardstep-test-{uuid.uuid4()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind("\0" + name[1:] if request.param == "abstract" else name)
        listener.settimeout(PATIENCE)
        yield listener, name


def launch(host, folder, port, name):
    flags = ("--listen", f"127.0.0.1:{port}", "--data-dir", folder)
    return host.start(BIN / "shardstep-server", *flags, NOTIFY_SOCKET=name)


def test_a_server_is_listening_when_it_says_ready_and_says_when_it_stops(host, manager, tmp_path):
    listener, name = manager
    with reserved_port() as port:
        server = launch(host, tmp_path, port, name)
        assert b"READY=1" in listener.recv(4096).splitlines()
        socket.create_connection(("127.0.0.1", port)).close()
    server.signal(signal.SIGTERM)
    assert b"STOPPING=1" in listener.recv(4096).splitlines()
    server.succeeds()


def test_a_server_that_cannot_listen_never_says_ready(host, manager, tmp_path):
    listener, name = manager
    with socket.create_server(("127.0.0.1", 0)) as taken:
        launch(host, tmp_path, taken.getsockname()[1], name).fails(69)
    listener.setblocking(False)
    with pytest.raises(BlockingIOError):
        listener.recv(4096)
