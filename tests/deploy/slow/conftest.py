import pytest

from tests.deploy.slow.machines import Site


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path) as site:
        yield site


@pytest.fixture(scope="module")
def shared_site(tmp_path_factory):
    """For daemons that serve all the tests of a file."""
    with Site(tmp_path_factory.mktemp("site")) as site:
        yield site
