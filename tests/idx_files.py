"""A small image data set that is easy to learn, in the IDX format."""

import struct

import numpy as np


def idx_bytes(array):
    header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
    return header + array.astype(np.uint8).tobytes()


def write_image_folder(folder, side=10):
    """Noise, with a bright row whose place is the label."""
    folder.mkdir(exist_ok=True)
    random = np.random.default_rng(0)
    for split, count in (("train", 512), ("t10k", 128)):
        labels = random.integers(0, 4, count)
        images = random.integers(0, 100, (count, side, side))
        images[np.arange(count), 2 * labels] = 255
        (folder / f"{split}-images-idx3-ubyte").write_bytes(idx_bytes(images))
        (folder / f"{split}-labels-idx1-ubyte").write_bytes(idx_bytes(labels))
    return folder
