"""A client asks and asks, and reads nothing. The fixture watches memory and an honest job."""

import re
import struct

import pytest

from tests.limits.raw_client import encode, frames


def expect_cut_off(guarded, client, requests):
    client.socket.sendall(requests)
    guarded.check_unharmed()
    # When at last it reads, it finds the reason behind what it was sent.
    unread = b""
    while not re.search(b"does not read the answers|without waiting for answers", unread):
        piece = client.socket.recv(1 << 20)
        assert piece, "the server hung up without a reason"
        unread = unread[-100:] + piece


@pytest.mark.parametrize("kind", ["Hello", "ListJobs", "Attach"])
def test_one_without_a_job_is_cut_off(guarded, kind):
    expect_cut_off(guarded, guarded.client(), frames(encode(kind)) * 600_000)


def test_one_that_fetches_weights_is_cut_off(guarded):
    client = guarded.client()
    tensors = [{"name": "t", "shape": [1 << 18]}]
    epoch = client.start_job(client.describe_job("greedy", tensors))["epoch"]
    client.send("Push", bytes(1 << 20), epoch=epoch, attempt=1, revision=1)
    commit = {"attempt": 1, "revisions": [1], "present": [1], "report": {"group_of": [-1]}}
    client.send("Commit", epoch=epoch, operation="SetWeights", **commit)
    client.receive("Done")
    expect_cut_off(guarded, client, frames(encode("Fetch", epoch=epoch, round=1)) * 100_000)


def test_one_that_looks_up_rows_is_cut_off(guarded):
    client = guarded.client()
    tensors = [{"name": "t", "shape": [4096], "kind": "Table"}]
    epoch = client.start_job(client.describe_job("greedy", tensors))["epoch"]
    ids = struct.pack("<64q", *range(64))  # Each answer is a MiB of its own.
    lookup = frames(encode("Lookup", epoch=epoch, tensors=[0], counts=[64]), ids)
    client.socket.sendall(lookup)
    client.receive("Rows")
    expect_cut_off(guarded, client, lookup * 10_000)
