"""What an answer comes to."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

FinishReason: TypeAlias = Literal["stop", "length"]


@dataclass(kw_only=True)
class Stats:
    passes: int = 0
    """Passes after the prompt's."""
    tokens_per_pass: float = 0.0
    tokens_per_s: float = 0.0
    """Tokens after the first, over `decode_s`."""
    drafted_tokens: int = 0
    cached_tokens: int = 0
    """Tokens of the prompt that did not have to be read again."""
    prefill_s: float = 0.0
    decode_s: float = 0.0
    """`draft_s` and `pass_s` together."""
    draft_s: float = 0.0
    pass_s: float = 0.0
    bytes_from_ram: int = 0
    """Weights streamed for this answer, the prompt's pass included."""
    bytes_from_disk: int = 0
    expert_uses: int = 0
    """Experts that its passes used, each counted once a pass."""
    expert_hits: int = 0
    """Those that were already where the arithmetic happens."""


@dataclass(frozen=True, kw_only=True)
class Completion:
    text: str
    prompt_ids: list[int]
    token_ids: list[int]
    """Without the end token."""
    finish_reason: FinishReason
    """`stop` for an end token or a stop string, `length` for `max_tokens` or a full context."""
    seed: int
    stats: Stats


@dataclass(kw_only=True)
class Status:
    """An engine's requests now, and its totals since it was loaded."""

    running: int = 0
    waiting: int = 0
    cache_tokens_used: int = 0
    passes: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    decoding_steps: int = 0
    """One for each request that gained tokens in a pass."""
    bytes_from_ram: int = 0
    bytes_from_disk: int = 0
    expert_uses: int = 0
    expert_hits: int = 0
    busy_s: float = 0.0
