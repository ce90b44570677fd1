"""Processes of a cluster that a test started."""

import time
from contextlib import suppress

import psutil


def family(pid=None):
    return psutil.Process(pid).children(recursive=True)


def titled(title):
    """This process's descendants alone, since other tests run clusters too."""
    found = []
    for process in family():
        with suppress(psutil.Error):
            if process.cmdline()[:1] and process.cmdline()[0].startswith(f"ray::noria-{title}"):
                found.append(process)
    return found


def eventually(condition, seconds=60):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.02)


def have_ended(processes):
    def is_over(process):
        with suppress(psutil.NoSuchProcess):
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(is_over, processes))
