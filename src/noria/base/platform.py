"""What noria asks of the system itself."""

import ctypes
import sys

from noria.base.errors import NoriaError


def require_linux() -> None:
    """Before anything that needs Linux is even imported."""
    platform: str = sys.platform
    if platform != "linux":
        remedy = " Install it inside WSL2." if platform in ("win32", "cygwin") else ""
        raise NoriaError(f"noria runs on Linux and WSL2, and this is {platform}.{remedy}")


def return_freed_memory() -> None:
    """glibc keeps what is freed, and keeps it apart for each of many threads."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
