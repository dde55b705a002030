"""Training from Python against DDP, between hosts on slow links."""

from functools import partial

from tests.bench import contender, echo, report
from tests.bench.lineup import (
    BACKEND,
    ON_WORKERS,
    OURS,
    OVERLAP,
    TUNED,
    compute_alone,
    ours,
    run_race,
    tuned_ddp,
    with_stock_clipping,
)
from tests.bench.network import MEGABITS, Network
from tests.bench.race import WORKERS
from tests.bench.turns import Contender
from tests.bench.workloads import WORKLOADS

LINKS = WORKLOADS["links"]
BUCKETS = (4, 25)
"""MiB: a layer each, and all in one."""
FLOOR = "Bare TCP streams, echoed"
CLIPPED_DDP = "DDP with stock clipping, tuned"
LOOSE = "Shardstep, clipping that does not bind"
TIGHT = "Shardstep, clipping that always binds"
ELASTIC = "Shardstep, elastic"
FOUR_AND_FOUR = f"4 worker hosts and 4 server hosts at {MEGABITS} Mbit/s each way"


def slow_hosts(network, *counts):
    return ([network.slow_host() for _ in range(count)] for count in counts)


def _floor(servers):
    return Contender(FLOOR, echo.take_part, LINKS, servers, server_command=echo.COMMAND)


def _clipped(label, max_norm, servers):
    train = partial(contender.clipped_on_servers, max_norm=max_norm)
    return Contender(label, train, LINKS, servers)


def _real_jobs(servers):
    return [
        _floor(servers),
        *tuned_ddp(LINKS, BUCKETS),
        *tuned_ddp(LINKS, BUCKETS[:1], CLIPPED_DDP, clips=True),
        ours(OURS, LINKS, servers),
        *with_stock_clipping(LINKS, BUCKETS[:1], servers),
        _clipped(LOOSE, 1e3, servers),
        Contender(ELASTIC, contender.elastic, LINKS, servers),
    ]


def _compare_real_jobs(results, name, allowance):
    for what, label, peer, target in (
        ("", OURS, TUNED, 1.42),
        (", clipped, the backend", BACKEND, CLIPPED_DDP, 1.35),
        (", clipped, on workers", ON_WORKERS, CLIPPED_DDP, 1.35),
        (", clipping that does not bind", LOOSE, CLIPPED_DDP, 1.35),
        (", elastic", ELASTIC, TUNED, 1.3),
    ):
        results.compare(name + what, label, "tuned DDP", peer, round(target - allowance, 2))
    _compare_floor(results)


def _compare_floor(results):
    if (floor := results.best(FLOOR)) and (peer := results.best(TUNED)):
        report.note(f"bare TCP, speed over tuned DDP: {peer / floor:.2f}x")


def cubic(plan):
    with Network("cubic") as network:
        workers, servers = slow_hosts(network, 4, 4)
        contenders = [compute_alone(LINKS), *_real_jobs(servers), _clipped(TIGHT, 1e-6, servers)]
        setting = f"{FOUR_AND_FOUR}, CUBIC, Adam"
        results = run_race("links", setting, plan, contenders, steps=3, workers=workers)
    report.note(f"the model crosses one link in {LINKS.parameter_bytes() * 8e-3 / MEGABITS:.0f} ms")
    _compare_real_jobs(results, "links", 0)
    results.compare("links, clipping that always binds", TIGHT, "tuned DDP", CLIPPED_DDP)


def bbr(plan):
    with Network("bbr") as network:
        workers, servers = slow_hosts(network, 4, 4)
        setting = f"{FOUR_AND_FOUR}, BBR, Adam"
        results = run_race("links-bbr", setting, plan, _real_jobs(servers), 3, workers=workers)
    _compare_real_jobs(results, "links, BBR", 0.1)


def delayed(plan):
    with Network(round_trip=0.02) as network:
        workers, servers = slow_hosts(network, 4, 4)
        contenders = [
            _floor(servers),
            *tuned_ddp(LINKS, BUCKETS),
            ours(OURS, LINKS, servers),
            Contender(ELASTIC, contender.elastic, LINKS, servers),
        ]
        setting = f"{FOUR_AND_FOUR}, 20 ms more in each round trip, CUBIC, Adam"
        results = run_race("links-delay", setting, plan, contenders, steps=3, workers=workers)
    results.compare("links, 20 ms", OURS, "tuned DDP", TUNED, 1.3)
    results.compare("links, 20 ms, elastic", ELASTIC, "tuned DDP", TUNED)
    _compare_floor(results)


