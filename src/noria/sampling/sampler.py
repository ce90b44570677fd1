"""The sampler. Its steps and their order are llama.cpp's, with logits processors before top-k."""

import math
import secrets
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from noria.base.errors import NoriaError
from noria.base.options import Sampling
from noria.sampling.logits import LogitsOptions, LogitsProcessor
from noria.sampling.logprobs import TokenLogprob, token_logprobs
from noria.sampling.noise import gumbel, position_keys


def penalised(logits: Tensor, penalty: float | Tensor) -> Tensor:
    """Logits under the repetition penalty."""
    return torch.where(logits > 0, logits / penalty, logits * penalty)


def check_finite(logit_sum: float) -> None:
    """Raise an error unless a sum of logits is finite, which it is only if each of them is."""
    if not math.isfinite(logit_sum):
        raise NoriaError(
            "the model produced numbers that are not finite. Its file or an adapter is probably "
            "damaged: download it again."
        )


class Sampler:
    """Draws the tokens of one sequence, and remembers them."""

    def __init__(
        self, settings: Sampling, prompt: Sequence[int], logits_options: LogitsOptions | None = None
    ) -> None:
        self.settings, self.logits_options = settings, logits_options or LogitsOptions()
        self.seed = secrets.randbits(32) if settings.seed in (None, -1) else settings.seed or 0
        self.tokens = list(prompt)
        self.logprob: TokenLogprob | None = None
        """Of the token drawn last, if the request asks for it."""
        self.processor = (
            LogitsProcessor(self.logits_options, prompt)
            if self.logits_options.moves_logits
            else None
        )

    def draw(self, logits: Tensor) -> int:
        """The next token, given the logits after all of `tokens`."""
        likeliest, is_sampled = self._likeliest(logits), self.settings.temp != 0
        # The host has nothing else to do while the device ends the pass.
        keys = position_keys(self.seed, len(self.tokens), 1) if is_sampled else None
        on_host = likeliest.cpu().numpy()
        found = len(on_host) // 2
        check_finite(on_host[0] + on_host[found])
        values, candidates, choice = on_host[:found], on_host[found + 1 :].astype(np.int64), 0
        if keys is not None and (count := self._survivors(values)) > 1:
            noise = gumbel(keys, candidates[:count])
            choice = int((values[:count] + self.settings.temp * noise).argmax())
        token = int(candidates[choice])
        if self.processor:
            self.processor.note(token)
        if (top := self.logits_options.top_logprobs) is not None:
            (self.logprob,) = token_logprobs(logits[None], [token], top)
        self.tokens.append(token)
        return token

    def _likeliest(self, logits: Tensor) -> Tensor:
        """The top k logits, best first, the sum of all, and the top k tokens: for a single copy."""
        # The sum is taken before any mask can hide a bad logit.
        settings, total = self.settings, logits.sum(0, keepdim=True)
        if settings.repeat_penalty != 1 and (window := self.logits_options.repeat_last_n):
            start = max(len(self.tokens) - window, 0) if window > 0 else 0
            recent = torch.tensor(sorted(set(self.tokens[start:])), device=logits.device)
            logits = logits.index_put((recent,), penalised(logits[recent], settings.repeat_penalty))
        if self.processor:
            logits = self.processor.steered(logits)
        if settings.temp == 0:
            values, candidates = logits.max(0, keepdim=True)
        else:
            values, candidates = logits.topk(min(settings.top_k or len(logits), len(logits)))
        return torch.cat([values.double(), total, candidates])

    def _survivors(self, values: NDArray[np.float64]) -> int:
        """How many of the sorted candidates pass top-p and min-p."""
        odds = np.exp(values - values[0])
        count = int(np.count_nonzero(odds >= self.settings.min_p))
        if self.settings.top_p < 1:
            reached = np.searchsorted(odds.cumsum(), self.settings.top_p * odds.sum())
            count = min(count, int(reached) + 1)
        return count
