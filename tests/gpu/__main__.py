"""gpu-check: proves the CUDA path on a GPU. Without one, it skips what needs one and says so.

It needs nothing but torch, so that it runs from the bundle.
"""

import collections
import functools
import re
import shutil
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch

import shardstep
from tests.backend.contract import CHECKS, run_check
from tests.backend.scripts import SCRIPTS
from tests.backend.sync_batch_norm import check_against_one_large_batch
from tests.bench.race import numbers, race
from tests.bench.report import verdict
from tests.parity.backends import (
    Ddp,
    DdpWithoutMasters,
    OnWorkers,
    Shardstep,
    assert_all_match,
    assert_close,
    run_case,
)
from tests.parity.cases import CASES, TOLERANCES
from tests.processes import BIN, ROOT, Host
from tests.ranks import Ranks


class Skipped(Exception):
    pass


def need_gpu():
    if not torch.cuda.is_available():
        raise Skipped("torch sees no GPU")


def device_tests(host, suite, *wrapper):
    output = host.start(*wrapper, BIN / "device-tests", f"--gtest_filter={suite}.*").succeeds()
    # torch has a GPU, so a skip here is a fault: a build without CUDA, or too old a driver.
    assert re.search(r"PASSED  \] [1-9]", output) and "SKIPPED" not in output, output


def parity(ranks, *devices, ours=Shardstep, theirs=Ddp):
    oracle = "cuda" if devices == ("cuda",) else "cpu"
    names = ["clipping"] if len(devices) > 1 else CASES
    failures = []
    for name in names:
        try:
            expected = ranks.run(run_case, theirs, CASES[name], oracle)[0]
            results = ranks.run(run_case, ours, CASES[name], *devices)
            assert_all_match(results, expected, TOLERANCES[name])
        except AssertionError as failure:
            failures.append(f"{name}: {failure}")
            if len(failures) == 5:  # Each may have cost a restart of the ranks.
                break
    assert not failures, "\n\n".join(failures)


def on_workers(ranks, device):
    parity(ranks, device, ours=OnWorkers, theirs=DdpWithoutMasters)


def backend(gloo, make_ranks, device):
    variables = {"SHARDSTEP_TEST_DEVICE": 1} if device == "test" else {}
    device = "cpu" if device == "test" else device
    with make_ranks("shardstep", **variables) as ours:
        for name in CHECKS:
            ours.run(run_check, name, device)
        ours.run(check_against_one_large_batch, device)
        for script in (CASES["clipping"], *SCRIPTS.values()):
            actual, expected = (each.run(run_case, Ddp, script, device)[0] for each in (ours, gloo))
            assert_close(actual, expected, 1e-5)


def sanitize(host):
    tool = shutil.which("compute-sanitizer")
    if tool is None:
        raise Skipped("compute-sanitizer is not on PATH")
    device_tests(host, "OnTheGpu", tool, "--error-exitcode=1")


def trainer(host):
    if not (BIN / "shardstep-worker").exists():
        raise Skipped("shardstep-worker is not built; run build-worker")
    output = host.start(
        *(BIN / "shardstep", "run", "--workers", 2, "--", "shardstep-worker", "--model", "gpt"),
        *("--data", ROOT / "tests" / "parity" / "cases.py", "--batch-size", 8, "--steps", 100),
        *("--device", "cuda", "--autocast"),
    ).succeeds()
    assert len(set(re.findall(r"weight digest: (\w+)", output))) == 1, output
    assert float(re.search(r"test loss: (\S+)", output)[1]) < 4, output


def copy_rates(host):
    output = host.start(BIN / "bench-copy", "cuda", 256).succeeds()
    for way in ("to_host", "to_device"):
        (ours,), (plain,) = (numbers(f"{who}_{way}", output) for who in ("staged", "plain"))
        print(f"  {way.replace('_', ' ')}: {ours:.1f} GB/s, and {plain:.1f} for a plain copy")
        verdict("share of the plain pinned rate", 100 * ours / plain, "%", at_least=80)


def step_times():
    for name in ("resnet-50", "gpt-2"):
        race(name, ["alone", "tuned-ddp", "shardstep"], rounds=1, steps=10, device="cuda")


def checks(host, ranks, make_ranks):
    """What to call each, whether it needs a GPU, and the check."""
    yield "staging on the test device", False, lambda: device_tests(host, "OnTheTestDevice")
    yield "parity with DDP on the test device", False, lambda: parity(ranks, "test")
    yield "stepping on workers, on the test device", False, lambda: on_workers(ranks, "test")
    yield "the backend on the test device", False, lambda: backend(ranks, make_ranks, "test")
    yield "kernels against the host's results", True, lambda: device_tests(host, "OnTheGpu")
    yield "compute-sanitizer", True, lambda: sanitize(host)
    yield "parity with DDP, two workers on one GPU", True, lambda: parity(ranks, "cuda")
    yield "a GPU and a CPU worker in one job", True, lambda: parity(ranks, "cuda", "cpu")
    yield "stepping on workers, on the GPU", True, lambda: on_workers(ranks, "cuda")
    yield "the backend on the GPU", True, lambda: backend(ranks, make_ranks, "cuda")
    yield "shardstep-worker on the GPU", True, lambda: trainer(host)
    yield "measuring copy rates", True, lambda: copy_rates(host)
    yield "measuring step times", True, step_times


def main():
    print(f"torch {torch.__version__}, shardstep from {Path(shardstep.__file__).parent}")
    counts = collections.Counter()
    with tempfile.TemporaryDirectory() as folder, Host(folder) as host:
        make_ranks = functools.partial(Ranks, 2, host.cluster(2), Path(folder))
        ranks = host.enter_context(make_ranks())
        for name, needs_gpu, check in checks(host, ranks, make_ranks):
            began = time.monotonic()
            try:
                if needs_gpu:
                    need_gpu()
                check()
                outcome, detail = "passed", f"{time.monotonic() - began:.0f} s"
            except Skipped as why:
                outcome, detail = "skipped", why
            except Exception:
                traceback.print_exc()
                outcome, detail = "failed", "see above"
            counts[outcome] += 1
            print(f"{outcome.upper():8} {name} ({detail})", flush=True)
    print(", ".join(f"{counts[outcome]} {outcome}" for outcome in ("passed", "failed", "skipped")))
    return 1 if counts["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
