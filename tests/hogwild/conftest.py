import uuid

import pytest


@pytest.fixture
def settings(servers):
    """Those of an asynchronous job that no other test uses."""
    return {"servers": servers, "job": uuid.uuid4().hex, "mode": "async", "chunk_bytes": 16384}
