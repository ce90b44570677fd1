"""Run language models far larger than the GPU. Only the names here are public."""

from noria.api import Model, Stream, load
from noria.base.errors import NoriaError, NoriaWarning
from noria.engine.results import Completion, Stats

__all__ = ["Completion", "Model", "NoriaError", "NoriaWarning", "Stats", "Stream", "load"]
