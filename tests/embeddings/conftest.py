import uuid

import pytest


@pytest.fixture
def settings(servers):
    """Those of a job of one worker that no other test uses."""
    return {"servers": servers, "job": uuid.uuid4().hex}
