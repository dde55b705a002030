"""A script with a child process, as a DataLoader has, that saves when it gets a signal.

It saves once the file `go` is in its folder, and only if its child is still there.
"""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path


def main():
    folder, caught = Path(sys.argv[1]), []
    child = subprocess.Popen(["sleep", "1000"])
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2):
        signal.signal(number, lambda number, _: caught.append(signal.Signals(number).name))
    os.write(2, b"ready\n")
    while not caught:
        time.sleep(0.01)
    os.write(2, f"caught {caught[0]}\n".encode())
    while not (folder / "go").exists():
        time.sleep(0.01)
    print("saving", flush=True)
    if child.poll() is None:
        (folder / "saved").write_text(" ".join(caught))
    child.kill()


if __name__ == "__main__":
    main()
