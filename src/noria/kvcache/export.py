"""The last leg of a copy out of a GPU: from a pinned buffer to new RAM."""

import threading
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from noria.kernels.host_memory import allocate_host


class ExportThread:
    """Empties one pinned buffer. Touching new RAM is slow, so no pass should wait for it."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None

    def concatenate(self, shares: Sequence[Tensor], *, waits: bool) -> Tensor:
        """Join tensors along their last axis, in new RAM.

        Unless this `waits`, the result may be read, and the buffer reused, only after `finish`.
        """
        memory = allocate_host(sum(each.nbytes for each in shares))
        joined = memory.view(shares[0].dtype).view(*shares[0].shape[:-1], -1)
        if waits:
            return torch.cat(list(shares), -1, out=joined)
        # torch would start a thread for each core.
        arguments = [each.numpy() for each in shares], -1, joined.numpy()
        thread = threading.Thread(None, np.concatenate, "noria-export", arguments)
        thread.start()
        self._thread = thread
        return joined

    def finish(self) -> None:
        """Wait until the last result is filled."""
        if self._thread:
            self._thread.join()
