"""Requests that share passes, and the prefix cache, against answering each alone and afresh."""

import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import tiny, tiny_adapter
from support.running import assert_own_tokens, squeezed

import noria
from noria.base.options import LoadOptions, Sampling
from noria.base.progress import silent
from noria.engine.engine import Engine
from noria.engine.pass_logits import head_rows
from noria.engine.request import Request
from noria.engine.results import completions
from noria.engine.row_budget import admitted, share_rows
from noria.kvcache import prefix_files
from noria.loading.model_files import ModelFiles
from noria.loading.planner import Planner


class Rig:
    def __init__(self, engine):
        self.engine = engine

    def stream(self, prompt, seed=0, n=25):
        request = Request(prompt, Sampling(seed=seed, max_tokens=n), warns_if_cut_off=False)
        return noria.Stream(self.engine.submit(request))

    def answer(self, *arguments, **named):
        stream = self.stream(*arguments, **named)
        assert "".join(stream) == stream.completion.text
        return stream.completion


@contextmanager
def running(model=None, sequences=8, prefix_ram=None, elastic=False, **options):
    """All requests share one context's worth of cache."""
    settings = LoadOptions(**{"device": "cpu", "draft": "none", "ctx_size": 512} | options)
    source = ModelFiles(model or tiny.folder())
    plan = Planner.here(source, settings).with_workload(sequences=sequences).plan()
    capacity = replace(plan.capacity, cache_tokens=settings.ctx_size)
    plan = replace(plan, capacity=capacity)
    plan = squeezed(plan, 150_000, elastic=True) if elastic else plan
    plan = plan if prefix_ram is None else replace(plan, prefix_ram=prefix_ram)
    with closing(Engine(plan, source.tokenizer, settings.draft_nodes, silent)) as engine:
        yield Rig(engine)


def words(seed, count):
    return random.Random(seed).choices(range(260, 500), k=count)


def afresh(*arguments, ctx_size=512, **named):
    with running(sequences=1, ctx_size=ctx_size) as rig:
        return rig.answer(*arguments, **named).token_ids


@given(st.lists(st.integers(1, 300), min_size=1, max_size=9), st.integers(9, 200))
def test_rows_are_shared_without_starving_anyone(unread, budget):
    rows = share_rows(unread, 4 * budget, budget)
    assert all(1 <= got <= wanted for got, wanted in zip(rows, unread, strict=True))
    assert sum(rows) == min(sum(unread), budget if 1 in unread else 4 * budget)
    unfinished = [got for got, wanted in zip(rows, unread, strict=True) if got < wanted]
    assert not unfinished or max(rows) <= min(unfinished) + 1


def test_plain_rows_share_products_with_the_output_matrix_and_trees_take_few():
    assert [head_rows(row, range(70), 70) for row in (0, 64, 69)] == [32, 6, 1]
    assert [head_rows(row, [0, 20, 40], 42) for row in (0, 7, 40)] == [4, 4, 2]


def test_admission_is_in_order():
    assert [admitted([3, 4, 9, 1], pages) for pages in (3, 8, 99)] == [1, 2, 4]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"draft": "ngram", "n_gpu_layers": 0},
        {"draft": "itself", "draft_nodes": 40},
        {"draft": "itself", "n_gpu_layers": 0, "ctx_size": 192},
        {"ctx_size": 192, "prefix_ram": 0},
        {"draft": "itself", "ctx_size": 1024, "elastic": True},
    ],
)
def test_each_request_gives_the_same_tokens_among_others(options):
    """In the small contexts, requests push each other out as they grow."""
    options = options | ({"draft": tiny.folder()} if options.get("draft") == "itself" else {})
    jobs = [
        (words(0, 40)[: 7 * (i % 7)] + words(i, 1 + i * i % 90), i, 20 + 3 * i) for i in range(14)
    ]
    with running(**options) as rig, ThreadPoolExecutor(len(jobs)) as pool:
        together = list(pool.map(lambda job: rig.answer(*job), jobs))
        status = rig.engine.status()
    assert [each.token_ids for each in together] == [afresh(*job) for job in jobs]
    assert status.decoding_steps > 1.5 * status.passes
    assert (status.running, status.waiting, status.cache_tokens_used) == (0, 0, 0)
    assert status.prompt_tokens == sum(len(prompt) for prompt, *_ in jobs)


def test_a_long_prompt_and_a_stalled_reader_hold_nobody_up():
    with running(ctx_size=2048) as rig:
        stalled = rig.stream(words(1, 5), n=200)
        first = next(stalled)
        before = rig.engine.status().generated_tokens
        rig.answer(words(2, 1280), n=1)
        assert rig.engine.status().generated_tokens - before == 10 + 1
        assert first + "".join(stalled) == stalled.completion.text
    assert stalled.completion.token_ids == afresh(words(1, 5), n=200)


def test_requests_that_arrive_together_read_and_hold_their_common_start_once():
    prompts = [words(0, 200) + words(seed, 5) for seed in range(1, 6)]
    with running() as rig:
        settings = Sampling(seed=0, max_tokens=25)
        answers = completions(rig.engine.submit(*(Request(each, settings) for each in prompts)))
        assert rig.engine.status().passes == 25 + 1  # Unshared, the cache would hold two.
    assert [each.stats.cached_tokens for each in answers] == [0] + [200] * 4
    assert [each.token_ids for each in answers] == list(map(afresh, prompts))


