"""What a request may ask of the sampler beyond `Sampling`, with OpenAI's meanings."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from noria.base.errors import NoriaError
from noria.sampling.reasoning_budget import BudgetTracker, ReasoningBudget

if TYPE_CHECKING:
    from noria.sampling.grammar import Constraint

PENALTY_WINDOW = 64
MAX_PENALTY = 2
MAX_BIAS = 100
MAX_TOP_LOGPROBS = 20


@dataclass(frozen=True)
class LogitsOptions:
    """A request's penalties, bias and grammar. Immutable, so requests may share one."""

    presence_penalty: float = 0.0
    """Taken from the logit of each token that the answer already has. The prompt does not count."""
    frequency_penalty: float = 0.0
    """Taken once for each time that the answer has the token."""
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    top_logprobs: int | None = None
    """Note each token's log probability, and those of this many likeliest tokens."""
    constraint: "Constraint | None" = None
    repeat_last_n: int = PENALTY_WINDOW
    """How many of the last tokens `repeat_penalty` covers; -1 for the whole prompt and answer."""
    reasoning_limit: ReasoningBudget | None = None

    def __post_init__(self) -> None:
        _check_size("presence_penalty", self.presence_penalty, MAX_PENALTY)
        _check_size("frequency_penalty", self.frequency_penalty, MAX_PENALTY)
        if not isinstance(self.logit_bias, Mapping):
            raise NoriaError("logit_bias must map token ids to numbers.")
        object.__setattr__(self, "logit_bias", MappingProxyType(dict(self.logit_bias)))
        for token, bias in self.logit_bias.items():
            if type(token) is not int or token < 0:
                raise NoriaError(f"logit_bias takes token ids as keys, not {token!r:.40}.")
            _check_size(f"logit_bias for token {token}", bias, MAX_BIAS)
        top = self.top_logprobs
        if top is not None and (type(top) is not int or not 0 <= top <= MAX_TOP_LOGPROBS):
            raise NoriaError(
                f"top_logprobs must be a whole number, 0 to {MAX_TOP_LOGPROBS}, not {top!r:.40}."
            )

    @property
    def moves_logits(self) -> bool:
        penalties = self.presence_penalty or self.frequency_penalty
        return bool(penalties or self.logit_bias or self.constraint or self.reasoning_limit)

    def check_tokens(self, vocabulary_size: int) -> None:
        if (token := max(self.logit_bias, default=0)) >= vocabulary_size:
            raise NoriaError(
                f"logit_bias names token {token}, and this model's ids end at "
                f"{vocabulary_size - 1}. Use the ids that `noria tokenize` gives."
            )


def _check_size(name: str, value: object, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) <= most:
        raise NoriaError(f"{name} must be a number, -{most} to {most}, not {value!r:.40}.")


class LogitsProcessor:
    """Applies a `LogitsOptions` along one answer. It sees only drawn tokens, never drafted ones."""

    def __init__(self, logits_options: LogitsOptions, prompt: Sequence[int]) -> None:
        self._options = logits_options
        self.matcher = (
            logits_options.constraint.begin(prompt) if logits_options.constraint else None
        )
        limit = logits_options.reasoning_limit
        self._budget = BudgetTracker(limit, prompt) if limit else None
        self._counts: Counter[int] = Counter()
        self.offsets: Tensor | None = None
        """What biases and penalties add to each token's logit, once a token has been drawn."""

    def steered(self, logits: Tensor) -> Tensor:
        if self.offsets is None:
            self.offsets = self._biases(logits)
        logits = logits + self.offsets
        if self.matcher:
            forbidden = torch.from_numpy(self.matcher.forbidden()).to(logits.device)
            logits.masked_fill_(forbidden, -torch.inf)
        forced = self._budget.forced_token() if self._budget else None
        if forced is not None and logits[forced] > -torch.inf:
            logits.masked_fill_(
                torch.arange(len(logits), device=logits.device) != forced, -torch.inf
            )
        return logits

    def note(self, token: int) -> None:
        assert self.offsets is not None
        logits_options = self._options
        presence, frequency = logits_options.presence_penalty, logits_options.frequency_penalty
        if presence or frequency:
            self._counts[token] += 1
            penalty = presence + self._counts[token] * frequency
            self.offsets[token] = logits_options.logit_bias.get(token, 0.0) - penalty
        if self.matcher:
            self.matcher.advance(token)
        if self._budget:
            self._budget.advance(token)

    def _biases(self, logits: Tensor) -> Tensor:
        self._options.check_tokens(len(logits))
        biases, named = logits.new_zeros(len(logits)), self._options.logit_bias
        if named:
            biases[list(named)] = logits.new_tensor(list(named.values()))
        return biases
