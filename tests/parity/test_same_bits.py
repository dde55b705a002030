"""The result does not depend on how a job is laid out."""

import re

from tests.processes import BIN

LAYOUTS = [(1, 1 << 20, 1), (1, 16384, 3), (2, 50000, 2), (5, 16384, 1), (5, 1 << 24, 4)]


def test_servers_chunk_size_and_threads_change_no_bit_with_clipping_on(host, images, tmp_path):
    digests = set()
    for servers, chunk_bytes, threads in LAYOUTS:
        workers = host.workers(
            3,
            *(BIN / "shardstep-worker", "--model", "cnn", "--data", images, "--width", 700),
            *("--steps", 20, "--batch-size", 8, "--clip", 0.01, "--log-every", 1),
            *("--metrics", tmp_path / "metrics"),
            SHARDSTEP_SERVERS=host.cluster(servers, "--threads", threads),
            SHARDSTEP_CHUNK_BYTES=chunk_bytes,
        )
        digests |= {re.search(r"digest: (\w+)", worker.succeeds())[1] for worker in workers}
    assert len(digests) == 1

    norms = re.findall(r'"grad_norm":([^,}]+)', (tmp_path / "metrics").read_text())
    assert norms == norms[:20] * len(LAYOUTS)
    assert sum(float(norm) > 0.01 for norm in norms[:20]) >= 10, "it hardly clipped"
