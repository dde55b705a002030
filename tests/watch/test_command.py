import json
import os
import pty
import subprocess

import pytest

from tests.processes import BIN, clean_environment, reserved_port, tool
from tests.watch.watched import TOKEN


def status(*flags, code=0):
    return tool("status", *flags, program="shardstep", code=code)


def test_a_server_that_is_down_is_shown_beside_the_others(host, tmp_path):
    live = host.server().address
    with reserved_port() as port:
        servers = ("--servers", f"127.0.0.1:{port},{live}")
        text = status(*servers, code=69)
        down, up = status(*servers, "--json", code=69)["servers"]
        status(*servers, "--timeline", tmp_path / "trace.json", code=69)
    assert f"server 127.0.0.1:{port}: no server" in text and f"server {live}: up" in text
    assert "no job is running" not in text and "no job is running" in status("--servers", live)
    assert "no server" in down["error"] and up["error"] is None
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"] == []


def test_it_needs_the_token(host, tmp_path):
    token = tmp_path / "token"
    token.touch(0o600)
    token.write_text(TOKEN)
    servers = ("--servers", host.server("--token-file", token).address)
    refusal = status(*servers, code=77)
    assert "token" in refusal and "memory" not in refusal
    assert "access token" in status(*servers, "--token-file", token)


def test_a_watch_of_json_gives_whole_lines_and_outlives_the_server(host):
    server = host.server()
    flags = ("--servers", server.address, "--watch", "--json", "--interval", 0.05)
    watch = host.start(BIN / "shardstep", "status", *flags)
    watch.expect(r"(.*\n){2}")
    server.kill()
    watch.expect(r'"error":"no server.*\n.*\n')
    first, second = (json.loads(line)["servers"][0] for line in watch.output.split("\n")[:2])
    assert first["uptime_seconds"] < second["uptime_seconds"]


def test_a_watch_redraws_only_a_terminal(host):
    command = [BIN / "shardstep", "status", "--watch", "--interval", "0.05"]
    variables = {"SHARDSTEP_SERVERS": host.server().address, "TERM": "xterm"}
    piped = host.start(*command, **variables)
    piped.expect(r"(?s)no job is running.*no job is running")
    assert "\x1b" not in piped.output

    screen, terminal = pty.openpty()
    host.callback(os.close, screen)
    watch = subprocess.Popen(command, env=clean_environment(**variables), stdout=terminal)
    host.enter_context(watch)
    host.callback(watch.kill)
    os.close(terminal)
    shown = b""
    while shown.count(b"no job is running") < 2:
        shown += os.read(screen, 4096)
    assert shown.count(b"\x1b[H\x1b[J") >= 2


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ((), "SHARDSTEP_SERVERS"),
        (("--watch", "--interval", 0), "--interval"),
        (("--watch", "--timeline", "trace.json"), "--watch"),
    ],
)
def test_a_bad_request_is_explained(flags, phrase):
    assert phrase in status(*flags, code=64)


def test_a_timeline_that_cannot_be_written_is_an_error(host, tmp_path):
    path = tmp_path / "missing" / "trace.json"
    assert str(path) in status("--servers", host.server().address, "--timeline", path, code=65)
