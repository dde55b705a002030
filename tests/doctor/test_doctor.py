"""`shardstep doctor`, on hosts and servers that are each wrong in one way."""

import json
import shutil
import socket
import sys
import threading

import pytest
import torch

import shardstep
from shardstep import _doctor
from tests.processes import BIN, ROOT, reserved_port, tool
from tests.proxy import Proxy
from tests.watch.watched import job_when, start_server, start_worker


class Report:
    def __init__(self, host, *flags, code=0, under="", **variables):
        """`under` is shell code to run first."""
        command = (BIN / "shardstep", "doctor", "--json", *flags)
        run = host.start("bash", "-c", f'{under}\nexec "$@"', "bash", *command, **variables)
        assert run.wait() == code, run.output
        self.findings = json.loads(run.output[run.output.index("{") :])["findings"]
        for finding in self.findings:
            assert (finding["level"] == "ok") == (finding["remedy"] is None), finding

    def shows(self, check, level, *phrases, subject=""):
        (finding,) = (f for f in self.findings if f["check"] == check and subject in f["subject"])
        assert finding["level"] == level, finding
        for phrase in phrases:
            assert phrase in f"{finding['detail']} {finding['remedy']}", finding


def on_servers(host, servers, *flags, **keywords):
    return Report(host, "--no-python", "--no-rate", "--servers", servers, *flags, **keywords)


def test_a_sound_host_and_cluster_pass_and_are_left_as_they_were(host):
    servers = host.cluster(3)
    report = Report(host, "--python", sys.executable, SHARDSTEP_SERVERS=servers)
    report.shows("python", "ok", shardstep.__version__, sys.executable)
    report.shows("torch", "ok", torch.__version__)
    report.shows("cuda", "ok")
    report.shows("shared memory", "ok")
    for address in servers.split(","):
        for check in ("reach", "version", "access", "room"):
            report.shows(check, "ok", subject=address)
        report.shows("transport", "ok", "shared memory", subject=address)
    assert sum("Mbit/s" in finding["detail"] for finding in report.findings) == 3
    report.shows("servers", "ok", "3 of 3", "outlives any one")
    assert tool("jobs", "list", "--servers", servers, "--json", program="shardstep") == []
    status = tool("status", "--servers", servers, "--json", program="shardstep")
    assert [server["refused_requests"] for server in status["servers"]] == [0, 0, 0]


def test_the_text_puts_each_remedy_under_its_finding(host):
    with reserved_port() as port:
        flags = ("--no-python", "--servers", f"127.0.0.1:{port}")
        lines = tool("doctor", *flags, program="shardstep", code=69).splitlines()
    at = lines.index(f"server 127.0.0.1:{port}")
    assert lines[at + 1].split()[:2] == ["failure", "reach"]
    assert "--listen" in lines[at + 2]
    assert lines[-1].startswith("2 failed")


def test_without_servers_only_the_host_is_checked(host):
    assert {finding["subject"] for finding in Report(host, "--no-python").findings} == {"this host"}


def test_an_interpreter_that_is_missing_or_lacks_a_package_is_named(host, tmp_path):
    Report(host, "--python", "/no/python", code=69).shows("python", "failure", "/no/python")
    Report(host, "--python", shutil.which("true"), code=69).shows("python", "failure", "--python")
    (tmp_path / "torch.py").write_text("raise ImportError('libcudnn.so.9: \\x1b[2J is missing')")
    flags = ("doctor", "--python", sys.executable)
    run = host.start(BIN / "shardstep", *flags, PYTHONPATH=tmp_path)
    run.fails(69, r"libcudnn.so.9: \x1b[2J is missing", "Install torch")


@pytest.mark.parametrize(
    ("limit", "check", "remedy"),
    [
        ("-Sn 128", "descriptors", "ulimit -n 256"),
        ("-n 4096", "descriptors", "hard limit to 18432"),
        ("-f 1024", "shared memory", "ulimit -f unlimited"),
    ],
)
def test_a_low_limit_is_a_warning(host, limit, check, remedy):
    report = Report(host, "--no-python", under=f"ulimit {limit}")
    if limit == "-Sn 128" and "hard limit" in str(report.findings):
        pytest.skip("this host's own hard limit is low, and is reported first")
    report.shows(check, "warning", remedy)


