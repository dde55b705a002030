"""Parameter-server training for PyTorch, with the weights that DDP would give."""

import torch.distributed

from . import _core
from ._errors import (
    AccessError,
    DataError,
    Error,
    MismatchError,
    PeerLostError,
    ProtocolError,
    RemoteError,
    StoppedError,
    UnavailableError,
    UsageError,
)
from ._grad_scaler import GradScaler
from ._job import Job, rank, world_size
from ._loop.means import Mean
from ._loop.validation import Validation
from ._optimizer import DistributedOptimizer
from ._remote import RemoteFuture, RemoteModule
from ._serve import serve
from ._tables import Embedding, EmbeddingBag
from ._weights import load_weights

__version__ = _core.version

__all__ = [
    "AccessError",
    "DataError",
    "DistributedOptimizer",
    "Embedding",
    "EmbeddingBag",
    "Error",
    "GradScaler",
    "Job",
    "Mean",
    "MismatchError",
    "PeerLostError",
    "ProtocolError",
    "RemoteError",
    "RemoteFuture",
    "RemoteModule",
    "StoppedError",
    "UnavailableError",
    "UsageError",
    "Validation",
    "load_weights",
    "rank",
    "serve",
    "world_size",
]

for _name in __all__:
    globals()[_name].__module__ = __name__

if torch.distributed.is_available():
    from ._process_group import register as _register_backend

    _register_backend()
