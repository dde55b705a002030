"""A real model whose workers are killed, beside torchft. Nothing is modelled by sleeping.

A worker is: python -m tests.bench.kills KIND ADDRESS. It prints the time of each batch that counts.
"""

import importlib.util
import itertools
import secrets
import statistics
import sys
import tempfile
import time
from datetime import timedelta

import torch
import torch.distributed as dist

import shardstep
from tests.bench import contender, report
from tests.bench.race import THREADS, TUNED_MALLOC, WORKERS, numbers
from tests.bench.workloads import WORKLOADS
from tests.processes import Host, wait_until

WORKLOAD = WORKLOADS["resnet-18"]
KILL_EVERY = 30
"""Seconds."""
TORCHFT = "torchft==0.2.0 'opentelemetry-sdk==1.39.*'"
"""It imports a logging handler that the newest opentelemetry-sdk lacks."""
KINDS = {"shardstep": "Shardstep", "torchft": "torchft"}


def _shardstep(address):
    model = WORKLOAD.model()
    stock = torch.optim.Adam(model.parameters())
    with shardstep.DistributedOptimizer(model, stock, servers=address, slots=WORKERS) as optimizer:
        step = contender.stepper(WORKLOAD, model, optimizer)
        for _ in optimizer.job.slots(2**31):
            step()
            print("batch", time.monotonic(), flush=True)


def require_torchft():
    if importlib.util.find_spec("torchft") is None:
        raise report.Skipped(f"it needs torchft: .venv/bin/pip install {TORCHFT}")


def torchft_manager(model, stock, lighthouse, own_address, timeout, **settings):
    import torchft

    store = dist.TCPStore(own_address, 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timeout=timedelta(seconds=timeout)),
        load_state_dict=lambda both: (
            model.load_state_dict(both[0]),
            stock.load_state_dict(both[1]),
        ),
        state_dict=lambda: (model.state_dict(), stock.state_dict()),
        rank=0,
        world_size=1,
        store_addr=own_address,
        store_port=store.port,
        lighthouse_addr=lighthouse,
        replica_id=secrets.token_hex(4),
        hostname=own_address,
        **settings,
    )
    manager.store = store  # It must live as long.
    return manager


def _torchft(address):
    import torchft

    model = WORKLOAD.model()
    stock = torch.optim.Adam(model.parameters(), fused=True)
    manager = torchft_manager(model, stock, address, "127.0.0.1", 5, min_replica_size=1)

    class Surviving(torchft.DistributedDataParallel):
        """torchft's own hook waits likewise, and then fails an assertion if the peer has died."""

        @staticmethod
        def _comm_hook(state, bucket):
            state.allreduce(bucket.buffer()).wait()
            done = torch.futures.Future()
            done.set_result(bucket.buffer())
            return done

    wrapped = Surviving(manager, model)
    step = contender.stepper(WORKLOAD, wrapped, torchft.Optimizer(manager, stock))
    while True:
        before = manager.batches_committed()
        step()
        if manager.is_participating() and manager.batches_committed() > before:
            print("batch", time.monotonic(), flush=True)


def _lighthouse(fewest_replicas, address):
    from torchft.coordination import LighthouseServer

    # Its defaults wait 5 s for a silent replica, and a minute for a late one. That suits a run in
    # which none is lost.
    hasty = {"join_timeout_ms": 1000, "heartbeat_timeout_ms": 1000}
    server = LighthouseServer(
        f"{address}:0", int(fewest_replicas), **hasty if fewest_replicas == "1" else {}
    )
    print(f"listening on http://{address}:{server.address().rpartition(':')[2]}", flush=True)
    time.sleep(10**6)


def _rates(kind, rounds):
    """Batches a second in periods without a kill, and in periods that begin with one."""
    with tempfile.TemporaryDirectory() as folder, Host(folder) as host:

        def start(*arguments):
            command = (sys.executable, "-m", "tests.bench.kills", *arguments)
            variables = {"OMP_NUM_THREADS": THREADS, "GLOO_SOCKET_IFNAME": "lo"} | TUNED_MALLOC
            return host.start(*command, **variables)

        if kind == "shardstep":
            address = host.server().address
        else:
            address = start("lighthouse", "1", "127.0.0.1").expect(r"listening on (\S+)\n")[1]
        workers = [start(kind, address) for _ in range(WORKERS)]
        wait_until(lambda: all(each.output.count("batch") > 5 for each in workers), "the start")
        marks = [time.monotonic()]
        for kills in [False, True] * rounds:
            if kills:
                workers[-WORKERS].kill()
                workers.append(start(kind, address))
            time.sleep(KILL_EVERY)
            marks.append(time.monotonic())
        for each in workers[-WORKERS:]:
            assert each.running(), each.output[-4000:]
        done = numbers("batch", "".join(each.output for each in workers))
    rates = [sum(a <= t < b for t in done) / (b - a) for a, b in itertools.pairwise(marks)]
    return statistics.median(rates[::2]), statistics.median(rates[1::2])


def kills(plan):
    require_torchft()
    report.title(
        "elastic-kills",
        f"ResNet-18 on {WORKERS} workers. In every other period of {KILL_EVERY} s one is killed, "
        f"and a new process takes its place. Medians of {plan.rounds} periods each",
    )
    rates = {kind: _rates(kind, plan.rounds) for kind in KINDS}
    report.table(
        ["", "Batches a second, undisturbed", "With a kill", "Kept"],
        [[KINDS[k], f"{a:.2f}", f"{b:.2f}", f"{b / a:.0%}"] for k, (a, b) in rates.items()],
    )
    calm, killed = rates["shardstep"]
    report.verdict("share of its undisturbed speed", 100 * killed / calm, "%", 90)
    report.speed("elastic ResNet-18, a kill every 30 s", "torchft", killed / rates["torchft"][1])


if __name__ == "__main__":
    {"shardstep": _shardstep, "torchft": _torchft, "lighthouse": _lighthouse}[sys.argv[1]](
        *sys.argv[2:]
    )
