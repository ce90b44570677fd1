"""The structures of `worker.h`, which explains their fields."""

from ctypes import Structure, c_double, c_int64, c_void_p
from typing import Any


def _fields(**names: Any) -> list[tuple[str, Any]]:
    return list(names.items())


class Pool(Structure):
    """One tier's slots of one size."""

    _fields_ = _fields(
        slot_of=c_void_p, occupants=c_void_p, starts=c_void_p, open=c_int64, hand=c_int64
    )


class Report(Structure):
    """What a pass used and moved, and its first failed read."""

    _fields_ = _fields(
        uses=c_int64, hits=c_int64, link_bytes=c_int64, disk_bytes=c_int64, cpu_experts=c_int64,
        error=c_int64, error_file=c_int64, error_offset=c_int64,
    )  # fmt: skip


class Prefill(Structure):
    """What a prompt needs beyond a small pass."""

    _fields_ = _fields(
        counts=c_void_p, orders=c_void_p, moves_left=c_void_p, is_long=c_int64,
        multiply=c_void_p, arguments=c_void_p,
        jobs=c_void_p, job_count=c_void_p, room=c_int64, results=c_int64,
        first_row=c_double, further_row=c_double, factor=c_double, between_shares=c_double,
    )  # fmt: skip


class Shared(Structure):
    """All that Python and the worker share. Its other tables are arrays of int64."""

    _fields_ = _fields(
        layer_count=c_int64, count=c_int64, used=c_int64, most_rows=c_int64,
        layers=c_void_p, offsets=c_void_p, usage=c_void_p, totals=c_void_p, lasting=c_void_p,
        use_weight=c_double, lasting_weight=c_double, disk_factor=c_double,
        most_counted_rows=c_double,
        mailbox=c_void_p, request=c_void_p, reply_words=c_int64,
        rows=c_void_p, width=c_int64, row_stride=c_int64,
        files=c_void_p, reads=c_void_p, most_bytes_read_ahead=c_int64,
        lead=c_void_p, cpu_pool=c_void_p, next_step=c_void_p, most_jobs=c_int64,
        most_step_words=c_int64, results=c_int64, result_bytes=c_int64, biases=c_int64,
        bias_bytes=c_int64,
        link_rate=c_double, cpu_rate=c_double, prefill=Prefill, report=Report,
    )  # fmt: skip
