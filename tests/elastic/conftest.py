import functools

import pytest

from tests.elastic import script
from tests.elastic.cluster import Cluster, result
from tests.elastic.forks import Forked
from tests.processes import Host


@pytest.fixture
def cluster(host, tmp_path):
    return Cluster(host, tmp_path)


@pytest.fixture(scope="session")
def alone(tmp_path_factory):
    """The result after a number of steps by one worker and one server that nothing disturbs."""

    @functools.cache
    def result_after(steps, variant="plain"):
        with Host(tmp_path_factory.mktemp("alone")) as host:
            return result(Forked(host, script.train, steps, variant, servers=host.server().address))

    return result_after
