"""llama-server's /completion: its body, and its replies."""

from collections.abc import Sequence
from typing import Annotated, Any

from noria.base.options import Sampling
from noria.engine.request import Request
from noria.engine.results import Completion, Event, PromptProgress
from noria.protocol.errors import ApiError
from noria.protocol.fields import only
from noria.protocol.openai.bodies import TextBody, TopLogprobs
from noria.protocol.openai.replies import token_entry
from noria.protocol.timings import prompt_progress, timings
from noria.protocol.writer import Json, Writer, sse
from noria.text.replies.detokenizer import detokenize
from noria.text.tokenizers.tokenizer import Tokenizer


class CompletionBody(TextBody):
    """The body of /completion, whose clients write a chat's control tokens themselves."""

    special: bool | None = True
    echo: Annotated[Any, only("Send it to /v1/completions", False, "")] = False
    n_probs: TopLogprobs = 0
    return_tokens: bool = False
    response_fields: Annotated[Any, only("Pick the fields from the reply")] = None

    def top_count(self) -> int | None:
        return self.n_probs or None


def generation_settings(sampling: Sampling) -> Json:
    """Sampling options under llama-server's names."""
    limit = -1 if sampling.max_tokens is None else sampling.max_tokens
    return {
        "n_predict": limit, "max_tokens": limit, "temperature": sampling.temp,
        "top_k": sampling.top_k, "top_p": sampling.top_p, "min_p": sampling.min_p,
        "repeat_penalty": sampling.repeat_penalty, "stop": list(sampling.stop),
        "seed": -1 if sampling.seed is None else sampling.seed,
    }  # fmt: skip


class CompletionWriter(Writer):
    """Writes the reply of /completion. Several answers make a list."""

    def __init__(
        self, model: str, tokenizer: Tokenizer, body: CompletionBody, requests: Sequence[Request]
    ) -> None:
        self.is_streamed, self.reports_progress = body.stream, body.return_progress
        self._model, self._tokenizer, self._body, self._requests = model, tokenizer, body, requests
        self._unfinished = dict.fromkeys(range(len(requests)), 0)
        """The tokens so far of each answer that goes on."""

    def whole(self, completions: Sequence[Completion]) -> Json | list[Json]:
        replies = []
        for index, each in enumerate(completions):
            tokens = each.token_ids if self._body.return_tokens else []
            event = Event(index, content=each.content, logprobs=each.logprobs, token_ids=tokens)
            replies.append(self._chunk(event) | self._ending(index, each))
        return replies if len(replies) > 1 else replies[0]

    def start(self) -> str:
        return self.keep_alive()

    def write(self, event: Event) -> str:
        chunk = self._chunk(event)
        if event.completion:
            del self._unfinished[event.index]
            chunk |= self._ending(event.index, event.completion)
        return sse(chunk)

    def keep_alive(self) -> str:
        return sse(self._empty_chunk())

    def progress(self, progress: PromptProgress) -> str:
        return sse(self._empty_chunk() | {"prompt_progress": prompt_progress(progress)})

    def fail(self, error: ApiError) -> str:
        return sse(error.body())

    def _empty_chunk(self) -> Json:
        return self._chunk(Event(min(self._unfinished)))

    def _chunk(self, event: Event) -> Json:
        self._unfinished[event.index] += len(event.token_ids)
        chunk = {
            "index": event.index, "content": event.content, "tokens": event.token_ids,
            "stop": False, "id_slot": -1, "tokens_predicted": self._unfinished[event.index],
            "tokens_evaluated": len(self._requests[event.index].prompt),
        }  # fmt: skip
        probabilities = [
            self._token(each.token, each.logprob)
            | {"top_logprobs": [self._token(*other) for other in each.top]}
            for each in event.logprobs
        ]
        return chunk | {"completion_probabilities": probabilities} if probabilities else chunk

    def _token(self, token: int, logprob: float) -> Json:
        return {"id": token} | token_entry(self._tokenizer, token, logprob)

    def _ending(self, index: int, completion: Completion) -> Json:
        sampling, count = self._requests[index].sampling, len(completion.token_ids)
        is_cut, word = completion.finish_reason == "length", completion.stop_string
        # A prompt of ids may use rows of the model that the tokenizer has no text for.
        size = self._tokenizer.size
        known = [token for token in completion.prompt_ids if token < size]
        return {
            "stop": True,
            "stop_type": "limit" if is_cut else "word" if word else "eos",
            "stopping_word": word or "",
            "truncated": is_cut and count != sampling.max_tokens,
            "has_new_line": "\n" in completion.content,
            "model": self._model,
            "prompt": detokenize(self._tokenizer, known, special=True),
            "generation_settings": generation_settings(sampling) | {"seed": completion.seed},
            "tokens_predicted": count,
            "tokens_cached": completion.stats.cached_tokens,
            "timings": timings(completion),
        }
