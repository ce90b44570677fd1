"""Arithmetic must see exactly the file's bytes, whatever goes wrong or slowly."""

import errno
import os
import random
import threading
from contextlib import closing, contextmanager

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.links import SimulatedLink

from noria import NoriaError, NoriaWarning
from noria.base.units import MIB
from noria.formats.checkpoint import Extent, TensorInfo, locate
from noria.formats.tensor_types import TYPES
from noria.planning.layout import Layout
from noria.planning.placement import LEAST_STAGING, CacheSizes, Tier, least_room, place
from noria.streaming import reader
from noria.streaming.store import WeightStore


class Model:
    """Matrices of odd sizes at odd offsets, in two files that are cut through one of them."""

    def __init__(self, folder, seed=0):
        rng = random.Random(seed)
        rows = [rng.choice((1, 40, 700, 9000, 17_000)) for _ in range(14)]
        self.data, offset, cut = rng.randbytes(34 * sum(rows) + 96), 96, 96 + 17 * sum(rows)
        self.paths = [folder / f"{seed}.{part}" for part in "ab"]
        self.paths[0].write_bytes(self.data[:cut])
        self.paths[1].write_bytes(self.data[cut:])
        files = [Extent(path, 0, path.stat().st_size) for path in self.paths]
        self.bytes, infos = {}, []
        for number, count in enumerate(rows):
            extents = locate(files, offset, 34 * count)
            infos.append(TensorInfo(f"m{number}", TYPES["Q8_0"], (count, 32), extents))
            self.bytes[f"m{number}"] = self.data[offset : offset + 34 * count]
            offset += 34 * count
        groups = tuple(tuple(infos[start : start + 3]) for start in range(0, 12, 3))
        self.layout = Layout(groups, ends=tuple(infos[12:]), vectors=())

    @contextmanager
    def store(self, link=None, spare=0, ram=0):
        host_room = LEAST_STAGING + ram if link else None
        placement = place(self.layout, least_room(self.layout) + spare, host_room, CacheSizes())
        with closing(WeightStore(self.layout, placement, link)) as store:
            store.load(lambda size: None)
            yield store

    def check_pass(self, store, link=None, groups=4):
        checks = []
        for index, group in enumerate(self.layout.groups[:groups]):
            with store.group(index) as matrices:

                def is_right(matrices=matrices, group=group):
                    seen = [matrix.data.numpy().tobytes() for matrix in matrices]
                    return seen == [self.bytes[info.name] for info in group]

                checks.append(link.compute(is_right).result if link else is_right().__bool__)
        assert all(check() for check in checks)


@pytest.fixture
def model(tmp_path):
    return Model(tmp_path)


@pytest.fixture(params=["two tiers", "three tiers"])
def link(request):
    return SimulatedLink() if request.param == "three tiers" else None


@settings(max_examples=30)
@given(st.integers(0, 99), st.booleans(), st.integers(0, 2 * MIB), st.integers(0, 2 * MIB))
def test_any_placement_delivers_the_right_bytes(tmp_path_factory, seed, has_link, spare, ram):
    model, link = (
        Model(tmp_path_factory.getbasetemp(), seed),
        SimulatedLink(seed) if has_link else None,
    )
    with model.store(link, spare * (seed % 2), ram) as store:
        for groups in (4, 4, seed % 4, 4):  # One pass is abandoned halfway.
            model.check_pass(store, link, groups)
        embedding = model.layout.own_embedding
        if not store.resident(embedding):
            last, rows = embedding.shape[0] - 1, model.bytes[embedding.name]
            assert store.embedding_rows([last, 0]).numpy().tobytes() == rows[-34:] + rows[:34]
            assert store.embedding_rows([last]).numpy().tobytes() == rows[-34:]
            assert store.embedding_rows([0]).numpy().tobytes() == rows[:34]


@pytest.mark.parametrize("ignored", ["copy_after", "compute_after"])
def test_that_check_sees_a_missing_wait(model, ignored):
    link = SimulatedLink(delay=0.01)
    with model.store(link, ram=9 * MIB) as store, pytest.raises(AssertionError):
        setattr(link, ignored, lambda event: None)
        for _ in range(20):
            model.check_pass(store, link)


