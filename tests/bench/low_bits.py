"""The links workload with fewer bits on the wire, and with local steps."""

import dataclasses
import os
import sys
from functools import partial

import torch

import shardstep
from tests.bench import contender, kills, report
from tests.bench.lineup import TUNED, ours, run_race, tuned_ddp
from tests.bench.links import BUCKETS, FOUR_AND_FOUR, LINKS, slow_hosts
from tests.bench.network import Network
from tests.bench.turns import Contender

PERIOD = 100
FRAGMENTS, DELAY = 4, 20
ALONE = "Each worker alone, with its optimizer"
TORCHFT = f"torchft's DiLoCo, fp32, a delay of {DELAY}"


def int8(plan):
    labels = [f"Shardstep, int8{how}" for how in (", on servers", ", on workers", ", the backend")]
    variables = {"SHARDSTEP_WIRE": "int8"}
    with Network() as network:
        workers, servers = slow_hosts(network, 4, 4)
        (backend,) = tuned_ddp(LINKS, BUCKETS[:1], labels[2], backend="shardstep")
        contenders = [
            *tuned_ddp(LINKS, BUCKETS),
            ours(labels[0], LINKS, servers, variables),
            Contender(labels[1], contender.on_workers, LINKS, servers, variables),
            dataclasses.replace(backend, servers=servers, variables=variables),
        ]
        setting = f"{FOUR_AND_FOUR}, CUBIC, Adam"
        results = run_race("links-int8", setting, plan, contenders, steps=3, workers=workers)
    results.compare("links, int8", labels[0], "tuned DDP", TUNED, 3.5)
    results.compare("links, int8, clipped, on workers", labels[1], "tuned DDP", TUNED)
    results.compare("links, int8, the backend", labels[2], "tuned DDP", TUNED)


def _measure_periods(measure, workload, model, optimizer):
    step = contender.stepper(workload, model, optimizer)
    measure(lambda: [step() for _ in range(PERIOD)])


def _adam(model):
    return torch.optim.Adam(model.parameters(), fused=True)


def _alone(workload, measure):
    model = workload.model()
    _measure_periods(measure, workload, model, _adam(model))


def _local_steps(workload, measure, **settings):
    model = workload.model()
    settings |= {"local_steps": PERIOD, "fragments": FRAGMENTS}
    with shardstep.DistributedOptimizer(model, _adam(model), mode="local", **settings) as optimizer:
        _measure_periods(measure, workload, model, optimizer)


def _torchft(workload, measure, addresses):
    from torchft.local_sgd import DiLoCo

    model = workload.model()
    inner = _adam(model)
    lighthouse, own = os.environ["SHARDSTEP_SERVERS"], addresses[shardstep.rank()]
    # The replicas start from one seed. Copying the first one's weights would go by the host's name,
    # which the namespaces share.
    settings = {"min_replica_size": len(addresses), "use_async_quorum": False, "init_sync": False}
    manager = kills.torchft_manager(model, inner, lighthouse, own, 60, **settings)
    layers = model[::2]
    fragments = [layers[:1], layers[1:3], layers[3:4], layers[4:]]
    outer = [torch.optim.SGD(each.parameters(), 0.7, 0.9, nesterov=True) for each in fragments]

    def check():
        assert manager.batches_committed() >= len(addresses) * manager.current_step() > 0

    with DiLoCo(
        manager,
        fragments,
        inner,
        outer,
        PERIOD,
        fragment_sync_delay=DELAY,
        fragment_update_alpha=0.5,
    ):
        _measure_periods(partial(measure, settle=check), workload, model, inner)


def local_steps(plan):
    kills.require_torchft()
    labels = {
        "fp32": f"Shardstep, local steps, fp32, a delay of {DELAY}",
        "int4": "Shardstep, local steps, int4, a delay of 5",
        "waiting": "Shardstep, local steps, int4, no delay",
    }
    periodic = partial(Contender, workload=LINKS, steps_in_a_call=PERIOD)
    with Network() as network:
        workers, servers = slow_hosts(network, 4, 4)
        lighthouse = (sys.executable, "-m", "tests.bench.kills", "lighthouse", str(len(workers)))
        peer = partial(_torchft, addresses=[each.address for each in workers])
        contenders = [
            periodic(ALONE, _alone, tuned_malloc=True),
            *tuned_ddp(LINKS, BUCKETS),
            periodic(
                TORCHFT, peer, servers=servers[:1], server_command=lighthouse, tuned_malloc=True
            ),
            periodic(labels["fp32"], partial(_local_steps, delay=DELAY), servers=servers),
            periodic(labels["int4"], partial(_local_steps, wire="int4", delay=5), servers=servers),
            periodic(labels["waiting"], partial(_local_steps, wire="int4"), servers=servers),
        ]
        setting = (
            f"{FOUR_AND_FOUR}, CUBIC, Adam. Except under DDP, a measured step is the mean "
            f"of {PERIOD} steps, with {FRAGMENTS} fragments"
        )
        results = run_race("links-local", setting, plan, contenders, steps=1, workers=workers)
    report.table(
        ["", "Steps a second", "kB that a worker sends for a step"],
        [
            [label, f"{1 / each.median:.2f}", f"{each.bytes_a_step / 1e3:,.0f}"]
            for label, each in results.items()
        ],
    )
    results.compare("links, local steps, int4", labels["int4"], "tuned DDP", TUNED, 15)
    results.compare("links, local steps, int4", labels["int4"], "computing alone", ALONE, 0.9)
    results.compare(
        "links, local steps, int4, no delay", labels["waiting"], "computing alone", ALONE, 0.9
    )
    results.compare("links, local steps, int4", labels["int4"], "torchft's DiLoCo", TORCHFT)
    results.compare("links, local steps, fp32", labels["fp32"], "torchft's DiLoCo", TORCHFT)
