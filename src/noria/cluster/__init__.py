"""Stages and replicas on other machines, through Ray."""

import importlib.util

from noria.base.errors import NoriaError


def require_ray() -> None:
    """Call this before importing anything else from here."""
    if not importlib.util.find_spec("ray"):
        raise NoriaError("--cluster needs Ray. In noria's source folder, run: pip install '.[ray]'")
