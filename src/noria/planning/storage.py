"""What kind of place a model file lies in."""

import os
from pathlib import Path

import psutil

_WINDOWS_DRIVES = ("9p", "drvfs", "v9fs")
_NETWORK = ("nfs", "nfs4", "cifs", "smb3", "fuse.sshfs")


def file_system(path: Path) -> str:
    mounts = [m for m in psutil.disk_partitions(all=True) if path.is_relative_to(m.mountpoint)]
    return max(reversed(mounts), key=lambda m: len(m.mountpoint)).fstype if mounts else ""


def is_hard_disk(device_number: int, sysfs: Path = Path("/sys")) -> bool:
    block = (sysfs / f"dev/block/{os.major(device_number)}:{os.minor(device_number)}").resolve()
    disk = block.parent if (block / "partition").exists() else block

    def fact(name: str) -> str:
        return (disk / name).read_text().strip() if (disk / name).exists() else ""

    # Virtual disks claim to rotate whatever lies beneath them.
    is_virtual = disk.name.startswith(("vd", "xvd")) or "virtual" in fact("device/model").lower()
    return fact("queue/rotational") == "1" and not is_virtual


def slow_place(path: Path) -> str | None:
    """Why reading `path` will be slow, and what to do about it."""
    kind = file_system(path.resolve())
    if kind in _WINDOWS_DRIVES:
        return f"{path} is on a Windows drive, which WSL2 reads slowly. Move it under /home."
    if kind in _NETWORK:
        return f"{path} is on a network drive. Copy it to a local SSD."
    if is_hard_disk(path.stat().st_dev):
        return f"{path} is on a hard disk, which reads some 20 times slower than an NVMe SSD."
    return None
