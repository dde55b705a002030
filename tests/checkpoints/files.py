"""What a data folder holds, by the file names that docs/reference/checkpoint-format.md gives."""

import ctypes.util
import json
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


def _xxh3(data, seed=0):
    function = ctypes.CDLL(ctypes.util.find_library("xxhash")).XXH3_64bits_withSeed
    function.argtypes = [ctypes.c_char_p, ctypes.c_size_t, ctypes.c_uint64]
    function.restype = ctypes.c_uint64
    return function(bytes(data), len(data), seed)


def raise_the_format(path):
    """Makes a part's header, which is its first block, say format 9 under valid checksums."""
    data = bytearray(path.read_bytes())
    start = data.index(b'{"checkpoint_id"')
    end = start + json.JSONDecoder().raw_decode(data[start:].decode("latin-1"))[1]
    assert data[start:end].count(b'"format":1,') == 1
    data[start:end] = data[start:end].replace(b'"format":1,', b'"format":9,')
    # RocksDB puts 8 bytes between our key and its value, and 8 and a type before its checksum.
    checksum = _xxh3(data[start:end], seed=_xxh3(bytes(14)))
    data[start - 16 : start - 8] = checksum.to_bytes(8, "big")
    data[end + 9 : end + 13] = _xxh3(data[: end + 8]).to_bytes(8, "little")[:4]
    path.write_bytes(data)