def variants(plan):
    half, bf16, beside = "DDP, 16-bit hook", "Shardstep, bf16", "Shardstep, servers on worker hosts"
    with Network() as network:
        workers, servers = slow_hosts(network, 4, 4)
        contenders = [
            *tuned_ddp(LINKS, BUCKETS),
            *tuned_ddp(LINKS, BUCKETS[:1], f"{half}, fp16", hook=contender.fp16_hook),
            *tuned_ddp(LINKS, BUCKETS[:1], f"{half}, bf16", hook=contender.bf16_hook),
            ours(OVERLAP, LINKS, servers, overlap=True),
            ours(bf16, LINKS, servers, {"SHARDSTEP_WIRE": "bf16"}),
            ours(beside, LINKS, workers),
        ]
        setting = f"{FOUR_AND_FOUR}, CUBIC, Adam"
        results = run_race("links-variants", setting, plan, contenders, steps=3, workers=workers)
    results.compare("links, overlap", OVERLAP, "tuned DDP", TUNED)
    results.compare("links, bf16", bf16, "DDP with a 16-bit hook", half, 1.25)
    results.compare("links, servers on worker hosts", beside, "tuned DDP", TUNED, 0.95)


def shared_hosts(plan):
    apart = "Shardstep, no sums on the hosts"
    with Network() as network:
        hosts, servers = slow_hosts(network, 2, 2)
        contenders = [
            *tuned_ddp(LINKS, BUCKETS),
            ours(OURS, LINKS, servers),
            *with_stock_clipping(LINKS, BUCKETS[:1], servers),
            ours(apart, LINKS, servers, {"SHARDSTEP_HOST_SUMS": "off"}),
        ]
        setting = f"2 hosts of 3 workers and 2 server hosts at {MEGABITS} Mbit/s, CUBIC, Adam"
        workers = [host for host in hosts for _ in range(3)]
        results = run_race("links-hosts", setting, plan, contenders, steps=3, workers=workers)
    results.compare("2 hosts of 3", OURS, "tuned DDP", TUNED, 1.3)
    results.compare("2 hosts of 3, clipped, the backend", BACKEND, "tuned DDP", TUNED)
    results.compare("2 hosts of 3, clipped, on workers", ON_WORKERS, "tuned DDP", TUNED)


def sleeping(plan):
    workload = WORKLOADS["links-sleeping"]
    with Network() as network:
        workers, servers = slow_hosts(network, 4, 4)
        contenders = [
            compute_alone(workload),
            *tuned_ddp(workload, BUCKETS[:1]),
            ours(OURS, workload, servers),
            ours(OVERLAP, workload, servers, overlap=True),
            *with_stock_clipping(workload, BUCKETS[:1], servers),
        ]
        setting = f"{FOUR_AND_FOUR}, CUBIC, Adam"
        results = run_race("links-sleeping", setting, plan, contenders, steps=3, workers=workers)
    results.compare("links, long backward", OURS, "tuned DDP", TUNED)
    results.compare("links, long backward, overlap", OVERLAP, "tuned DDP", TUNED)
    results.compare("links, long backward, clipped, the backend", BACKEND, "tuned DDP", TUNED)
    results.compare("links, long backward, clipped, on workers", ON_WORKERS, "tuned DDP", TUNED)


def connections(plan):
    one, four = labels = ("Shardstep, 1 connection", "Shardstep, 4 connections")
    with Network() as network:
        workers = [network.host_with_slow_connections() for _ in range(WORKERS)]
        servers = [network.host()]
        contenders = [
            ours(label, LINKS, servers, {"SHARDSTEP_CONNECTIONS": count})
            for label, count in zip(labels, (1, 4), strict=True)
        ]
        setting = f"{WORKERS} workers, 1 server, {MEGABITS} Mbit/s each way for each connection"
        results = run_race("connections", setting, plan, contenders, steps=3, workers=workers)
    if one in results and four in results:
        ratio = results[one].median / results[four].median
        report.note(f"4 connections, speed over 1: {ratio:.2f}x")
