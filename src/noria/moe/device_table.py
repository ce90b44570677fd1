"""The expert cache as tables on the device. Only passes with every expert there use the slots."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from noria.moe.eviction import HALF_LIFE, HITS, USES, ExpertUsage
from noria.moe.slots import ExpertLayout, TierSlots


class DeviceTable:
    """Each expert's address, and the uses that the device has counted, as `[layers, experts]`."""

    def __init__(
        self,
        resident: TierSlots,
        stored: Sequence[ExpertLayout],
        usage: ExpertUsage,
        traffic: Counter[str],
        shape: tuple[int, int, int],
        device: torch.device,
    ) -> None:
        self._resident, self._usage, self._traffic = resident, usage, traffic
        layers, count, self._used = shape
        offsets = torch.tensor([each.offsets for each in stored], device=device)
        self.offsets = offsets.view(layers, count, 3).unbind()
        self.slots = torch.zeros(layers, count, dtype=torch.int64, device=device)
        self.uses = torch.zeros(layers, count, device=device)
        self.layer_slots, self.layer_uses = self.slots.unbind(), self.uses.unbind()
        """Each layer's row. Making and freeing these views in each pass would release the GIL."""
        self.ignored_uses = torch.zeros(count, device=device)
        """Takes the uses of passes that the host counts itself."""
        self.counts = torch.zeros(2, count, dtype=torch.int32, device=device)
        self._sent_changes, self._uncollected_passes = -1, 0

    def refresh(self) -> bool:
        """Bring `slots` up to date if every expert is resident, and return whether that is so.

        The native worker moves experts only while some are absent. So once all are resident,
        the next change is Python's, and is counted.
        """
        if (changes := self._resident.changes()) != self._sent_changes:
            if not self._resident.holds_all():
                return False
            self.slots.view(-1).copy_(torch.from_numpy(self._resident.all_addresses()))
            self._sent_changes = changes
        return True

    @contextmanager
    def counting(self, rows: int, layers: int) -> Iterator[None]:
        """Count the uses of a pass in which every expert is resident.

        A single row's count is known, so the host need not wait for the device.
        """
        if rows > 1 or self._uncollected_passes >= HALF_LIFE:
            self.collect()
        self._uncollected_passes += 1
        yield
        used = self.collect() if rows > 1 else layers * self._used
        self._traffic.update({USES: used, HITS: used})

    def collect(self) -> int:
        """Add the device's uses to the cache's. Returns how many experts had any."""
        if not self._uncollected_passes:
            return 0
        uses = self.uses.view(-1).to("cpu", copy=True).numpy()
        self.uses.zero_()
        self._usage.note_all(uses)
        self._uncollected_passes = 0
        return int(np.count_nonzero(uses))
