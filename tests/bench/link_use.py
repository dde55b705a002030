"""How full hosts' links are, moment by moment."""

import threading
import time
from pathlib import Path

from tests.bench.network import INTERFACE, MEGABITS

INTERVAL = 0.04


def _counts(pid):
    """The bytes that the host of this process has sent and received."""
    line = Path(f"/proc/{pid}/net/dev").read_text().partition(f"{INTERFACE}:")[2].split()
    return int(line[8]), int(line[0])


class LinkUse(threading.Thread):
    """Records from `with` on, and then prints a digit for each interval: 9 is a full link."""

    def __init__(self, label, pids):
        super().__init__()
        self._label, self._pids = label, pids
        self._samples = []
        self._over = threading.Event()

    def run(self):
        while not self._over.wait(INTERVAL):
            self._samples.append((time.monotonic(), [_counts(pid) for pid in self._pids]))

    def __enter__(self):
        self.start()

    def __exit__(self, *_):
        self._over.set()
        self.join()
        print(f"  {self._label}: tenths of each worker's link, every {INTERVAL * 1e3:.0f} ms")
        for rank in range(len(self._pids)):
            for way, name in enumerate(("up", "down")):
                print(f"  {rank} {name:4} {''.join(self._digits(rank, way))}")

    def _digits(self, rank, way):
        for (then, before), (now, after) in zip(self._samples, self._samples[1:], strict=False):
            share = (after[rank][way] - before[rank][way]) * 8 / (now - then) / (MEGABITS * 1e6)
            yield str(min(int(10 * share), 9)) if share >= 0.1 else "."
