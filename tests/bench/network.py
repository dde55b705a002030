"""Hosts on slow links, on one machine: network namespaces that are joined by a bridge."""

import contextlib
import ctypes
import os
import secrets
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from tests.bench.report import Skipped
from tests.processes import BIN

INTERFACE = "eth0"
MEGABITS = 200
_TBF = f"tbf rate {MEGABITS}mbit burst 128kb latency 50ms"
_CLONE_NEWNET = 0x40000000


class Place(NamedTuple):
    """A host. Without a namespace it is this one."""

    namespace: str | None = None
    address: str = "127.0.0.1"
    interface: str = "lo"

    def prefix(self):
        """What makes a command run there."""
        return ("ip", "netns", "exec", self.namespace) if self.namespace else ()

    def enter(self):
        """Moves this thread there, and the threads that it starts later."""
        if self.namespace:
            with open(f"/run/netns/{self.namespace}") as file:
                if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
                    raise OSError(ctypes.get_errno(), f"cannot enter {self.namespace}")


class Network(contextlib.ExitStack):
    """The bridge has a namespace too, so the machine's own network is never touched."""

    def __init__(self, congestion_control="cubic", round_trip=0.0):
        """`round_trip` is the seconds of delay that are added between any two hosts."""
        super().__init__()
        self._congestion_control = congestion_control
        self._round_trip = round_trip

    def __enter__(self):
        if os.geteuid() != 0 or not (shutil.which("ip") and shutil.which("tc")):
            raise Skipped("network namespaces need root, and ip and tc from iproute2")
        known = Path("/proc/sys/net/ipv4/tcp_available_congestion_control").read_text().split()
        if self._congestion_control not in known:
            raise Skipped(f"the kernel has no {self._congestion_control}")
        self._name = f"shardstep-bench-{secrets.token_hex(4)}"
        self._hosts = 0
        self._switch = None
        return super().__enter__()

    def host(self):
        """A new host on a link without a limit."""
        if self._switch is None:
            self._switch = self._namespace("switch")
            _batch("ip", self._switch, "link add name switch up type bridge")
        self._hosts += 1
        place = Place(self._namespace(self._hosts), f"10.0.0.{self._hosts}", INTERFACE)
        port = f"port{self._hosts}"
        _batch(
            *("ip", self._switch),
            f"link add {port} type veth peer name {INTERFACE} netns {place.namespace}",
            f"link set {port} up",
        )
        _batch("ip", self._switch, f"link set {self._delayed(port)} master switch up")
        _batch(
            *("ip", place.namespace),
            f"address add {place.address}/24 dev {INTERFACE}",
            f"link set {INTERFACE} up",
            "link set lo up",
            f"route replace 10.0.0.0/24 dev {INTERFACE} congctl {self._congestion_control}",
        )
        return place

    def _delayed(self, port):
        """The device on which what the host sends comes out, half a round trip later."""
        if not self._round_trip:
            return port
        near, far, joint = (f"{name}{self._hosts}" for name in ("near", "far", "joint"))
        microseconds = str(round(self._round_trip / 2 * 1e6))
        command = (*Place(self._switch).prefix(), BIN / "delay-line", microseconds, near, far)
        line = self.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        self.callback(line.kill)
        if (answer := line.stderr.readline().strip()) != "ready":
            raise Skipped(f"delay-line says: {answer}")
        _batch(
            *("ip", self._switch),
            f"link add name {joint} up type bridge",
            *(f"link set {each} master {joint} up" for each in (port, near)),
        )
        return far

    def slow_host(self):
        """A new host whose link carries MEGABITS each way."""
        place = self.host()
        _batch("tc", place.namespace, f"qdisc add dev {INTERFACE} root {_TBF}")
        _batch("tc", self._switch, f"qdisc add dev port{self._hosts} root {_TBF}")
        return place

    def host_with_slow_connections(self):
        """A new host where each connection that it dials carries MEGABITS each way."""
        place = self.host()
        # So few ports that each can have a class, and no two connections to a server share one.
        ports = range(40960, 40960 + 128)
        setting = "/proc/sys/net/ipv4/ip_local_port_range"
        _run(*place.prefix(), "tee", setting, lines=[f"{ports[0]} {ports[-1]}"])
        ends = (
            (place.namespace, INTERFACE, "sport"),
            (self._switch, f"port{self._hosts}", "dport"),
        )
        for namespace, device, field in ends:
            lines = [f"qdisc add dev {device} root handle 1: htb"]
            for port in ports:
                lines += [
                    f"class add dev {device} parent 1: classid 1:{port:x} htb "
                    f"rate {MEGABITS}mbit burst 128kb cburst 128kb quantum 65536",
                    f"filter add dev {device} parent 1: protocol ip prio 1 u32 "
                    f"match ip {field} {port} 0xffff flowid 1:{port:x}",
                ]
            _batch("tc", namespace, *lines)
        return place

    def _namespace(self, suffix):
        name = f"{self._name}-{suffix}"
        # First, so that no interruption can come between making it and knowing of it.
        self.callback(subprocess.run, ["ip", "netns", "delete", name], capture_output=True)
        _run("ip", "netns", "add", name)
        return name


def _batch(program, namespace, *lines):
    _run(program, "-netns", namespace, "-batch", "-", lines=lines)


def _run(*command, lines=()):
    text = "".join(f"{line}\n" for line in lines)
    result = subprocess.run(command, input=text, capture_output=True, text=True)
    if result.returncode != 0:
        raise Skipped(f"`{' '.join(command)}` failed: {' '.join(result.stderr.split())}")
