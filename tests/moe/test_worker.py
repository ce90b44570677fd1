"""The native worker, with this file in the place of the GPU. What it is told to use is checked."""

import ctypes
import errno
import os
import shutil
import signal
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import replace

import locality
import numpy as np
import pytest
import routing as replay
import synthetic
import torch
from support import running, tiny
from support.links import BlockingLink

from noria.base.errors import NoriaError
from noria.formats.reading import whole_file
from noria.kernels import mailbox as fields
from noria.model.loading import load_transformer
from noria.moe.eviction import HITS, USES
from noria.moe.native import library
from noria.moe.worker import ExpertWorker
from noria.planning.placement import Tier


class Device:
    """Posts requests as `kernels/triton/misses.py` does. It does moves ahead as late as it may."""

    def __init__(self, plan, model):
        self.runner, self.cache = model.lead.experts, model.lead.weights.experts
        self.layers, self.count = len(plan.layout.experts), len(plan.layout.experts[0])
        self.used, self.width = plan.layout.used_experts, plan.checkpoint.config.width
        self.matrices = [group for layer in plan.layout.experts for group in layer]
        self.mailbox, self._ahead = self.runner.mailbox, []
        serving = self.mailbox, self.runner.miss_policy, self.runner.native_experts()
        self.worker = ExpertWorker(plan.layout, self.cache, *serving)
        self.words, self.number = self.mailbox.words.numpy(), 0
        paths = {info.extents[0].path for group in self.matrices for info in group}
        self._files = {path: memoryview(path.read_bytes()) for path in paths}

    def run(self, chosen, guessed=None, *, checks=True):
        """A pass whose layers choose `chosen[layer, row]`. Returns the experts left to the CPU."""
        self.cache.begin_pass(is_long=False)
        assert self.worker.can_serve(chosen.shape[1])
        with self.worker.serving(self.layers, lambda: None):
            return [
                self.ask(
                    layer, chosen[layer], (chosen if guessed is None else guessed)[layer + 1 :]
                )
                and self.use(layer, chosen[layer], checks)
                for layer in range(self.layers)
            ]

    def ask(self, layer, chosen, guessed):
        self.number += 1
        self._rows = torch.randn(len(chosen), self.width)
        lists = np.stack([chosen, *guessed[:1]], 1)
        head = fields.header(layer, *lists.shape[:2])
        data = np.hstack([head, lists.ravel(), self._rows.numpy().view(np.uint32).ravel()])
        self.mailbox.request.numpy()[: len(data)] = self.number << 32 | data
        start = fields.slots_start(min(chosen.size, self.count))
        words = self.words[fields.REPLY :][: start + chosen.size]
        self._wait(lambda: (words >> fields.DATA_BITS == self.number % fields.TAGS + 1).all())
        reply = words % (1 << fields.DATA_BITS)
        now, ahead = reply[[fields.MOVES_NOW, fields.MOVES_AHEAD]]
        moves = reply[fields.MOVES : start].reshape(-1, 3).tolist()
        for source, target, size in self._ahead + moves[:now]:
            ctypes.memmove(target, source, size)
        self._ahead = moves[now : now + ahead]
        self._slots = dict(zip(chosen.ravel().tolist(), reply[start:].tolist(), strict=True))
        self._wait(lambda: self.words[fields.COMPUTED] >= reply[fields.AWAITED])
        return not self.worker.shared.report.error

    def use(self, layer, chosen, checks):
        left = {number for number in chosen.ravel().tolist() if not self._slots[number]}
        for pair, number in enumerate(chosen.ravel().tolist() if checks else ()):
            key = layer * self.count + number
            if number in left:
                expected = self._product(key, pair // self.used)
                assert torch.equal(self.mailbox.results[pair], expected)
                continue
            for at, stored in zip(self.cache.stored[key].offsets, self._stored(key), strict=True):
                assert ctypes.string_at(self._slots[number] + at, len(stored)) == stored
        return left

    def _stored(self, key):
        return [
            bytes(info.derive(range(info.shape[0])))
            if info.derive
            else self._files[info.extents[0].path][info.extents[0].offset :][: info.size]
            for info in self.matrices[key]
        ]

    def _product(self, key, row):
        """By the CPU back end, called from Python on the file's own bytes."""
        cpu, out = self.runner.cpu, torch.empty(self.width)
        matrices = [np.frombuffer(bytes(each) + bytes(64), np.uint8) for each in self._stored(key)]
        biases = cpu.biases + key * cpu.bias_bytes
        job = (*(each.ctypes.data for each in matrices), biases, out.data_ptr(), 0, 1)
        kind = self.runner.kinds[key // self.count]
        cpu.backend.experts(self._rows, np.array([row]), [job], kind, cpu.gate_up)
        return out

    def _wait(self, is_done):
        deadline = time.monotonic() + 30
        while not is_done():
            assert time.monotonic() < deadline, "the worker does not answer"
            os.sched_yield()


@contextmanager
def device_for(path, vram, ram, *, cpu=False, **changes):
    plan = running.squeezed(running.plan_for(path, device="cpu", ctx_size=128), vram, ram)
    plan = replace(plan, cpu_experts=cpu, **changes)
    with closing(load_transformer(plan, link=BlockingLink(delay=0))) as model:
        device = Device(plan, model)
        with closing(device.worker):
            yield device


def choices(device, rng, rows=1):
    """Of `[layers, rows, used]`, with favourites."""
    shape = device.layers, rows, device.count
    merits = rng.gumbel(size=shape) - np.log(np.arange(1, device.count + 1))
    return np.argsort(-merits)[..., : device.used]


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    """768 experts of one size, in slots of 24 KiB."""
    shape = synthetic.Shape(12, 64, 64, 1, 1, tied=False, vocabulary=512, experts=64, used=4)
    return synthetic.write(tmp_path_factory.mktemp("worker") / "many.gguf", shape, "Q4_0")


SLOT = 6 * 4096


@pytest.mark.parametrize("cpu", [False, True])
@pytest.mark.parametrize(("vram", "ram"), [(12, 44), (40, 300), (100, 800)])
def test_the_device_is_only_ever_given_whole_experts(many, vram, ram, cpu):
    rng, left = np.random.default_rng(vram), []
    with device_for(many, vram * SLOT, ram * SLOT, cpu=cpu) as device:
        for number in range(30):
            chosen = choices(device, rng, rng.choice([1, 1, 2, 4]))
            wrong = choices(device, rng, chosen.shape[1])
            device.worker.shared.cpu_rate = device.worker.shared.link_rate * rng.uniform(0.01, 4)
            left += device.run(chosen, wrong if number % 4 == 0 else None)
        traffic = device.cache.traffic
    assert any(left) == cpu
    assert 0 < traffic[HITS] < traffic[USES]
    assert traffic[Tier.RAM] > 0
    assert (traffic[Tier.DISK] > 0) == (ram < 768)


@pytest.mark.parametrize(("family", "share_in_ram"), [("qwen3moe", 0.6), ("gptoss", 1)])
def test_unaligned_files_and_experts_with_biases(family, share_in_ram):
    """gpt-oss's experts are derived as they are read, so the worker needs them all in RAM."""
    folder, rng = tiny.folder(family), np.random.default_rng(0)
    ram = int(sum(running.plan_for(folder).placement.experts.device) * share_in_ram)
    with device_for(folder, 0, ram, cpu=True) as device:
        left = [each for _ in range(30) for each in device.run(choices(device, rng))]
        assert (device.cache.traffic[Tier.DISK] > 0) == (share_in_ram < 1)
    assert any(left)


@pytest.mark.parametrize("share", [0.15, 0.5, 0.75])
def test_the_worker_keeps_much_used_experts_as_well_as_exact_lfu(many, share):
    rng = np.random.default_rng(0)
    with device_for(many, int(share * 768) * SLOT, 800 * SLOT) as device:
        passes = [choices(device, rng) for _ in range(300)]
        device.cache.resident.keep_open(0)
        device.cache.resident.keep_open(slots := len(device.cache.resident.starts(0)))
        for chosen in passes:
            device.run(chosen, chosen[:0], checks=False)
        traffic = device.cache.traffic
    trace = [(layer[0] + 64 * n).tolist() for each in passes for n, layer in enumerate(each)]
    assert traffic[USES] - traffic[HITS] == pytest.approx(replay.ours(trace, slots), rel=0.05)


def test_the_disk_gives_little_more_than_what_the_best_fixed_contents_would_lack(tmp_path):
    """Every miss is moved to VRAM, and must not push a much used expert out of both tiers."""
    shape = synthetic.Shape(4, 64, 64, 1, 1, tied=False, vocabulary=512, experts=512, used=10)
    path, rng = synthetic.write(tmp_path / "wide.gguf", shape, "Q4_0"), np.random.default_rng(0)
    lengths = np.array([locality.row_lengths(512, 10, rng) for _ in range(4)])
    passes = np.argsort(-rng.standard_normal((900, 4, 1, 512)) * lengths[:, None])[..., :10]
    with device_for(path, 370 * SLOT, 950 * SLOT) as device:
        for number, chosen in enumerate(passes):
            if number == 400:
                device.cache.traffic.clear()
            device.run(chosen, checks=False)
        read, cache = device.cache.traffic[Tier.DISK] / device.cache.size(0), device.cache
        held = len(cache.resident.starts(0)) + len(cache.host.starts(0))
    uses = np.bincount((passes + 512 * np.arange(4)[:, None, None]).ravel(), minlength=2048)
    assert read / cache.traffic[USES] < 2.2 * np.sort(uses)[:-held].sum() / uses.sum()


@pytest.mark.parametrize(("cpu_rate", "count"), [(1e3, 0), (1e6, 2), (3e6, 3), (1e9, 4)])
def test_the_link_and_the_cpu_share_the_misses_by_their_rates(many, cpu_rate, count):
    with device_for(many, 0, 800 * SLOT, cpu=True) as device:
        device.worker.shared.link_rate, device.worker.shared.cpu_rate = 1e6, cpu_rate
        chosen = np.tile(np.arange(60, 64), (12, 1, 1))
        assert len(device.run(chosen, chosen[:0])[0]) == count


def test_guesses_are_fetched_while_the_cpu_works(many):
    with device_for(many, 40 * SLOT, 800 * SLOT, cpu=True) as device:
        device.worker.shared.link_rate, device.worker.shared.cpu_rate = 1e12, 1e12
        left = device.run(np.tile(np.arange(60, 64), (12, 1, 1)))
    assert [len(each) for each in left] == [4] + [0] * 11


@pytest.mark.parametrize("cpu", [False, True])
@pytest.mark.parametrize("fault", ["cut short", "rewritten", "unreadable"])
def test_a_failed_read_ends_the_pass_and_leaves_no_half_of_an_expert(many, tmp_path, fault, cpu):
    path, rng = tmp_path / "copy.gguf", np.random.default_rng(0)
    shutil.copy2(many, path)
    with device_for(path, 12 * SLOT, 100 * SLOT, cpu=cpu) as device:
        descriptor = device.cache.reader.open_files()[0].descriptor
        saved, chosen = os.dup(descriptor), choices(device, rng, 3)
        if fault == "cut short":
            os.truncate(path, many.stat().st_size // 2)
        elif fault == "rewritten":
            path.write_bytes(bytes(many.stat().st_size))
        else:
            os.dup2(folder := os.open(tmp_path, os.O_RDONLY), descriptor)
            os.close(folder)
        reason = os.strerror(errno.EISDIR) if fault == "unreadable" else "was changed or cut short"
        with pytest.raises(NoriaError, match=f"copy.gguf .*{reason}"):
            device.run(chosen)
        os.dup2(saved, descriptor)
        os.close(saved)
        shutil.copy2(many, path)
        device.run(chosen)


def test_ctrl_c_is_noticed_while_the_worker_waits(many):
    with device_for(many, 12 * SLOT, 100 * SLOT) as device:
        chosen = choices(device, np.random.default_rng(0))
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt), device.worker.serving(12, lambda: None):
            device.ask(0, chosen[0], chosen[1:])
        device._ahead = []
        device.run(chosen)


def test_a_mirror_takes_some_of_the_reads(many, tmp_path):
    """The mirror is spoilt after loading, so that its share shows as an error."""
    mirror, rng = tmp_path / "mirror.gguf", np.random.default_rng(0)
    shutil.copy2(many, mirror)
    with device_for(many, 12 * SLOT, 44 * SLOT, mirrors={many: whole_file(mirror)}) as device:
        device.run(choices(device, rng, 4))
        os.utime(mirror, ns=(0, 0))
        with pytest.raises(NoriaError, match=r"mirror\.gguf was changed"):
            [device.run(choices(device, rng, 4)) for _ in range(200)]


def test_no_word_of_an_older_reply_stays_behind(many):
    """Its tag would come round again, and a longer reply would then seem to have arrived."""
    with device_for(many, 40 * SLOT, 800 * SLOT) as device:
        for rows in (4, 1):
            device.run(choices(device, np.random.default_rng(0), rows))
        tags = device.words[fields.REPLY :][: device.mailbox.replies.shape[1]] >> fields.DATA_BITS
        assert set(tags.tolist()) == {0, device.number + 1}


def test_a_compiler_that_fails_is_named(monkeypatch):
    monkeypatch.setenv("CC", "false")
    with pytest.raises(NoriaError, match="false could not build the worker for experts"):
        library.worker_library.__wrapped__()