@pytest.mark.parametrize("prefix_ram", [10**7, 0])
def test_weights_return_after_a_long_conversation_which_is_not_lost(prefix_ram):
    with running(ctx_size=4096, elastic=True, prefix_ram=prefix_ram) as rig:
        weights = rig.engine.model
        assert not rig.answer(words(1, 9)).stats.bytes_from_disk
        long = rig.answer(words(2, 3900))
        assert weights.is_streaming
        rig.answer(words(3, 9), n=20)
        assert weights.is_streaming == (not prefix_ram)
        prompt = long.prompt_ids + long.token_ids + words(4, 3)
        second = rig.answer(prompt)
        assert second.stats.cached_tokens == 3924
        for seed in range(12):
            last = rig.answer(words(seed, 9), n=30)
        assert not last.stats.bytes_from_disk
    assert second.token_ids == afresh(prompt, ctx_size=4096)


def test_cancelling_and_failing_harm_only_that_request():
    def fail(logits):
        raise noria.NoriaError("only this one")

    with running() as rig:
        streams = [rig.stream(words(i, 9)) for i in range(3)]
        for stream in streams:
            next(stream)
        streams[0].close()
        rig.engine._scheduler.requests[1].answer.sampler.draw = fail
        list(streams[2])
        assert (list(streams[0]), streams[0].completion) == ([], None)
        with pytest.raises(noria.NoriaError, match="only this one"):
            list(streams[1])
        assert rig.engine.status().generated_tokens < 25 + 12
    assert streams[2].completion.token_ids == afresh(words(2, 9))


@pytest.mark.parametrize(("context", "prefix_ram"), [(512, 0), (160, None)])
def test_a_second_turn_reads_only_its_new_tokens_after_a_side_request(device, context, prefix_ram):
    with running(ctx_size=context, prefix_ram=prefix_ram, device=device) as rig:
        first = rig.answer(words(1, 70))
        rig.answer(words(2, 120))
        prompt = first.prompt_ids + first.token_ids + words(3, 11)
        second = rig.answer(prompt)
    assert second.stats.cached_tokens == 70 + 24
    assert_own_tokens(tiny.folder(), second, device, seed=0)


@pytest.mark.parametrize("draft", ["none", "itself"])
@pytest.mark.parametrize("streamed", [{}, {"n_gpu_layers": 0}])
def test_a_request_in_a_crowd_gets_the_tokens_that_it_gets_alone(device, draft, streamed):
    drafting = {"draft": tiny.folder(), "draft_nodes": 96} if draft == "itself" else {}
    with running(ctx_size=1024, device=device, **drafting, **streamed) as rig:
        requests = [
            Request(words(n, 5 + 11 * n), Sampling(seed=n, max_tokens=20 + 3 * n)) for n in range(6)
        ]
        answers = completions(rig.engine.submit(*requests))
        passes = rig.engine.status().passes
    assert passes <= (9 if drafting else 36)
    for seed, answer in enumerate(answers):
        assert_own_tokens(tiny.folder(), answer, device, seed=seed)


def test_the_cache_folder_outlives_the_model_and_is_private(tmp_path):
    with running(cache_dir=tmp_path) as rig:
        first = rig.answer(words(1, 70))
    (file,) = (tmp_path / "noria-prefixes").iterdir()
    assert (file.parent.stat().st_mode & 0o777, file.stat().st_mode & 0o777) == (0o700, 0o600)
    assert file.read_bytes().startswith(b"noria-kv\x01\0\0\0" + (94).to_bytes(4, "little"))
    for prompt, cached in ((first.prompt_ids[:50] + words(3, 5), 50), (words(1, 70), 69)):
        with running(cache_dir=tmp_path) as rig:
            again = rig.answer(prompt)
        assert (again.stats.cached_tokens, again.token_ids) == (cached, afresh(prompt))
    file.parent.chmod(0o755)
    with pytest.raises(noria.NoriaError, match="not private"), running(cache_dir=tmp_path):
        pass


def test_saved_entries_belong_to_one_model_and_adapter(tmp_path):
    model, adapter = (
        shutil.copytree(tiny.folder(), tmp_path / "m"),
        tiny_adapter.folder(tiny.folder()),
    )

    def cached(**options):
        with running(model, cache_dir=tmp_path, **options) as rig:
            return rig.answer(words(1, 40), n=2).stats.cached_tokens

    variants = [{}, {"lora": adapter}, {"lora": f"{adapter}:0.5"}]
    assert [cached(**each) for each in variants * 2] == [0, 0, 0, 39, 39, 39]
    os.utime(model / "model.safetensors", ns=(1, 1))
    assert cached() == 0


@pytest.mark.parametrize("place", [0, 9, 13, 60, 400, 20_000, -1, "cut"])
def test_a_damaged_entry_is_dropped(tmp_path, place):
    with running(cache_dir=tmp_path) as rig:
        first = rig.answer(words(1, 70))
    (file,) = (tmp_path / "noria-prefixes").iterdir()
    data = bytearray(file.read_bytes())
    if place == "cut":
        del data[-5:]
    else:
        data[place] ^= 0x40
    file.write_bytes(data)
    with pytest.warns(noria.NoriaWarning, match="damaged"), running(cache_dir=tmp_path) as rig:
        again = rig.answer(words(1, 70))
    assert (again.stats.cached_tokens, again.token_ids) == (0, first.token_ids)


def test_the_cache_folder_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(prefix_files, "MOST_BYTES", 60_000)
    with running(cache_dir=tmp_path) as rig:
        for seed in range(6):
            rig.answer(words(seed, 60), n=2)
    sizes = [file.stat().st_size for file in (tmp_path / "noria-prefixes").iterdir()]
    assert 40_000 < sum(sizes) <= 60_000
