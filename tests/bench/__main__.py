"""make bench: Shardstep beside its peers, on the same cores and in the same run.

Each benchmark's latest result is kept in build/bench/. SHARDSTEP_* variables that tune Shardstep
are passed on to it, except where a contender sets its own.
"""

import argparse
import json
import re
import signal
import sys
import time
from functools import partial
from pathlib import Path

import torch

from tests.bench import (
    accuracy,
    elastic,
    hogwild,
    kills,
    links,
    loading,
    low_bits,
    quality,
    remote,
    replicas,
    report,
    server,
    sparse,
    speed,
)
from tests.bench.checkpoint_tool import checkpoint_tool
from tests.bench.checkpoints import checkpoints
from tests.bench.race import CORES, TUNING
from tests.bench.report import page
from tests.bench.report.chart import HEADLINE_BENCHMARKS, chart, headline_chart
from tests.bench.report.loss_plot import plot
from tests.bench.turns import Plan
from tests.processes import ROOT

RESULTS = ROOT / "build" / "bench"
PAGE = ROOT / "docs" / "performance.md"

TAKING_TURNS = {
    "dense": speed.dense,
    "dense-clipped": speed.dense_clipped,
    "links": links.cubic,
    "links-bbr": links.bbr,
    "links-delay": links.delayed,
    "links-variants": links.variants,
    "links-hosts": links.shared_hosts,
    "links-sleeping": links.sleeping,
    "links-int8": low_bits.int8,
    "links-local": low_bits.local_steps,
    "resnet-18": partial(speed.compute_bound, "resnet-18", "ResNet-18", 1.0),
    "gpt": partial(speed.compute_bound, "gpt", "4-layer GPT", 1.05),
    "latency": speed.latency,
    "many-tensors": speed.many_tensors,
    "scale": speed.scale,
    "connections": links.connections,
    "remote": remote.round_trips,
}
BENCHMARKS = TAKING_TURNS | {
    "idle": server.idle,
    "bf16-accuracy": accuracy.bf16,
    "quality": quality.quality,
    "time-to-loss": quality.time_to_loss,
    "dense-c++": speed.dense_from_cpp,
    "kernel": server.kernel,
    "memory": server.memory,
    "staging": server.staging,
    "coordinator": server.coordinator,
    "checkpoints": lambda plan: checkpoints(plan.rounds),
    "checkpoint-tool": lambda plan: checkpoint_tool(plan.rounds),
    "hogwild-accuracy": accuracy.hogwild,
    "hogwild-straggler": lambda plan: hogwild.straggler(plan.rounds),
    "sparse": lambda plan: sparse.sparse(plan.rounds),
    "spill": lambda plan: sparse.spill(plan.rounds),
    "elastic-failures": lambda plan: elastic.failures(plan.rounds),
    "elastic-kills": kills.kills,
    "elastic-straggler": lambda plan: elastic.straggler(plan.rounds),
    "elastic-loading": lambda plan: loading.loading(plan.rounds),
    "replicas": replicas.replicas,
}


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{CORES} cores{f' of {model[1]}' if model else ''}, torch {torch.__version__}"


def run(name, plan):
    began = time.monotonic()
    try:
        with report.recording() as record:
            BENCHMARKS[name](plan)
            if TUNING:
                report.note(f"run with {' '.join(map('='.join, TUNING.items()))}")
    except report.Skipped as why:
        print(f"\n{name}: SKIPPED, since {why}")
        return
    print(f"  took {time.monotonic() - began:.0f} s", flush=True)
    if not plan.only:  # Ratios are within one run, so part of a run cannot replace a whole one.
        record |= {"machine": machine(), "date": time.strftime("%Y-%m-%d %H:%M")}
        RESULTS.mkdir(parents=True, exist_ok=True)
        (RESULTS / f"{name}.json").write_text(json.dumps(record, indent=1) + "\n")


def write():
    paths = {name: RESULTS / f"{name}.json" for name in BENCHMARKS}
    records = {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}
    old = PAGE.read_text()
    sections = {name: page.section(name, record) for name, record in records.items()}
    if speeds := [speed for record in records.values() for speed in record["speeds"]]:
        missing = [name for name in BENCHMARKS if name not in records]
        sections["summary"] = page.summary(records, missing, page.headings(old))
        PAGE.with_suffix(".svg").write_text(chart(speeds))
    if lacking := HEADLINE_BENCHMARKS - records.keys():
        print(f"\nspeed.svg is left as it is, since it needs: {' '.join(sorted(lacking))}")
    else:
        shown = {name: records[name] for name in HEADLINE_BENCHMARKS}
        PAGE.with_name("speed.svg").write_text(headline_chart(shown, page.machines(shown)))
    if "quality" in records:
        plot(records["quality"]["curves"], PAGE.with_name("quality.svg"))
    text, unmarked = page.rewrite(old, sections)
    PAGE.write_text(text)
    print(f"\n{PAGE}: rewrote {len(sections) - len(unmarked)} sections")
    if unmarked:
        print(f"  it has no <!-- bench NAME --> for: {' '.join(unmarked)}")


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.bench", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of: {' '.join(BENCHMARKS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--link-use", action="store_true", help="draws how full each shaped link is during a turn"
    )
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="SUBSTRING",
        help="runs the contenders with this in their label, and keeps no result; may be repeated",
    )
    choice.add_argument(
        "--write",
        action="store_true",
        help="then rewrites docs/performance.md's tables and chart from all the results kept",
    )
    choice.add_argument("--write-only", action="store_true", help="the same, but runs nothing")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if unknown := set(arguments.names) - BENCHMARKS.keys():
        parser.error(f"no benchmark is named {unknown.pop()}")
    if arguments.only and not set(arguments.names or BENCHMARKS) <= TAKING_TURNS.keys():
        parser.error(f"--only needs benchmarks from among: {' '.join(TAKING_TURNS)}")
    return arguments


def main():
    arguments = parse_arguments()
    # Unwinding ends the processes and removes the network namespaces.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    for name, value in TUNING.items():
        print(f"passing on {name}={value}")
    for name in [] if arguments.write_only else arguments.names or BENCHMARKS:
        run(name, Plan(arguments.rounds, arguments.only, arguments.link_use))
    if arguments.write or arguments.write_only:
        write()


if __name__ == "__main__":
    main()
