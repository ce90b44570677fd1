"""The host's side of passes with absent experts: native code that answers the device."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from noria.base.errors import NoriaError
from noria.formats.reading import changed
from noria.kernels.cpu.experts import NativeExperts
from noria.kernels.interface import Mailbox
from noria.moe.cache import READ_THREADS, ExpertCache
from noria.moe.eviction import DISK_FACTOR, HITS, MOST_COUNTED_ROWS, USES, SlotPool
from noria.moe.miss_policy import SMALL_EXPERT, MissPolicy
from noria.moe.native.library import worker_library
from noria.moe.native.structures import Pool, Shared
from noria.moe.slots import TierSlots
from noria.planning.capacity import FEW_ROWS
from noria.planning.layout import Layout
from noria.planning.placement import Tier
from noria.streaming.reader import failed_read

_KERNEL_SHARE_OF_LINK = 0.9
"""Of the rate of the GPU's copy engines, what a kernel reaches that reads pinned RAM."""


class ExpertWorker:
    """Lends the expert cache to the C code in `native/` for a pass at a time.

    There is no Python in such a pass. The worker decides as `MissPolicy` and `ExpertCache` do, in
    the same arrays, so either can serve the next pass.
    """

    def __init__(
        self,
        layout: Layout,
        cache: ExpertCache,
        mailbox: Mailbox,
        rates: MissPolicy,
        cpu: NativeExperts | None,
    ) -> None:
        self._cache, self._count, self._used = cache, len(layout.experts[0]), layout.used_experts
        self._library, self._pools = worker_library(), list[tuple[SlotPool, Pool]]()
        self._kept: list[object] = [cache.usage, mailbox, cpu]
        """What the C code has addresses of."""
        files = cache.reader.open_files()
        self._paths = [file and file.path for file in files]
        reads = [each.plain_reads(self._paths.index) for each in cache.stored]
        self._can_read = all(reads)
        steps = cpu.templates if cpu else [[]] * len(layout.experts)
        self.shared = Shared(
            layer_count=len(layout.experts), count=self._count, used=self._used,
            most_rows=FEW_ROWS, layers=self._layers(steps),
            offsets=self._table([each.offsets for each in cache.stored]),
            usage=cache.usage.values.ctypes.data, totals=cache.usage.totals.ctypes.data,
            lasting=cache.usage.lasting.ctypes.data,
            disk_factor=DISK_FACTOR * cache.uses_disk, most_counted_rows=MOST_COUNTED_ROWS,
            mailbox=mailbox.words.data_ptr(), request=mailbox.request.data_ptr(),
            reply_words=mailbox.replies.shape[1],
            files=self._table([file[1:] if file else (-1, 0, 0, 0) for file in files]),
            reads=self._table(reads) if self._can_read else None,
            most_bytes_read_ahead=int(SMALL_EXPERT),
            link_rate=rates.link_rate * _KERNEL_SHARE_OF_LINK,
            cpu_rate=rates.cpu_rate or rates.link_rate,
        )  # fmt: skip
        if cpu:
            self._describe_cpu(cpu, mailbox)
        memory = np.zeros(self._library.worker_size(ctypes.byref(self.shared)), np.uint8)
        self.address = memory.ctypes.data
        self._library.set_up_worker(self.address, ctypes.byref(self.shared))
        self._kept += [memory, self.shared]
        threads: list[threading.Thread] = []
        self.close = weakref.finalize(
            self, _close, self._library, self.address, threads, self._kept
        )
        readers = [self._library.read_until_closed] * READ_THREADS * self._can_read
        for body in [self._library.serve_until_closed, *readers]:
            thread = threading.Thread(None, body, "noria-experts", [self.address], daemon=True)
            thread.start()
            threads.append(thread)

    def can_serve(self, rows: int) -> bool:
        """Whether VRAM has slots for any layer's choices, and RAM for those of three layers."""
        distinct, host = min(rows * self._used, self._count), self._cache.host
        has_room = self._cache.resident.fewest_open() >= distinct
        return has_room and (
            host.holds_all() or (self._can_read and host.fewest_open() >= 3 * distinct)
        )

    @contextmanager
    def serving(self, layers: int, synchronize: Callable[[], None]) -> Iterator[None]:
        """Lend the cache, and answer the mailbox for so many layers. This waits for the last."""
        for pool, native in self._pools:
            native.open = pool.open
        self.shared.use_weight, report = self._cache.usage.weight, self.shared.report
        self.shared.lasting_weight = self._cache.usage.lasting_weight
        try:
            self._library.begin_pass(self.address, layers)
            yield
            while not self._library.has_pass_ended(self.address):
                pass
            if report.error:
                raise self._failure()
        except BaseException:
            try:
                synchronize()
            finally:
                self._library.abandon_pass(self.address)
            raise
        moved: dict[str, int] = {Tier.RAM: report.link_bytes, Tier.DISK: report.disk_bytes}
        self._cache.traffic.update({USES: report.uses, HITS: report.hits, **moved})

    def _failure(self) -> NoriaError:
        report = self.shared.report
        path = self._paths[report.error_file]
        assert path
        if report.error < 0:
            return changed(path)
        return failed_read(path, report.error_offset, os.strerror(report.error))

    def _table(self, rows: Sequence[Any]) -> int:
        self._kept.append(table := np.array(rows, np.int64))
        return table.ctypes.data

    def _layers(self, templates: Sequence[Sequence[bytes]]) -> int:
        cache, lines = self._cache, []
        for layer, batches in enumerate(templates):
            key = layer * self._count
            words = [np.frombuffer(batch, np.int64) for batch in batches]
            steps = self._table([(each.ctypes.data, len(each)) for each in words])
            pools = self._pool(cache.resident, key), self._pool(cache.host, key)
            lines.append((*pools, cache.size(key), cache.resident.slot_bytes(key), steps))
        return self._table(lines)

    def _pool(self, tier: TierSlots, key: int) -> int:
        pool = tier.pool(key)
        native = next((native for known, native in self._pools if known is pool), None)
        if native is None:
            addresses = pool.occupants.ctypes.data, tier.starts(key).ctypes.data
            native = Pool(pool.slot_of.buffer_info()[0], *addresses)
            self._pools.append((pool, native))
            self._kept += [native, pool, tier.starts(key)]
        return ctypes.addressof(native)

    def _describe_cpu(self, cpu: NativeExperts, mailbox: Mailbox) -> None:
        shared = self.shared
        shared.lead, shared.cpu_pool, shared.next_step = cpu.pool
        shared.rows, shared.row_stride = cpu.rows.data_ptr(), cpu.rows.stride(0)
        shared.width = mailbox.results.shape[1]
        shared.most_jobs = len(cpu.templates[0])
        shared.most_step_words = max(len(each[-1]) for each in cpu.templates) // 8
        shared.results, shared.result_bytes = mailbox.results.data_ptr(), mailbox.results[0].nbytes
        if cpu.biases is not None:
            shared.biases, shared.bias_bytes = cpu.biases.data_ptr(), cpu.biases[0].nbytes


def _close(
    library: ctypes.CDLL, worker: int, threads: list[threading.Thread], kept: list[object]
) -> None:
    """Afterwards no thread touches what is `kept`. Python also calls this as it exits."""
    if threads:
        library.close_worker(worker)
    for thread in threads:
        thread.join()
