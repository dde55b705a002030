"""examples/elastic.py."""

import re
import runpy
import sys

from tests.elastic.forks import Forked
from tests.processes import ROOT


def run_example():
    sys.argv = ["elastic.py", "--steps", "80"]
    runpy.run_path(str(ROOT / "examples" / "elastic.py"), run_name="__main__")


def test_it_learns_the_same_weights_on_one_worker_and_on_three(host, servers):
    workers = []
    for job, count in (("example-alone", 1), ("example-shared", 3)):
        variables = {"SHARDSTEP_SERVERS": servers, "SHARDSTEP_JOB": job, "SHARDSTEP_SLOTS": 4}
        workers += [Forked(host, run_example, variables=variables) for _ in range(count)]
    outputs = [worker.succeeds() for worker in workers]
    assert len({re.search(r"weight digest: (\w+)", output)[1] for output in outputs}) == 1
    assert float(re.search(r"step 80: test accuracy (\S+)", outputs[0])[1]) > 0.9
