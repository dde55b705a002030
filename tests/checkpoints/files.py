"""What a data folder holds, read from its file names as docs/checkpoint-format.md gives them."""

import re


def marked_steps(*servers):
    marks = {path.name for server in servers for path in server.folder.glob("jobs/*/*.done")}
    return [int(re.search(r"step-(\d+)", mark)[1]) for mark in sorted(marks)]


def part(server, step):
    (path,) = server.folder.glob(f"jobs/*/*-step-{step}.shard-*.sst")
    return path


def contents(*servers):
    paths = [path for server in servers for path in server.folder.glob("jobs/*/*")]
    return {path: path.read_bytes() for path in paths}


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 4
    path.write_bytes(data)
