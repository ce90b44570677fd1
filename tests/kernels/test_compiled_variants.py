"""A launch that skips Triton's search must find the variant that Triton would."""

import random

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

from noria.kernels.triton.compiled import CompiledVariants


def kernel(x, stride, count, address: tl.int64, scale, BLOCK: tl.constexpr, ADD: tl.constexpr = 0):
    """It is never compiled."""


def decode():
    """A function that a kernel takes as a constant, like the next."""


def decode_otherwise():
    pass


class Driver:
    stream = 0

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return self.stream

    def get_current_target(self):
        return GPUTarget("cuda", 86, 32)


class Variant(CompiledKernel):
    """It notes its launches in place of running."""

    function, packed_metadata = 7, (4, 1, 0)
    module = src = name = None

    def __init__(self, key, launches):
        self._key, self._launches = key, launches

    def _init_handles(self):
        pass

    def run(self, *arguments):
        self._launches.append((self._key, arguments[:6], arguments[9:]))


@pytest.fixture
def launches(monkeypatch):
    noted = []

    def compile_variant(function, key, signature, device, *_):
        return function.device_caches[device][0].setdefault(key, Variant(key, noted))

    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "1")
    monkeypatch.setattr(triton.runtime.driver, "_active", Driver())
    monkeypatch.setattr(JITFunction, "_do_compile", compile_variant)
    return noted


def test_each_launch_gets_the_variant_and_the_arguments_that_triton_gives_it(launches, monkeypatch):
    function = JITFunction(kernel, do_not_specialize=["count", "address"])
    variants, rng, searches = CompiledVariants(function), random.Random(0), []
    tensors = [
        None,
        *(torch.zeros(99, dtype=t)[n:] for t in (torch.int8, torch.int32) for n in (0, 4)),
    ]
    numbers, search = [0, 1, 16, 17, 2**31 - 1, 2**31, -(2**31) - 16], function.run
    monkeypatch.setattr(function, "run", lambda *a, **k: (searches.append(1), search(*a, **k))[1])
    for _ in range(2000):
        arguments = rng.choice(tensors), *rng.choices(numbers, k=2), 2**40, rng.choice([1, 1.0])
        options = rng.choice([{"BLOCK": 8}, {"BLOCK": 8, "ADD": 1, "num_warps": 1}])
        grid = (3, 2, 5)[: rng.randint(1, 3)]
        triton.runtime.driver.active.stream = rng.randrange(3)
        variants.launch(grid, arguments, options)
        search(*arguments, grid=grid, warmup=False, **options)
        ours, theirs = launches[-2:]
        assert ours[:2] == theirs[:2]
        assert all(a is b for a, b in zip(ours[2], theirs[2], strict=True))
    assert len({key for key, *_ in launches}) > 100
    assert len(searches) < 300


def test_functions_as_arguments_get_their_own_variants(launches):
    variants = CompiledVariants(JITFunction(kernel))
    for function in [JITFunction(decode), JITFunction(decode_otherwise)] * 2:
        variants.launch((1,), (None, 0, 0, 0, 1.0, function), {})
    first, second, *again = (key for key, *_ in launches)
    assert first != second
    assert again == [first, second]
