"""What the doctor reads from sysfs, procfs and NVML."""

import os
import random
import struct
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.links import SimulatedLink

from noria.base.units import GIB, MIB
from noria.planning.storage import is_hard_disk
from noria.workflows.doctor import gpu, nvml
from noria.workflows.doctor.disks import place_facts
from noria.workflows.doctor.facts import Card, Disk, Pcie, Place
from noria.workflows.doctor.host import host_facts

SLOT = "sys/devices/pci0000:00/0000:00:01.0"
CARD = f"{SLOT}/0000:01:00.0"
M2 = "sys/devices/pci0000:00/0000:04:00.0"
NVME = f"{M2}/nvme/nvme0/nvme0n1"
SATA = "sys/devices/pci0000:00/0000:00:17.0/ata1/host0/block/sda"
VIRTUAL = "sys/devices/virtual/block"
MOUNTS = r"""
20 1 259:2 / / rw shared:1 - ext4 /dev/nvme0n1p2 rw
21 20 8:1 / /mnt/my\040models rw - ext4 /dev/sda1 rw
22 20 253:0 / /vault rw shared:2 master:1 - xfs /dev/mapper/my\040vault rw
23 20 0:41 /@ /pool rw - btrfs /dev/sda1 rw
24 20 0:42 / /merged rw - overlay overlay rw,lowerdir=/none:/mnt/my\040models/low,upperdir=/up
25 20 0:43 / /mnt/c rw - 9p C:\134 rw
26 20 0:44 / /secret rw - btrfs /dev/mapper/my\040vault rw
"""


def link(device, **links):
    return {
        f"{device}/{which}_link_{fact}": value
        for which, (speed, width) in links.items()
        for fact, value in (("speed", f"{speed} GT/s PCIe"), ("width", width))
    }


FILES = {
    "proc/self/mountinfo": MOUNTS,
    "proc/self/cgroup": "0::/user/job",
    "proc/self/limits": "Max open files  9  9  files\nMax locked memory   65536   65536   bytes",
    "proc/meminfo": "MemTotal:  1000 kB\nMemAvailable:  600 kB\nSwapTotal:  0 kB",
    "proc/sys/vm/swappiness": 60,
    "proc/sys/kernel/osrelease": "6.6.87-microsoft-standard-WSL2",
    "sys/kernel/mm/transparent_hugepage/enabled": "always madvise [never]",
    "sys/fs/cgroup/user/memory.max": 5000,
    "sys/fs/cgroup/user/memory.current": 1000,
    "sys/fs/cgroup/user/memory.stat": "inactive_file 200",
    "sys/fs/cgroup/user/io.max": "8:0 rbps=1000000 wbps=max\n259:0 rbps=max wbps=5",
    "sys/fs/cgroup/user/job/memory.max": "max",
    "sys/fs/cgroup/user/job/cpu.max": "150000 100000",
    f"{NVME}/dev": "259:0",
    f"{NVME}/nvme0n1p2/partition": 2,
    f"{NVME}/queue/scheduler": "[none] mq-deadline",
    f"{NVME}/queue/read_ahead_kb": 128,
    f"{M2}/nvme/nvme0/model": "Fast 2TB   ",
    f"{SATA}/dev": "8:0",
    f"{SATA}/sda1/partition": 1,
    f"{SATA}/queue/rotational": 1,
    f"{VIRTUAL}/dm-0/dm/name": "my vault",
    f"{VIRTUAL}/dm-0/dm/uuid": "CRYPT-LUKS2-0",
    f"{CARD}/vendor": "0x10de",
    f"{CARD}/class": "0x030000",
    "sys/kernel/iommu_groups/1/type": "DMA-FQ",
    "mnt/my models/low/m.gguf": "",
    "home/me/.profile": "",
    **link(M2, current=(8.0, 2), max=(16.0, 4)),
    **link(CARD, current=(2.5, 4), max=(16.0, 16)),
    **link(SLOT, max=(8.0, 4)),
}
LINKS = {
    "sys/dev/block/259:2": f"{NVME}/nvme0n1p2",
    "sys/dev/block/8:1": f"{SATA}/sda1",
    "sys/dev/block/253:0": f"{VIRTUAL}/dm-0",
    "sys/class/block/dm-0": f"{VIRTUAL}/dm-0",
    f"{VIRTUAL}/dm-0/slaves/md0": f"{VIRTUAL}/md0",
    f"{VIRTUAL}/md0/slaves/nvme0n1p2": f"{NVME}/nvme0n1p2",
    f"{VIRTUAL}/md0/slaves/sda1": f"{SATA}/sda1",
    "sys/fs/btrfs/u/devices/sda1": f"{SATA}/sda1",
    "sys/fs/btrfs/u/devices/nvme0n1p2": f"{NVME}/nvme0n1p2",
    f"{NVME}/device": f"{M2}/nvme/nvme0",
    f"{M2}/nvme/nvme0/device": M2,
    "sys/bus/pci/devices/0000:01:00.0": CARD,
    f"{CARD}/iommu_group": "sys/kernel/iommu_groups/1",
}


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    for name in (*FILES, *LINKS):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    for name, text in FILES.items():
        (tmp_path / name).write_text(f"{text}\n")
    for name, target in LINKS.items():
        (tmp_path / name).symlink_to(tmp_path / target)
    return tmp_path


