"""Workers that torchrun starts."""

import re
import sys

from tests.deploy import train


def test_ranks_come_from_torchrun_and_its_restart_resumes_the_job(host, servers, tmp_path):
    # Forked workers share the launcher's import of torch.
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")
    flags = ("--local-addr=127.0.0.1", "--max-restarts=1", "--start-method=fork", "--run-path")
    script = (train.__file__, "--die-once", tmp_path / "died")
    variables = {"SHARDSTEP_SERVERS": servers, "SHARDSTEP_JOB": "torchrun", "TMPDIR": tmp_path}
    output = host.start(*torchrun, *flags, *script, **variables).succeeds()

    for rank in range(2):
        first, second = re.findall(rf"rank {rank} of 2 starts at step (\d+)", output)
        assert first == "0" and 8 <= int(second) <= 10, output
    one, other = train.digests(output)
    assert one == other