def test_tensors_larger_than_one_read(model, monkeypatch):
    monkeypatch.setattr(reader, "READ_BYTES", 8192)
    with model.store() as store:
        model.check_pass(store)


def test_streamed_bytes_are_counted_by_tier(model):
    link = SimulatedLink()
    with model.store(link, ram=MIB // 2) as store:
        model.check_pass(store, link)
        for tier in (Tier.RAM, Tier.DISK):
            expected = store.placement.bytes_in(tier, model.layout.layer_matrices)
            assert store.traffic[tier] == expected > 0


def test_refused_pinning_falls_back(model):
    link = SimulatedLink(most_pinned=LEAST_STAGING + MIB // 4)
    with pytest.warns(NoriaWarning, match="not be pinned"), model.store(link, ram=9 * MIB) as store:
        model.check_pass(store, link)
        assert not store.traffic[Tier.DISK]


@pytest.mark.parametrize("refused_at", ["open", "preadv"])
def test_refused_direct_reads_fall_back(model, link, refused_at, monkeypatch):
    import fcntl

    call = getattr(os, refused_at)

    def refuse(first, second, *rest, **named):
        flags = second if refused_at == "open" else fcntl.fcntl(first, fcntl.F_GETFL)
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return call(first, second, *rest, **named)

    monkeypatch.setattr(os, refused_at, refuse)
    with pytest.warns(NoriaWarning, match="refuses direct reads"), model.store(link) as store:
        model.check_pass(store, link)


def test_short_reads_are_continued(model, link, monkeypatch):
    read = os.preadv
    monkeypatch.setattr(os, "preadv", lambda file, into, at: read(file, [into[0][:65536]], at))
    with model.store(link) as store:
        model.check_pass(store, link)


def test_a_failed_read_is_an_error_and_the_next_pass_recovers(model, link, monkeypatch):
    def fail(*arguments):
        raise OSError(errno.EIO, "Input/output error")

    with model.store(link) as store:
        with monkeypatch.context() as patch, pytest.raises(NoriaError, match="Input/output error"):
            patch.setattr(os, "preadv", fail)
            for _ in range(9):
                model.check_pass(store, link)
        model.check_pass(store, link)


@pytest.mark.parametrize("damage", ["cut", "overwritten"])
def test_a_file_that_changes_is_an_error(model, link, damage):
    with model.store(link) as store, pytest.raises(NoriaError, match="changed or cut short"):
        with model.paths[0].open("r+b") as file:
            file.truncate(100) if damage == "cut" else file.write(b"x")
        os.utime(model.paths[0], ns=(1, 1))
        for _ in range(9):
            model.check_pass(store, link)


def test_widening_streams_less(model, link):
    with model.store(link) as store:
        model.check_pass(store, link)
        before = store.traffic.pop(Tier.DISK)
        store.widen(MIB)
        model.check_pass(store, link)
        assert before - MIB <= store.traffic[Tier.DISK] < before


def test_closing_leaves_no_thread_file_or_pinned_memory(model, link):
    def held():
        threads = {each for each in threading.enumerate() if each.name.startswith("noria")}
        return threads, {os.path.realpath(each) for each in os.scandir("/proc/self/fd")}

    threads_before, _ = held()
    with model.store(link, ram=MIB) as store:
        model.check_pass(store, link, groups=2)
    threads, files = held()
    assert threads <= threads_before
    assert not files & set(map(str, model.paths))
    assert not link or not link.pinned_bytes


@pytest.mark.parametrize("is_backed", [False, True])
def test_a_cache_of_the_usual_size_grows_without_pinning_more_ram(model, monkeypatch, is_backed):
    link, room = SimulatedLink(), least_room(model.layout, 1_200_000)
    sizes = CacheSizes(0, 1_200_000, usual=1_200_000 * is_backed)
    placement = place(model.layout, room, LEAST_STAGING + 20_000_000, sizes, ring_groups=0)
    with closing(WeightStore(model.layout, placement, link)) as store:
        store.load(lambda size: None)
        pin, pinned = link.pin, []
        monkeypatch.setattr(link, "pin", lambda host: pinned.append(len(host)) or pin(host))
        for cache_bytes in (500_000, 0, 500_000):
            store.make_room(cache_bytes)
            assert (store.placement.tiers == placement.tiers) == (not cache_bytes)
            model.check_pass(store, link)
    assert bool(pinned) != is_backed
