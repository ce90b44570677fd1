"""libcuda and libcufile with no GPU behind them, which hold callers to `cufile.h`."""

import ctypes
import fcntl
import os
import struct
import threading
from functools import partial
from types import SimpleNamespace

# By `offsetof` in the headers of these versions: the count of GPUs, and the first one's counters.
OFFSETS = {
    1150: {"gpus": 1024, "p2p": 1088, "nvfs": 1096, "posix": 1104},
    1200: {"gpus": 1136, "p2p": 1200, "nvfs": 1208, "posix": 1216},
}
GPU_BYTES = 248


class FakeCuFile:
    def __init__(self):
        self.version, self.card, self.way = 1150, "NVIDIA H200", "nvfs"
        self.refusals, self.most_read, self.before_read = {}, None, lambda: None
        self.opened = self.users = self.contexts = self.level = 0
        self.files, self.buffers, self.reads = {}, {}, []
        self._counts, self._is_counting = {"p2p": 0, "nvfs": 0, "posix": 0}, False
        self._thread, self._lock = threading.local(), threading.Lock()

    def library(self, name):
        prefix = "cuFile" if "cufile" in name else ("cuDevice", "cuCtx")
        calls = [call for call in dir(self) if call.startswith(prefix)]
        return SimpleNamespace(**{call: partial(self._call, call) for call in calls})

    @property
    def is_released(self):
        return not (self.users or self.contexts or self.files or self.buffers or self.level)

    def _call(self, name, *arguments):
        if name.startswith("cuFile") and name != "cuFileGetVersion":
            assert getattr(self._thread, "context", None) == 77, "this thread has no context"
            assert self.users or name == "cuFileDriverOpen", "the driver is not open"
        return self.refusals.get(name) or getattr(self, name)(*arguments) or 0

    def cuDeviceGetName(self, name, size, index):
        name.value = self.card.encode()

    def cuDevicePrimaryCtxRetain(self, context, index):
        context._obj.value, self.contexts = 77, self.contexts + 1

    def cuDevicePrimaryCtxRelease_v2(self, index):
        self.contexts -= 1

    def cuCtxSetCurrent(self, context):
        self._thread.context = context.value

    def cuFileGetVersion(self, version):
        version._obj.value = self.version

    def cuFileDriverOpen(self):
        assert os.environ.get("CUFILE_LOGFILE_PATH"), "cufile.log would be left behind"
        self.opened, self.users = self.opened + 1, self.users + 1

    def cuFileDriverClose_v2(self):
        self.users -= 1

    def cuFileHandleRegister(self, handle, described):
        kind, descriptor, operations = struct.unpack("i4xi4xP", bytes(described._obj))
        assert (kind, operations) == (1, 0)
        assert fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT
        handle._obj.value = (1 << 40) + descriptor
        self.files[handle._obj.value] = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)

    def cuFileHandleDeregister(self, handle):
        os.fstat(handle.value - (1 << 40))  # The descriptor must outlive its handle.
        os.close(self.files.pop(handle.value))

    def cuFileBufRegister(self, base, size, flags):
        assert base.value not in self.buffers
        self.buffers[base.value] = size.value

    def cuFileBufDeregister(self, base):
        del self.buffers[base.value]

    def cuFileRead(self, handle, *numbers):
        base, size, start, offset = (number.value for number in numbers)
        for first, length in self.buffers.items():
            if first <= base < first + length:
                assert base == first, "a registered buffer is named by its base"
                assert offset + size <= length
        if failure := self.before_read():
            return failure
        data = os.pread(self.files[handle.value], min(size, self.most_read or size), start)
        ctypes.memmove(base + offset, data, len(data))
        with self._lock:
            self.reads.append(SimpleNamespace(start=start, size=size, base=base, offset=offset))
            if self.way and self._is_counting and self.level == 3:
                self._counts[self.way] += 1
        return len(data)

    def cuFileGetStatsLevel(self, level):
        level._obj.value = self.level

    def cuFileSetStatsLevel(self, level):
        self.level = level

    def cuFileStatsStart(self):
        assert self.level, "the level is set first"
        self._is_counting = True

    def cuFileGetStatsL3(self, stats):
        assert self.level == 3
        offsets, memory = OFFSETS[self.version], memoryview(stats).cast("B")
        memory[: offsets["gpus"]] = b"\x07" * offsets["gpus"]
        struct.pack_into("I", memory, offsets["gpus"], 2)
        for way, count in self._counts.items():
            struct.pack_into("Q", memory, offsets[way] + GPU_BYTES, count)
