"""Each request is refused, while the fixture watches the server's memory and an honest job."""

import random
import re

import pytest

from tests.limits.raw_client import encode, frame_start, frames
from tests.processes import wait_until

USAGE, UNAVAILABLE, PROTOCOL = 64, 69, 76
FRAME_BYTES = 256 << 20


def expect_refusal(client, code, phrase):
    """Jobs here have a timeout as long as the test's patience, so no refusal comes from that."""
    refusal = client.refusal()
    assert phrase in refusal["text"]
    assert refusal["code"] == code
    assert len(refusal["text"]) < 2000


@pytest.mark.parametrize("size", [FRAME_BYTES + 1, (1 << 63) - 1])
def test_an_oversized_frame_ends_the_connection_before_it_is_sent(guarded, size):
    client = guarded.client()
    client.send("Hello")
    client.receive("Welcome")
    client.socket.sendall(frame_start(size))
    with pytest.raises(ConnectionError):
        client.next_header()


def test_nonsense_is_refused_and_the_connection_stays_usable(guarded):
    client = guarded.client()
    hello = encode("Hello")
    for message, phrase in [
        (frames(b""), "damaged"),
        (frames(random.Random(0).randbytes(1 << 20)), "damaged"),
        (frames(hello[:-5]), "damaged"),
        (frames(hello, b"", b""), "more than two frames"),
        (frames(encode("Hello", version=99)), "version 99"),
        (frames(encode("Attach")), "describes no job"),
    ]:
        client.socket.sendall(message)
        expect_refusal(client, PROTOCOL, phrase)
    assert client.start_job(client.describe_job("sound"))["body_type"] == "Started"


def test_a_job_past_a_limit_is_told_the_limit(guarded):
    client = guarded.client()
    spec = client.describe_job("job")
    for changes, phrase in [
        ({"tensors": [{}] * ((1 << 18) + 1)}, "tensors must be from 1 to 262144"),
        ({"name": "n" * 1025}, "job name must have 1 to 1024 bytes"),
        ({"tensors": [{"name": "n" * (8 << 20)}]}, "tensor name must have 1 to 1024 bytes"),
        ({"tensors": [{"name": "t", "shape": [1] * 17}]}, "more than 16 dimensions"),
        ({"tensors": [{"name": "t", "shape": [1 << 32, 1 << 32]}]}, "impossible shape"),
        ({"world_size": (1 << 32) - 1}, "world size must be from 1 to 16384"),
        ({"chunk_bytes": 1 << 30}, "chunk size"),
    ]:
        client.send("Attach", spec=spec | changes)
        expect_refusal(client, USAGE, phrase)


@pytest.mark.parametrize(
    ("tensor", "changes"),
    [
        pytest.param({"shape": [1 << 24]}, {}, id="just-too-large"),
        pytest.param({"shape": [1 << 40]}, {}, id="most-chunks"),
        pytest.param({"shape": [1 << 18]}, {"world_size": 1 << 14}, id="ranks"),
        pytest.param({"shape": [1 << 39, 1], "kind": "Sparse"}, {}, id="sparse"),
    ],
)
def test_a_job_that_does_not_fit_is_told_the_bytes_needed_and_free(guarded, tensor, changes):
    client = guarded.client()
    answer = client.start_job(client.describe_job("huge", [tensor | {"name": "t"}], **changes))
    assert answer["body_type"] == "Failure"
    assert answer["body"]["code"] == UNAVAILABLE
    assert re.search(r"needs .*[\d.]+ [MGT]iB on .* 12[78]\S* MiB free", answer["body"]["text"])


def test_a_worker_of_a_job_that_does_not_fit_exits_with_the_reason(guarded):
    guarded.train("huge", "--elements", 1 << 23).fails(UNAVAILABLE, "needs", "MiB free")


def test_requests_out_of_order_end_only_their_own_job(guarded):
    for kind, fields, phrase in [
        ("Commit", {"round": 7}, "out of turn"),
        ("Commit", {"revisions": [1] * 9, "present": [1]}, "does not fit the job"),
        ("Push", {"round": 7, "payload": bytes(16)}, "has not begun"),
        ("Push", {"chunk": (1 << 32) - 1, "payload": bytes(16)}, "does not exist"),
        ("Push", {"payload": bytes(16 << 20)}, "wrong size"),
        ("Lookup", {"tensors": [0], "counts": [(1 << 32) - 1]}, "too few ids"),
        ("Decision", {}, "not for a shard"),
        ("Saved", {}, "not for a coordinator"),
    ]:
        client = guarded.client()
        started = client.start_job(client.describe_job(f"{kind} {phrase}"))
        client.send(kind, epoch=started["epoch"], **fields)
        expect_refusal(client, PROTOCOL, phrase)


def test_a_stranger_who_guesses_the_epoch_changes_nothing(guarded):
    client = guarded.client()
    epoch = client.start_job(client.describe_job("probe"))["epoch"] - 1  # The honest job's.
    stranger = guarded.client()
    for kind in ["Abort", "Halt", "End", "Failure", "WorkerLost", "Commit", "Decision", "Fetch"]:
        stranger.send(kind, epoch=epoch)
    stranger.send("Register", epoch=epoch)
    assert '"honest-0": it has started without' in stranger.refusal()["text"]


def test_one_job_too_many_is_refused_until_another_has_gone(guarded_with):
    guarded = guarded_with("--max-jobs", 2)
    second = guarded.client()
    assert second.start_job(second.describe_job("second"))["body_type"] == "Started"
    guarded.train("third").fails(UNAVAILABLE, "--max-jobs")
    second.close()
    guarded.server.expect(r'"second": idle')
    guarded.train("third").succeeds()


def test_one_connection_too_many_is_refused_until_another_has_gone(guarded_with):
    limit = 12
    guarded = guarded_with("--max-connections", limit)

    def admitted():
        try:
            return guarded.client()
        except ConnectionError:
            return None

    clients = list(filter(None, (admitted() for _ in range(2 * limit))))
    assert len(clients) == limit - 4  # Each of the honest job's two workers has two.
    guarded.check_unharmed()
    clients[0].close()
    wait_until(admitted, "room for a connection")
