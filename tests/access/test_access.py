"""Tokens and keys: who gets in, what the others are told, and where secrets never show."""

import json
import socket
import stat
from pathlib import Path

import pytest
from torch import nn, optim

import shardstep
from tests.processes import BIN, tool
from tests.proxy import Proxy

DENIED = 77


def keygen(*arguments, code=0):
    return tool("keygen", *arguments, program="shardstep", code=code)


@pytest.fixture
def secrets(tmp_path):
    """Two clusters' worth, and a client that the first one's servers have not been told of."""
    for name in ("ours", "theirs"):
        keygen(tmp_path / name)
        keygen("--token", tmp_path / name / "token")
    known = (tmp_path / "ours/server.key").read_text()
    keygen(tmp_path / "ours", "--client", "late")
    (tmp_path / "ours/server.key").rename(tmp_path / "ours/newer-server.key")
    (tmp_path / "ours/server.key").write_text(known)
    return tmp_path


def flag(folder, file):
    return [] if not file else ["--key-file" if ".key" in file else "--token-file", folder / file]


def one_step(servers, **settings):
    model = nn.Linear(2, 2)
    stock = optim.SGD(model.parameters())
    with shardstep.DistributedOptimizer(model, stock, servers=servers, **settings) as optimizer:
        optimizer.step()
    return optimizer.job.step


def argument(folder, file):
    return {} if not file else {"key_file" if ".key" in file else "token_file": folder / file}


@pytest.mark.parametrize(
    ("servers_have", "right", "wrong", "why"),
    [
        ("ours/token", "ours/token", None, "needs a token, and none is given"),
        ("ours/token", "ours/token", "theirs/token", "has another token"),
        ("ours/token", "ours/token", "ours/client.key", "needs a token, and a key is given"),
        ("ours/server.key", "ours/client.key", None, "needs a key, and none is given"),
        ("ours/server.key", "ours/client.key", "ours/token", "needs a key, and a token is given"),
        ("ours/server.key", "ours/client.key", "ours/late.key", "not have this key among"),
        (
            "ours/newer-server.key",
            "ours/late.key",
            "theirs/client.key",
            "another `shardstep keygen`",
        ),
        (None, None, "ours/token", "has no access control, and a token is given"),
        (None, None, "ours/client.key", "has no access control, and a key is given"),
    ],
)
def test_the_wrong_secret_reads_and_changes_nothing_and_is_told_why(
    host, secrets, servers_have, right, wrong, why
):
    servers = host.cluster(2, *flag(secrets, servers_have))
    assert one_step(servers, job="private", **argument(secrets, right)) == 1

    with pytest.raises(shardstep.AccessError, match=why):
        one_step(servers, job="private", timeout=10**6, **argument(secrets, wrong))
    with pytest.raises(shardstep.AccessError, match=why):
        shardstep.load_weights(
            nn.Linear(2, 2), servers=servers, job="private", **argument(secrets, wrong)
        )
    for command in (
        ["status"],
        ["jobs", "list"],
        ["jobs", "stop", "private"],
        ["jobs", "delete", "private"],
    ):
        said = tool(
            *command, "--servers", servers, *flag(secrets, wrong), program="shardstep", code=DENIED
        )
        assert why in said
        assert "private" not in said

    listing = ["jobs", "list", "--json", "--servers", servers, *flag(secrets, right)]
    assert [(job["name"], job["step"]) for job in tool(*listing, program="shardstep")] == [
        ("private", 1)
    ]
    where = {"servers": servers, "job": "private", **argument(secrets, right)}
    assert shardstep.load_weights(nn.Linear(2, 2), **where) == 1


@pytest.mark.parametrize(("kind", "is_readable"), [("token", True), ("key", False)])
def test_only_keys_hide_the_traffic(host, secrets, kind, is_readable):
    files = {"token": ("ours/token", "ours/token"), "key": ("ours/server.key", "ours/client.key")}
    server = host.server(*flag(secrets, files[kind][0]))
    with Proxy(server.address, record=True) as proxy:
        one_step(proxy.address, job="a-telling-name", **argument(secrets, files[kind][1]))
    assert (b"a-telling-name" in proxy.recording) == is_readable


