"""Fails on an include that points the wrong way, and on I/O or threads in a state machine."""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BASE = "common/base common/os common/memory common/job common/wire common/net storage/files"
# In each stack a folder may include itself and those before it. Those joined by | are side by side.
STACKS = [
    f"{BASE} storage/checkpoint storage/transfer server/optim server/protocol"
    " server/embedding|server/monitoring"
    " server/coordinator/leases|server/coordinator/stats|server/store"
    " server/coordinator|server/shard|server/relay server/replication server/node server/runtime",
    f"{BASE} worker/core/tensor|worker/core/settings|worker/core/device|worker/core/host"
    " worker/core/model|worker/core/net worker/core/session worker/core/packing"
    " worker/core/collective|worker/core/embedding worker/core/remote worker/core/job"
    " worker/core/replica worker/core/modes worker/core"
    " worker/cuda|worker/python/bindings|worker/torch worker/torch/trainer",
    f"{BASE} storage/checkpoint storage/transfer server/protocol server/monitoring"
    " deploy/cli/move|deploy/cli/run|deploy/cli/status deploy/cli/doctor storage/tool|deploy/cli",
]
# With all that they include, these are run by tests/sim on one thread and without sockets.
STATE_MACHINES = re.compile(
    r"server/(protocol|coordinator|store|shard|relay|replication|node)/|.*/net/client"
)
FORBIDDEN = re.compile(r"zmq.*|rocksdb/.*|boost/.*|thread|future|condition_variable|pthread\.h")


def includes(name: str, quotes: str) -> list[str]:
    pattern = f"^#include {quotes[0]}(.*){quotes[1]}"
    return re.findall(pattern, (ROOT / name).read_text(), re.MULTILINE)


def may_include(folder: str, other: str) -> bool:
    for stack in STACKS:
        level = {name: i for i, names in enumerate(stack.split()) for name in names.split("|")}
        if level.get(other, len(level)) < level.get(folder, 0):
            return True
    return folder == other


def faults(sources: set[str]) -> Iterator[str]:
    own = {name: [each for each in includes(name, '""') if each in sources] for name in sources}
    for name in sorted(sources):
        for other in own[name]:
            if not may_include(f"{Path(name).parent}", f"{Path(other).parent}"):
                yield f"{name} includes {other}, which is not in a layer below it"
        reached = [name] if STATE_MACHINES.match(name) else []
        for each in reached:
            reached += [other for other in own[each] if other not in reached]
            for header in filter(FORBIDDEN.fullmatch, includes(each, "<>")):
                yield f"{name} is part of a state machine, and gets <{header}> from {each}"


def main() -> int:
    listing = ("git", "ls-files", "--cached", "--others", "--exclude-standard", "*.h", "*.cc")
    names = subprocess.check_output(listing, cwd=ROOT, text=True).splitlines()
    found = list(faults({name for name in names if not name.startswith(("tests/", "examples/"))}))
    print("\n".join(found) or "every include points the right way")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