def test_an_nvme_drive(root):
    disk = Disk("nvme0n1", "nvme", "Fast 2TB", "nvme", "none", 131072, Pcie(3, 2), Pcie(4, 4))
    assert place_facts(root, Path("/home/m"), 1) == Place("/home/m", "ext4", (disk,))


@pytest.mark.parametrize(
    ("path", "file_system", "disks"),
    [
        ("/mnt/my models/m.gguf", "ext4", ["sda"]),
        ("/mnt/my models 2/m.gguf", "ext4", ["nvme0n1"]),
        ("/vault/m.gguf", "xfs", ["nvme0n1", "sda"]),
        ("/pool/m.gguf", "btrfs", ["nvme0n1", "sda"]),
        ("/secret/m.gguf", "btrfs", ["nvme0n1", "sda"]),
        ("/merged/m.gguf", "overlay", ["sda"]),
        ("/merged/in-a-hidden-layer.gguf", "overlay", []),
        ("/mnt/c/m.gguf", "9p", []),
    ],
)
def test_the_disks_under_a_path(root, path, file_system, disks):
    place = place_facts(root, Path(path), 1)
    assert (place.file_system, [disk.name for disk in place.disks]) == (file_system, disks)


def test_an_encrypted_array_with_a_throttled_hard_disk(root):
    place = place_facts(root, Path("/vault/m"), 1)
    assert (place.encrypted_by, place.read_limit) == ("my vault", 1_000_000)
    assert (place.disks[1].kind, place.disks[1].bus) == ("hard disk", "sata")
    assert place.nvme_folder == "/home/me"
    assert place_facts(root, Path("/vault/m"), 1 << 60).nvme_folder is None
    assert is_hard_disk(os.makedev(253, 0), root / "sys")


def test_the_host(root):
    host = host_facts(root, "13.0")
    assert (host.ram, host.ram_available, host.swap, host.swappiness) == (1024000, 614400, 0, 60)
    assert (host.cgroup_ram, host.cgroup_ram_left, host.cgroup_cores) == (5000, 4200, 1.5)
    assert (host.huge_pages, host.locked_memory) == ("never", 65536)
    assert host.is_wsl and host.has_nvidia_device and not host.is_container


def test_the_real_procfs_is_read():
    assert host_facts(Path("/"), None).kernel == os.uname().release


def test_a_card_in_a_narrow_slot(root):
    card = gpu.on_bus(Card(address="0000:01:00.0", best_link=Pcie(4, 4)), root)
    assert (card.best_link, card.slot, card.iommu) == (Pcie(4, 16), Pcie(3, 4), "translating")


