from collections import Counter

import numpy as np
import pytest
import torch
import transformers

from noria import NoriaError
from noria.base.options import Sampling
from noria.sampling.noise import gumbel, gumbel_in_torch, position_keys
from noria.sampling.sampler import Sampler

LOGITS = 1.5 * torch.randn(50, generator=torch.Generator().manual_seed(0))
HISTORY = LOGITS.topk(2).indices.tolist() * 2


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temp": 1.7, "top_k": 6, "top_p": 1, "min_p": 0},
        {"temp": 1.0, "top_k": 0, "top_p": 0.6, "min_p": 0, "repeat_penalty": 1.8},
        {"temp": 3.0, "top_k": 999, "top_p": 1, "min_p": 0.2},
    ],
)
def test_draws_follow_transformers_processors_in_llama_cpps_order(settings):
    each, draws = Sampling(**settings), 3000
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(each.repeat_penalty),
        transformers.TopKLogitsWarper(each.top_k or 50),
        transformers.TopPLogitsWarper(each.top_p),
        transformers.MinPLogitsWarper(each.min_p),
        transformers.TemperatureLogitsWarper(each.temp),
    ]
    scores = transformers.LogitsProcessorList(steps)(torch.tensor([HISTORY]), LOGITS[None].clone())
    expected = {token: draws * p for token, p in enumerate(scores[0].softmax(0).tolist()) if p}
    counts = Counter(
        Sampler(Sampling(**settings, seed=seed), HISTORY).draw(LOGITS) for seed in range(draws)
    )
    assert set(counts) == set(expected)
    assert all(abs(counts[token] - mean) < 4 * mean**0.5 for token, mean in expected.items())


def test_the_penalty_forgets_after_64_tokens():
    best, settings = int(LOGITS.argmax()), Sampling(temp=0, repeat_penalty=50)
    filler = int(LOGITS.argmin())
    assert Sampler(settings, [best] + [filler] * 63).draw(LOGITS) != best
    assert Sampler(settings, [best] + [filler] * 64).draw(LOGITS) == best


@pytest.mark.parametrize("temp", [0, 0.8])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_give_no_token(device, temp, bad):
    logits = torch.randn(130_000, device=device)
    logits[77_777] = bad
    with pytest.raises(NoriaError, match="not finite"):
        Sampler(Sampling(temp=temp), [1]).draw(logits)


@pytest.mark.parametrize("seed", [0, 7, 2**63, 2**64 - 1])
def test_noise_has_the_bits_of_splitmix64(seed):
    def splitmix64(state, steps):
        x = (state + steps * 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    assert splitmix64(0, 1) == 0xE220A8397B1DCDAF  # The generator's well-known first output
    key, tokens = splitmix64(splitmix64(seed - 2**63, 0), 4000), [0, 1, 151_935]
    uniform = np.array([(splitmix64(key, token) % 2**52 + 0.5) / 2**52 for token in tokens])
    noise = gumbel(position_keys(seed, 4000, 1), np.array(tokens))
    assert noise.tolist() == (-np.log(-np.log(uniform))).tolist()


def test_noise_is_standard_gumbel_and_unrelated_along_every_axis(device):
    keys = np.stack([position_keys(seed, 0, 40) for seed in (*range(39), 2**64 - 1)])[:, :, None]
    noise = gumbel(keys, np.arange(40))
    assert noise.mean() == pytest.approx(np.euler_gamma, abs=0.02)
    assert noise.var() == pytest.approx(np.pi**2 / 6, abs=0.06)
    for axis in range(3):
        assert abs(np.corrcoef(noise.ravel(), np.roll(noise, 1, axis).ravel())[0, 1]) < 0.015
    there = gumbel_in_torch(torch.from_numpy(keys).to(device), torch.arange(40, device=device))
    np.testing.assert_allclose(there.cpu(), noise, atol=1e-5)