def test_a_worker_trains_with_the_descriptors_that_it_is_told_to_have(host):
    servers = host.cluster(4, "--shared-memory", 0)
    remedy = str(on_servers(host, servers, under="ulimit -Sn 64").findings)
    if "hard limit" in remedy:
        pytest.skip("this host's own hard limit is low, and is reported first")
    limit = remedy.partition("ulimit -n ")[2].partition("`")[0]
    script = f'ulimit -n {limit} && exec "$@"'
    command = ("bash", "-c", script, "bash", sys.executable, ROOT / "examples" / "with_ddp.py")
    with reserved_port() as port:
        variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "SHARDSTEP_CONNECTIONS": 4}
        host.workers(1, *command, SHARDSTEP_SERVERS=servers, **variables)[0].succeeds()


def test_one_absent_server_does_not_hide_the_others(host):
    with reserved_port() as port:
        server = host.server().address
        report = on_servers(host, f"127.0.0.1:{port},{server}", code=69)
    report.shows("reach", "failure", "refuse", "firewall", subject=f":{port}")
    report.shows("reach", "ok", subject=server)
    report.shows("servers", "failure", "1 of 2")


def test_a_missing_secret_fails_and_the_right_one_passes(host, tmp_path):
    tool("keygen", tmp_path, program="shardstep")
    server = host.server("--key-file", tmp_path / "server.key").address
    on_servers(host, server, code=77).shows("access", "failure", "--key-file")
    on_servers(host, server, "--key-file", tmp_path / "client.key").shows("access", "ok", "key")


def test_a_server_that_is_listed_twice_is_noticed(host):
    server = host.server().address
    with Proxy(server) as twin:
        report = on_servers(host, f"{server},{twin.address}", code=64)
    report.shows("server list", "failure", server, twin.address)


def test_a_local_server_without_shared_memory_is_a_warning(host):
    server = host.server("--shared-memory", 0).address
    on_servers(host, server).shows("transport", "warning", "--shared-memory")


def test_a_server_that_takes_no_more_jobs_fails(host, images):
    server = start_server(host, "--max-jobs", 1)
    start_worker(host, images, [server], "first")
    job_when(server, "first", lambda job: job.get("state") == "running")
    report = on_servers(host, server.address, code=69)
    report.shows("room", "failure", "--max-jobs")
    report.shows("servers", "failure", "0 of 1")


def test_a_link_that_drops_large_messages_is_told_from_a_dead_server(host):
    name, port = host.server().address.split(":")

    def pass_small(source, sink):
        with source, sink:
            try:
                while data := source.recv(2**16):
                    if len(data) > 4096:
                        while source.recv(2**16):
                            pass
                        return
                    sink.sendall(data)
            except OSError:
                pass

    with socket.create_server(("127.0.0.1", 0)) as listener:

        def relay():
            near, far = listener.accept()[0], socket.create_connection((name, int(port)))
            threading.Thread(target=pass_small, args=(far.dup(), near.dup()), daemon=True).start()
            pass_small(near, far)

        threading.Thread(target=relay, daemon=True).start()
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        report = Report(host, "--no-python", "--servers", address, code=69)
    report.shows("reach", "ok")
    report.shows("link", "failure", "MTU")


# No test host has a GPU, so these stand in for what torch and the driver would say.


@pytest.fixture
def with_driver(monkeypatch, tmp_path):
    monkeypatch.setattr(_doctor, "NVIDIA_DRIVER", tmp_path)


@pytest.mark.parametrize(("built_for", "remedy"), [(None, "built for CUDA"), ("13.0", "CUDA 13.0")])
def test_a_driver_that_torch_cannot_use_is_a_warning(with_driver, monkeypatch, built_for, remedy):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", built_for)
    finding = _doctor.check_cuda()
    assert finding.level == "warning"
    assert remedy in finding.remedy


def test_a_gpu_that_shardstep_cannot_use_fails(with_driver, monkeypatch):
    if not (reason := shardstep._core.why_no_cuda()):
        pytest.skip("Shardstep can use this host's GPU")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a GPU")
    finding = _doctor.check_cuda()
    assert (finding.level, finding.detail) == ("failure", f"torch sees a GPU, but {reason}")


def test_a_gpu_that_does_not_start_is_a_finding(monkeypatch):
    def busy():
        raise RuntimeError("all devices are busy")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", busy)
    finding = _doctor.check_cuda()
    assert (finding.level, "all devices are busy" in finding.detail) == ("failure", True)


@pytest.mark.parametrize(("version", "level"), [("2.4.1", "failure"), ("2.10.0+cpu", "ok")])
def test_torch_is_held_to_the_oldest_version_that_the_package_asks_for(monkeypatch, version, level):
    assert f'"torch>={_doctor.OLDEST_TORCH}"' in (ROOT / "pyproject.toml").read_text()
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    assert _doctor.check_torch().level == level


def test_a_package_of_another_release_is_a_warning():
    assert _doctor.check_package("0.0.1").level == "warning"
