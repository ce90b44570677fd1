"""Checked before anything that needs Linux is even imported."""

import sys

from noria.base.errors import NoriaError


def require_linux() -> None:
    platform: str = sys.platform
    if platform != "linux":
        remedy = " Install it inside WSL2." if platform in ("win32", "cygwin") else ""
        raise NoriaError(f"noria runs on Linux and WSL2, and this is {platform}.{remedy}")
