"""What Hogwild and bf16 on the wire do to the accuracy of the Fashion-MNIST demo."""

import re
import tempfile

from tests.bench import report
from tests.bench.race import PATIENCE, TUNING
from tests.processes import BIN, Host

DEMO = "--model cnn --data /usr/share/datasets/fashion-mnist --epochs 3 --schedule cosine"
# An asynchronous step is one worker's batch, so an epoch has twice the steps of half the size.
DEMO_RATES = {"sync": "--lr 3e-3 --warmup 50", "async": "--lr 2e-3 --warmup 100"}
SETTING = "The Fashion-MNIST demo, 2 servers, 2 workers, one run"


def hogwild(_plan):
    report.title("hogwild-accuracy", SETTING)
    accuracy, output = {}, {}
    for mode in DEMO_RATES:
        accuracy[mode], output[mode] = _demo(mode)
    rows = [[mode, f"`{rates}`", f"{accuracy[mode]:.2f}%"] for mode, rates in DEMO_RATES.items()]
    report.table(["Mode", "Rates", "Test accuracy"], rows)
    for line in re.findall(r"rank \d+ staleness: .*", output["async"]):
        report.note(line)
    report.verdict("accuracy lost", accuracy["sync"] - accuracy["async"], " points", at_most=1.5)


def bf16(_plan):
    report.title("bf16-accuracy", SETTING)
    accuracy, digest = {}, {}
    for wire in ("fp32", "bf16"):
        accuracy[wire], output = _demo("sync", SHARDSTEP_WIRE=wire)
        digest[wire] = re.search(r"weight digest: (\w+)", output)[1]
    assert digest["fp32"] != digest["bf16"], "SHARDSTEP_WIRE=bf16 changed no bit of the weights"
    report.table(["Wire", "Test accuracy"], [[w, f"{each:.2f}%"] for w, each in accuracy.items()])
    report.verdict("difference", abs(accuracy["fp32"] - accuracy["bf16"]), " points", at_most=0.5)


def _demo(mode, **variables):
    """The final accuracy in percent, and all that was printed."""
    launcher = (BIN / "shardstep", "run", "--servers", 2, "--workers", 2, "--mode", mode, "--")
    flags = f"{DEMO} {DEMO_RATES[mode]} --eval-every 1000000".split()
    with tempfile.TemporaryDirectory() as folder, Host(folder) as host:
        demo = host.start(*launcher, BIN / "shardstep-worker", *flags, **TUNING | variables)
        output = demo.succeeds(PATIENCE)
    return 100 * float(re.findall(r"test accuracy: ([\d.]+)", output)[-1]), output
