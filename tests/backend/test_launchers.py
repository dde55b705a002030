"""A whole script, in new interpreters."""

import re
import sys

from tests.processes import BIN, ROOT, reserved_port, tool

EXAMPLE = ROOT / "examples" / "with_ddp.py"


def test_shardstep_run_and_torchrun_give_the_same_bits_and_leave_no_job(host):
    launched = host.start(BIN / "shardstep", "run", "--workers", 2, "--", sys.executable, EXAMPLE)
    servers = host.cluster(3)
    with reserved_port() as port:
        torchrun = (sys.executable, "-m", "torch.distributed.run", "--master-port", port)
        runs = [
            launched,
            host.start(*torchrun, "--nproc-per-node", 2, EXAMPLE, SHARDSTEP_SERVERS=servers),
        ]
        first, second = (re.findall(r"mean loss (\S+)", run.succeeds()) for run in runs)
    assert first == second
    assert float(first[-1]) < float(first[0]) / 2
    assert tool("jobs", "list", "--servers", servers, "--json", program="shardstep") == []