def test_what_cannot_be_seen_is_unknown(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    host, card = host_facts(tmp_path, None), Card(address="0000:01:00.0")
    assert {host.ram, host.swappiness, host.huge_pages, host.cgroup_ram, host.cgroup_cores} == {
        None
    }
    assert host.compiler == "missing"
    assert place_facts(tmp_path, Path("/m"), 1) == Place("/m")
    assert gpu.on_bus(card, tmp_path) == card


def test_odd_files_are_never_fatal(root):
    oddities = [b"", b"\xff\x00:", b"Unknown", b"-1", b"0 0", b"9" * 5000, b"0::\x00", None]
    rng = random.Random(0)
    for name in FILES:
        for odd in rng.sample(oddities, 2):
            (root / name).unlink()
            (root / name).symlink_to(root / name) if odd is None else (root / name).write_bytes(odd)
            assert host_facts(root, None).swappiness in (60, None)
            assert place_facts(root, Path("/vault/m"), 1).file_system in ("xfs", None)
            assert gpu.on_bus(Card(address="0000:01:00.0"), root).slot in (Pcie(3, 4), None)
        (root / name).unlink()
        (root / name).write_text(str(FILES[name]))


def answer(value):
    def function(*arguments):
        if isinstance(value, int):
            arguments[-1]._obj.value = value
        else:
            (buffer,) = (each for each in arguments if hasattr(each, "raw"))
            buffer.raw = value
        return 0

    return function


def test_nvml_answers_some_questions_and_not_others(monkeypatch):
    def memory(handle, record):
        assert struct.unpack_from("I", record) == (0x02000028,)
        return answer(struct.pack("I4Q", 0, 24 * GIB, 5, 6, GIB))(record)

    library = SimpleNamespace(
        nvmlInit_v2=lambda: 0,
        nvmlDeviceGetCount_v2=answer(1),
        nvmlDeviceGetHandleByIndex_v2=answer(9),
        nvmlDeviceGetHandleByUUID=answer(9),
        nvmlDeviceGetUUID=answer(b"GPU-1"),
        nvmlDeviceGetName=answer(b"RTX"),
        nvmlSystemGetDriverVersion=answer(b"580.1"),
        nvmlDeviceGetPciInfo_v3=answer(struct.pack("16s3I", b"", 0, 0xAB, 0)),
        nvmlDeviceGetMemoryInfo_v2=memory,
        nvmlDeviceGetBAR1MemoryInfo=lambda *arguments: 3,
        nvmlDeviceGetMaxPcieLinkWidth=answer(16),
        nvmlDeviceGetCurrPcieLinkGeneration=answer(3),
        nvmlDeviceGetCurrPcieLinkWidth=answer(8),
    )
    monkeypatch.setattr(nvml.ctypes, "CDLL", lambda name: library)
    assert nvml.Nvml().cards() == {"GPU-1": Card("RTX", "580.1", "0000:ab:00.0", 24 * GIB, GIB)}
    assert nvml.Nvml().link_now("GPU-1") == Pcie(3, 8)
    library.nvmlInit_v2 = lambda: 9
    assert nvml.Nvml().cards() == {}


def test_the_link_is_read_while_copies_are_queued(monkeypatch):
    monkeypatch.setattr(gpu, "LOAD_SECONDS", 0)
    queued, wire = [], SimulatedLink()
    wire.allocate, wire.copy = lambda size: None, lambda target, source: queued.append(source)
    wire.copied = lambda: SimpleNamespace(synchronize=queued.clear)
    assert gpu.link_under_load(wire, lambda: Pcie(4 if queued else 1, 16)) == Pcie(4, 16)


def test_pinning_is_tried():
    assert gpu.pinning(SimulatedLink(most_pinned=GIB), 2 * GIB) == (GIB, True)
    assert gpu.pinning(SimulatedLink(), 200 * MIB) == (192 * MIB, False)
    assert gpu.pinning(SimulatedLink(), MIB) == (None, None)
