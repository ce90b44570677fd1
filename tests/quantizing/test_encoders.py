import gguf
import numpy as np
import pytest
import torch

from noria.quantizing.encoders import ENCODERS, LARGEST_WEIGHT

# For weights of a normal distribution: a little above the least that the levels allow.
BOUNDS = {
    "Q8_0": 0.0053,
    "Q6_K": 0.0180,
    "Q5_K": 0.0365,
    "Q5_1": 0.0360,
    "Q5_0": 0.0420,
    "Q4_K": 0.0725,
    "Q4_0": 0.0850,
}


def normal(seed=0):
    return np.random.default_rng(seed).normal(0, 0.02, (64, 1024)).astype(np.float32)


def round_trip(name, weights, device="cpu"):
    blocks = ENCODERS[name](torch.from_numpy(weights).to(device)).cpu().numpy()
    return gguf.dequantize(blocks.reshape(len(weights), -1), gguf.GGMLQuantizationType[name])


def relative_error(decoded, weights):
    return np.linalg.norm(decoded - weights) / np.linalg.norm(weights)


@pytest.mark.parametrize("name", ENCODERS)
def test_the_gguf_package_decodes_the_blocks(name):
    assert relative_error(round_trip(name, normal()), normal()) < BOUNDS[name]


@pytest.mark.parametrize("name", ["Q8_0", "Q5_1", "Q5_0", "Q4_0"])
def test_the_search_beats_plain_rounding(name):
    kind = gguf.GGMLQuantizationType[name]
    weights = np.random.default_rng(1).standard_t(4, (64, 1024)).astype(np.float32)
    plain = gguf.dequantize(gguf.quantize(weights, kind), kind)
    assert relative_error(round_trip(name, weights), weights) < relative_error(plain, weights)


@pytest.mark.parametrize("name", ENCODERS)
def test_awkward_rows(name):
    noise = normal()[0]
    lone = np.eye(1, 1024, 300, dtype=np.float32)[0]
    rows = [
        *(np.full_like(noise, value) for value in (0, 0.37, -0.37)),
        noise + 1,
        noise - 1,
        lone,
        -lone,
        noise * (np.arange(1024) % 64 < 32),
        noise / np.abs(noise).max() * LARGEST_WEIGHT,
    ]
    weights = np.array([*rows, noise * 1e-36], np.float32)
    decoded = round_trip(name, weights)
    for ours, exact in zip(decoded[:-1], rows, strict=True):
        assert np.linalg.norm(ours - exact) <= 1.3 * BOUNDS[name] * np.linalg.norm(exact)
    assert not decoded[-1].any()


@pytest.mark.gpu
def test_a_gpu_rounds_as_well_as_the_cpu():
    for name in ENCODERS:
        on_cpu, on_gpu = (round_trip(name, normal(), device) for device in ("cpu", "cuda"))
        errors = [relative_error(decoded, normal()) for decoded in (on_cpu, on_gpu)]
        assert errors[1] == pytest.approx(errors[0], rel=0.005), name