@pytest.mark.parametrize("kind", ["TOKEN", "KEY"])
def test_secrets_from_the_environment_show_in_no_log_or_command_line(host, secrets, images, kind):
    names = ("token", "token") if kind == "TOKEN" else ("server.key", "client.key")
    texts = [(secrets / "ours" / name).read_text() for name in names]
    words = [text.strip() if kind == "TOKEN" else json.loads(text)["secret"] for text in texts]
    variable = f"SHARDSTEP_{kind}"
    server = host.start(
        *(BIN / "shardstep-server", "--listen", "127.0.0.1:0", "--data-dir", secrets / "data"),
        **{variable: texts[0]},
    )
    address = server.expect(r"listening on (\S+)\n")[1]
    trainer = (BIN / "shardstep-worker", "--model", "mlp", "--data", images, "--steps", 2)
    said = host.start(*trainer, SHARDSTEP_SERVERS=address, **{variable: texts[1]}).succeeds()
    # Damaged, and in the place of a file's name.
    for variables in ({variable: texts[1][:-3] + " x"}, {variable + "_FILE": texts[1]}):
        command = host.start(BIN / "shardstep", "status", "--servers", address, **variables)
        command.fails(64)
        said += command.output
    said += server.output + Path(f"/proc/{server.pid}/cmdline").read_text()
    assert not any(word[:20] in said for word in words)


def test_listening_beyond_loopback_needs_a_secret_or_insecure(host, secrets):
    host.launch_server(listen="*:0").fails(64, "--token-file", "--insecure")
    host.launch_server("--http", "*:0").fails(64, "--insecure")
    host.server("--insecure", listen="*:0").expect("warning: there is no access control")
    assert "warning" not in host.server(*flag(secrets, "ours/token"), listen="*:0").output


def test_a_peer_that_skips_the_handshake_is_dropped(host, secrets):
    """The oldest ZMTP has no security at all, and ZeroMQ would speak it if it were let."""
    server = host.server(*flag(secrets, "ours/token"))
    name, port = server.address.split(":")
    with socket.create_connection((name, int(port)), timeout=60) as peer:
        peer.sendall(b"\x01\x00" + b"\x06\x00hello")
        answer = b"".join(iter(lambda: peer.recv(4096), b""))
    assert b"SSTP" not in answer
    assert "refused a request" not in server.output


@pytest.mark.parametrize(
    "retype", [lambda text: "\ufeff" + text.replace("\n", "\r\n"), lambda text: text.strip()]
)
def test_files_may_have_been_through_an_editor(host, secrets, retype):
    for ours, theirs in [("token", "token"), ("server.key", "client.key")]:
        server = host.server(*flag(secrets / "ours", ours))
        copy = secrets / f"copy-{theirs}"
        copy.write_bytes(retype((secrets / "ours" / theirs).read_text()).encode())
        assert one_step(server.address, **argument(secrets, copy.name)) == 1


def test_bad_secrets_are_refused_by_name(host, secrets):
    (secrets / "short").write_text("hunter2")
    (secrets / "newer.key").write_text('{"format": 2}')
    (secrets / "edited.key").write_text('{\n  "format": 1,\n}')
    for flags, phrase in [
        (flag(secrets, "edited.key"), "not valid JSON at line 3"),
        (flag(secrets, "short"), "16 to 255"),
        (flag(secrets, "missing"), "No such file"),
        (flag(secrets, "newer.key"), "format 2"),
        (["--key-file", secrets / "ours/token"], "is not a key"),
        (flag(secrets, "ours/client.key"), "the key is a client's"),
        (flag(secrets, "ours/token") + flag(secrets, "ours/server.key"), "one or the other"),
    ]:
        host.launch_server(*flags).fails(64, phrase)


def test_keygen_keeps_secrets_private_and_overwrites_none(secrets):
    folder = secrets / "theirs"
    before = {path: path.read_text() for path in folder.iterdir()}
    assert {stat.S_IMODE(path.stat().st_mode) for path in before} == {0o600}
    assert "exists" in keygen(folder, code=64)
    assert "exists" in keygen("--token", folder / "token", code=64)
    assert "already" in keygen(folder, "--client", "client", code=64)
    assert "exists" in keygen(folder, "--client", "server", code=64)
    assert "letters" in keygen(folder, "--client", "../out", code=64)
    assert {path: path.read_text() for path in folder.iterdir()} == before
