"""The random generators of a process that a slot's result may depend on."""

import pickle
import random
import sys

import torch


def seed_generators(seed: int) -> None:
    """Those of torch on the CPU, of Python and of NumPy."""
    # Not torch.manual_seed(), which is slow for devices that are not in use.
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)


def save_generators() -> bytes:
    numpy = sys.modules.get("numpy")
    of_torch = bytes(torch.get_rng_state().tolist())
    return pickle.dumps((of_torch, random.getstate(), numpy and numpy.random.get_state()))


def restore_generators(saved: bytes) -> None:
    """`saved` must be from save_generators() in a process that this one has started."""
    of_torch, of_python, of_numpy = pickle.loads(saved)
    torch.set_rng_state(torch.frombuffer(bytearray(of_torch), dtype=torch.uint8))
    random.setstate(of_python)
    if of_numpy:
        sys.modules["numpy"].random.set_state(of_numpy)
