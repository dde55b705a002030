"""Runs clang-tidy on what the build compiles, or on the units whose paths contain an argument.

A unit that has passed is not checked again until one of the files that it read, its flags, the
configuration or clang-tidy changes. Those records are in ~/.cache/shardstep, for every checkout.
"""

import functools
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"
RECORDS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "shardstep", "tidy")
# Version 22 takes half the time, since it does not search the headers of libraries.
PROGRAM = shutil.which("clang-tidy-22") or "clang-tidy"
FLAGS = ("--quiet", "--config-file=.clang-tidy", "--extra-arg=-w")


def digest(text: str) -> str:
    """The same wherever the checkout is."""
    return hashlib.sha256(text.replace(f"{ROOT}", "").encode()).hexdigest()


@functools.cache
def file_digest(name: str) -> str | None:
    path = ROOT / name
    return digest(path.read_text(errors="backslashreplace")) if path.is_file() else None


def find_units() -> dict[str, str]:
    """Each unit's command. Most are several files as one, and a file that none has is its own."""
    entries = json.loads((BUILD / "compile_commands.json").read_text())
    units = {
        entry["file"]: entry["command"]
        for entry in entries
        if entry["file"].endswith((".cc", ".cxx")) and "nanobind-static" not in entry["file"]
    }
    texts = "".join(Path(unit).read_text() for unit in units)
    covered = {*units, *re.findall(r'^#include "(.*\.cc)"$', texts, re.MULTILINE)}
    listing = ("git", "ls-files", "--cached", "--others", "--exclude-standard", "*.cc")
    sources = subprocess.check_output(listing, cwd=ROOT, text=True).splitlines()
    return units | {f"{ROOT / name}": "" for name in sources if f"{ROOT / name}" not in covered}


def passes(unit: str, command: str, settings: str) -> bool:
    record = RECORDS / digest(unit + command + settings)
    if record.exists():
        inputs = json.loads(record.read_text())
        if all(file_digest(name) == known for name, known in inputs.items()):
            return True

    with tempfile.TemporaryDirectory(dir=RECORDS) as scratch:
        rule, draft = Path(scratch, "rule"), Path(scratch, "record")
        words = (PROGRAM, "-p", f"{BUILD}", *FLAGS, f"--extra-arg=-Wp,-MD,{rule}", unit)
        result = subprocess.run(words, cwd=ROOT, capture_output=True, text=True)
        if result.returncode != 0:
            print(result.stdout + result.stderr, flush=True)
            return False
        _target, *escaped = re.findall(r"(?:\\ |[^\s\\])+", rule.read_text())
        names = (name.replace("\\ ", " ").removeprefix(f"{ROOT}/") for name in escaped)
        draft.write_text(json.dumps({name: file_digest(name) for name in names}))
        draft.replace(record)
    return True


def main() -> int:
    RECORDS.mkdir(parents=True, exist_ok=True)
    version = subprocess.check_output([PROGRAM, "--version"], text=True)
    settings = f"{version} {FLAGS} {file_digest('.clang-tidy')}"
    units = find_units()
    chosen = [unit for unit in units if any(part in unit for part in sys.argv[1:] or [""])]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda unit: passes(unit, units[unit], settings), chosen))
    print(f"clang-tidy: {sum(results)} of {len(results)} units are clean")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
