"""The commands that pip puts on PATH. Each becomes the program of its name in bin/.

It is apart from the package `shardstep`, since importing that would import torch.
"""

import os
import signal
import sys
from typing import NoReturn


def _become(name: str) -> NoReturn:
    # Python ignores these two, and exec would pass that on.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    program = os.path.join(os.path.dirname(__file__), "bin", name)
    os.execv(program, [program, *sys.argv[1:]])


def shardstep() -> NoReturn:
    _become("shardstep")


def ckpt() -> NoReturn:
    _become("shardstep-ckpt")


def server() -> NoReturn:
    _become("shardstep-server")
