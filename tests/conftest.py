import pytest

from tests.idx_files import write_image_folder
from tests.processes import Host
from tests.ranks import Ranks


@pytest.fixture
def host(tmp_path):
    with Host(tmp_path) as host:
        yield host


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    """Two servers that serve job after job for the whole run."""
    with Host(tmp_path_factory.mktemp("servers")) as host:
        yield host.cluster(2)


@pytest.fixture(scope="session")
def rank_groups(servers, tmp_path_factory):
    groups = {size: Ranks(size, servers, tmp_path_factory.mktemp("ranks")) for size in (2, 3)}
    yield groups
    for group in groups.values():
        group.close()


@pytest.fixture(params=[2, 3], ids="{}-workers".format)
def ranks(rank_groups, request):
    return rank_groups[request.param]


@pytest.fixture
def pair(rank_groups):
    return rank_groups[2]


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    return write_image_folder(tmp_path_factory.mktemp("images"))
