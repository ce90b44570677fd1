"""Compile and load the expert worker, with the C compiler that Triton needs anyway."""

import ctypes
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from noria.base.errors import NoriaError
from noria.kernels import mailbox
from noria.kernels.cpu.experts import MARK
from noria.kernels.requirements import c_compiler
from noria.moe.miss_policy import PREFILL_WEIGHT
from noria.moe.native.structures import Shared
from noria.planning.layout import ALIGNMENT

_FLAGS = ("-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread", "-D_GNU_SOURCE")
_FUNCTIONS = {
    "worker_size": ctypes.c_int64,
    "serve_until_closed": None,
    "read_until_closed": None,
    "has_pass_ended": ctypes.c_bool,
    "abandon_pass": None,
    "close_worker": None,
}
"""The results of the functions that take one pointer."""


@cache
def worker_library() -> ctypes.CDLL:
    """The compiled worker. It takes under a second to build, so it is not kept on disk."""
    constants = {name: value for name, value in vars(mailbox).items() if name.isupper()}
    constants |= {"ALIGNMENT": ALIGNMENT, "MARK": MARK, "PREFILL_WEIGHT": PREFILL_WEIGHT}
    command = [c_compiler() or "cc", *_FLAGS, *(f"-D{name}={n}" for name, n in constants.items())]
    try:
        with tempfile.TemporaryDirectory() as folder:
            built = Path(folder) / "worker.so"
            command += [*map(str, Path(__file__).parent.glob("*.c")), "-lm", "-o", str(built)]
            subprocess.run(command, check=True, capture_output=True, text=True)
            in_memory = os.memfd_create("noria-worker")  # The folder may forbid running code.
            os.write(in_memory, built.read_bytes())
        library = ctypes.CDLL(f"/proc/self/fd/{in_memory}")
    except (OSError, subprocess.CalledProcessError) as error:
        detail = (getattr(error, "stderr", None) or str(error)).strip().splitlines()[0]
        raise NoriaError(
            f"{command[0]} could not build the worker for experts: {detail}. "
            "Check that it works, and that TMPDIR has room."
        ) from error
    for name, result in _FUNCTIONS.items():
        function = getattr(library, name)
        function.argtypes, function.restype = [ctypes.c_void_p], result
    library.set_up_worker.argtypes = [ctypes.c_void_p, ctypes.c_void_p]
    library.begin_pass.argtypes = [ctypes.c_void_p, ctypes.c_int64]
    assert library.shared_size() == ctypes.sizeof(Shared)
    return library
