"""What int8 and local steps do to a language model's loss, and how soon they reach one."""

import itertools
import statistics

from tests.bench import report
from tests.bench.language import SETTING, Run, learn
from tests.bench.links import slow_hosts
from tests.bench.network import MEGABITS, Network

SEEDS = {2: (0, 1, 2), 4: (0, 1)}
"""By the number of workers. The defaults were chosen on another."""
PERIOD = 16
KILL_EVERY = 5 * PERIOD
OFTEN = {"mode": "local", "wire": "int4", "local_steps": PERIOD}
DDP, INT8, KILLED = "DDP", "int8", f"One killed and replaced every {KILL_EVERY} steps"
LOCAL, SELDOM = f"{PERIOD} local steps, int4", "100 local steps, int4"
RUNS = {
    (2, DDP): {"options": None},
    (2, INT8): {"options": {"wire": "int8"}},
    (2, LOCAL): {"options": OFTEN},
    (2, SELDOM): {"options": OFTEN | {"local_steps": 100}},
    (4, DDP): {"options": None},
    (4, LOCAL): {"options": OFTEN},
    (4, KILLED): {"options": OFTEN, "kill_every": KILL_EVERY},
}


def quality(_plan):
    report.title("quality", f"{SETTING}. Validation loss in nats a byte")
    curves = {
        key: [learn(Run(workers=key[0], seed=seed, **settings)) for seed in SEEDS[key[0]]]
        for key, settings in RUNS.items()
    }
    finals = {key: [curve[-1][2] for curve in each] for key, each in curves.items()}

    def excess(workers, label, over=DDP):
        return 100 * (sum(finals[workers, label]) / sum(finals[workers, over]) - 1)

    report.table(
        ["", "Workers", "Each seed", "Mean", "Over DDP"],
        [
            [
                label,
                str(workers),
                ", ".join(f"{loss:.3f}" for loss in losses),
                f"{statistics.mean(losses):.3f}",
                f"{excess(workers, label):+.1f}%",
            ]
            for (workers, label), losses in finals.items()
        ],
    )
    report.verdict("int8, over DDP", excess(2, INT8), "%", at_most=1)
    for label in (LOCAL, SELDOM):
        report.verdict(f"{label}, 2 workers, over DDP", excess(2, label), "%", at_most=3)
    report.verdict("with kills, over the undisturbed run", excess(4, KILLED, LOCAL), "%", at_most=2)
    for (workers, label), each in curves.items():
        report.curves(f"{workers} workers", label, [[(s, loss) for s, _, loss in c] for c in each])


def _seconds_to(target, curve):
    for (_, before, high), (_, after, low) in itertools.pairwise(curve):
        if low <= target < high:
            return before + (after - before) * (high - target) / (high - low)
    raise AssertionError(f"the loss never came down to {target}: {curve}")


def time_to_loss(_plan):
    hosts = f"2 worker hosts and 2 server hosts at {MEGABITS} Mbit/s each way"
    report.title("time-to-loss", f"That GPT with seed 0, on {hosts}")
    with Network() as network:
        workers, servers = slow_hosts(network, 2, 2)
        where = {"worker_hosts": workers, "server_hosts": servers}
        curves = {label: learn(Run(**RUNS[2, label], **where)) for label in (DDP, LOCAL)}
    target = max(curve[-1][2] for curve in curves.values())
    took = {label: _seconds_to(target, curve) for label, curve in curves.items()}
    report.table(
        ["", "Final loss", "Seconds for all steps", f"Seconds to a loss of {target:.3f}"],
        [[k, f"{c[-1][2]:.3f}", f"{c[-1][1]:.0f}", f"{took[k]:.0f}"] for k, c in curves.items()],
    )
    report.speed("small GPT on links, time to a loss", "tuned DDP", took[DDP] / took[LOCAL], 5)
