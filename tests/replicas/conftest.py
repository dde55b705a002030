import functools

import pytest

from tests.processes import Host
from tests.replicas.cluster import Cluster


@pytest.fixture
def cluster(host, tmp_path):
    return Cluster(host, tmp_path)


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """The result after a number of steps with no replica and no fault.

    The number of servers counts only where hosts take turns at rounding their sums to int8.
    """

    @functools.cache
    def result_after(kind, steps, servers=1):
        folder = tmp_path_factory.mktemp("undisturbed")
        with Host(folder) as host:
            cluster = Cluster(host, folder, size=servers)
            cluster.launch(kind, last=steps, replicas=1)
            return cluster.result()

    return result_after
