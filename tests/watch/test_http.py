import contextlib
import json
import signal
import socket
import time

import pytest

from tests.processes import PATIENCE, Host, tool
from tests.watch.watched import TOKEN, fetch, start_server

REPORTS = ["/status", "/metrics", "/timeline"]
OPEN_ROUTES = ["/", "/livez", "/readyz"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Host(tmp_path_factory.mktemp("http")) as host:
        yield start_server(host, "--memory", "1GiB", "--max-jobs", 7)


def connect(server):
    name, port = server.http.split(":")
    return socket.create_connection((name, int(port)), timeout=PATIENCE)


def exchange(server, request):
    with connect(server) as client, client.makefile("rb") as answer:
        client.sendall(request)
        return answer.read()


def statuses(server, routes, token=None, **headers):
    return {fetch(server, route, token, **headers).status for route in routes}


def secret_file(path, text):
    path.touch(0o600)
    path.write_text(text + "\n")
    return path


def test_a_server_with_no_workers_is_ready_and_describes_itself(server):
    assert statuses(server, OPEN_ROUTES + REPORTS) == {200}
    status = json.loads(fetch(server, "/status").text)
    expected = {
        "format": 1,
        "version": tool("--version", program="shardstep-server").split()[1],
        "address": server.address,
        "access": "none",
        "stopping": False,
        "memory_limit_bytes": 1 << 30,
        "job_limit": 7,
        "jobs": [],
    }
    assert {field: status[field] for field in expected} == expected


def test_it_is_read_only_and_names_its_routes(server):
    assert statuses(server, REPORTS, method="POST") == {405}
    missing = fetch(server, "/healthz")
    assert missing.status == 404 and "/livez" in missing.text
    head = exchange(server, b"HEAD /status HTTP/1.1\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 200") and head.endswith(b"\r\n\r\n")


def test_a_query_and_a_body_are_ignored(server):
    assert fetch(server, "/livez?probe=1").text == "ok\n"
    request = b"GET /livez HTTP/1.0\r\nContent-Length: 4\r\n\r\nbody"
    assert exchange(server, request).endswith(b"\r\n\r\nok\n")


def test_a_browser_may_run_only_the_script_of_the_page(server):
    page = fetch(server, "/")
    nonce = page.text.split('<script nonce="')[1].split('"')[0]
    assert f"script-src 'nonce-{nonce}';" in page.headers["Content-Security-Policy"]
    assert nonce not in fetch(server, "/").text
    for route in ["/", "/missing", *REPORTS]:
        headers = fetch(server, route).headers
        assert headers["X-Content-Type-Options"] == "nosniff"
        assert headers["Content-Security-Policy"].startswith("default-src 'none'")


def test_an_open_server_on_loopback_does_not_report_to_another_name(server):
    for name in ("site.example", "localhost.site.example:80", "127.0.0.1.site.example", "a b"):
        assert statuses(server, REPORTS, Host=name) == {403}
    for name in ("localhost", "LOCALHOST:9000", "127.0.0.1:1", "[::1]:7101", "[::1]"):
        assert statuses(server, REPORTS, Host=name) == {200}


def test_nonsense_and_oversized_requests_are_refused(server):
    assert exchange(server, b"\x00\xff nonsense\r\n\r\n").startswith(b"HTTP/1.1 400")
    assert exchange(server, b"\r\n\r\n").startswith(b"HTTP/1.1 400")
    endless = b"GET /livez HTTP/1.1\r\n" + b"Header: value\r\n" * 5000
    assert exchange(server, endless).startswith(b"HTTP/1.1 431")
    unsent_body = b"PUT /status HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n"
    assert exchange(server, unsent_body).startswith(b"HTTP/1.1 405")


def test_a_client_cannot_have_a_response_repeated_or_compressed(server):
    headers = {"Range": "bytes=" + ",".join(["0-"] * 2000), "Accept-Encoding": "br, gzip"}
    reply = fetch(server, "/livez", **headers)
    assert (reply.status, reply.text) == (200, "ok\n")


def test_idle_and_slow_clients_hold_up_neither_a_probe_nor_the_exit(host):
    server = start_server(host)
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(connect(server)) for _ in range(300)]
        for client in clients[-50:]:
            client.sendall(b"GET /livez HTTP/1.1\r\nUnfinished: ")
        start = time.monotonic()
        assert fetch(server, "/livez").status == 200
        assert all(client.recv(1) == b"" for client in clients[:-128])
        server.signal(signal.SIGTERM)
        server.succeeds()
        # A client has five seconds to ask.
        assert time.monotonic() - start < 4


def test_a_taken_port_is_named(host, server):
    host.launch_server("--http", server.http).fails(69, server.http, "is taken")


def test_reports_need_the_token_of_the_cluster(host, tmp_path):
    server = start_server(host, "--token-file", secret_file(tmp_path / "token", TOKEN))
    assert statuses(server, OPEN_ROUTES) == {200}
    for wrong in (None, "", TOKEN[:-1], TOKEN * 2, TOKEN.upper(), TOKEN.replace("%41", "A")):
        assert statuses(server, REPORTS, wrong) == {401}
    assert "needs a token" in fetch(server, "/status").text
    assert "token is wrong" in fetch(server, "/status", "other").text
    assert statuses(server, REPORTS, TOKEN, Host="any.example") == {200}
    assert TOKEN not in fetch(server, "/status", TOKEN).text + server.output


def test_an_http_token_takes_the_place_of_that_of_the_cluster(host, tmp_path):
    reader = "a-token-that-can-only-read"
    server = start_server(
        host,
        *("--token-file", secret_file(tmp_path / "token", TOKEN)),
        *("--http-token-file", secret_file(tmp_path / "reader", reader)),
    )
    assert statuses(server, REPORTS, reader) == {200}
    assert statuses(server, REPORTS, TOKEN) == {401}


def test_keys_with_no_http_token_lock_the_reports(host, tmp_path):
    tool("keygen", tmp_path / "keys", program="shardstep")
    server = start_server(host, "--key-file", tmp_path / "keys" / "server.key")
    assert statuses(server, OPEN_ROUTES) == {200}
    assert statuses(server, REPORTS, "anything") == {403}
    assert "--http-token-file" in fetch(server, "/metrics").text
