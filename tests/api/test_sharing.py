"""Lists, threads and asyncio tasks share passes, and cancelling frees a request."""

import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from support import tiny
from support.running import plan_for

import noria
from noria.engine import events

PROMPTS = ["ba", "ba de", "ki lo", "mu na", "de ki", "lo mu"]
ASK = {"max_tokens": 20, "seed": 5, "logit_bias": {2: -100}}
ENDLESS = ASK | {"max_tokens": 900}


@pytest.fixture
def model():
    with noria.load(tiny.folder(), device="cpu", ctx_size=1024, draft="none") as model:
        yield model


def passes(model):
    return model._engine.status().passes


def live(model):
    status = model._engine.status()
    return status.running + status.waiting


def test_a_list_shares_passes_and_gives_each_prompt_its_own_tokens(model):
    together = model.generate(PROMPTS, **ASK)
    assert passes(model) <= 21
    assert [c.token_ids for c in together] == [model.generate(p, **ASK).token_ids for p in PROMPTS]
    assert model.generate([]) == []


def test_a_bad_prompt_in_a_list_starts_nothing(model):
    with pytest.raises(noria.NoriaError, match="context"):
        model.generate(["ba", "ba " * 2000])
    assert (passes(model), live(model)) == (0, 0)


def test_threads_share_passes(model):
    ready = threading.Barrier(len(PROMPTS))

    def answer(prompt):
        stream = model.stream(prompt, **ASK)
        ready.wait()
        return "".join(stream)

    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        texts = list(pool.map(answer, PROMPTS))
    assert passes(model) <= 21
    assert texts == [model.generate(prompt, **ASK).text for prompt in PROMPTS]


@pytest.mark.parametrize("options", [{}, {"n_gpu_layers": 0}, {"ctx_size": 64}])
def test_sharing_costs_no_context_cache_or_resident_weight(options):
    options |= {"ram": "64M"}
    alone = plan_for(tiny.folder(), **options)
    with noria.load(tiny.folder(), device="cpu", draft="ngram", **options) as model:
        plan = model._engine.plan
    assert replace(plan.capacity, extra_sequences=0) == alone.capacity
    assert plan.placement.tiers == alone.placement.tiers


def test_parallel_plans_a_cache_for_each_request():
    with noria.load(tiny.folder(), device="cpu", ctx_size=64, draft="none", parallel=6) as model:
        model.generate(PROMPTS, raw=True, **ASK | {"max_tokens": 50})
        assert passes(model) == 50


def test_asyncio_gives_the_same_answers(model):
    messages = [{"role": "user", "content": "ba"}]

    async def streamed():
        async with model.astream("ba", **ASK) as stream:
            assert "".join([piece async for piece in stream]) == stream.completion.text
        return stream.completion

    async def main():
        calls = model.agenerate("ba", **ASK), model.achat(messages, **ASK), streamed()
        return await asyncio.gather(*calls, model.agenerate(PROMPTS, **ASK))

    *single, listed = asyncio.run(main())
    assert passes(model) < 4 * 20
    assert {each.text for each in single} == {model.generate("ba", **ASK).text}
    assert [each.text for each in listed] == [each.text for each in model.generate(PROMPTS, **ASK)]


@pytest.mark.parametrize("how", ["cancel", "cancel a stream", "break", "aclose"])
def test_asyncio_frees_a_request_that_nobody_waits_for(model, how):
    async def read():
        async for _ in model.astream("ba", **ENDLESS):
            if how == "break":
                break

    async def main():
        if how == "aclose":
            async with model.astream("ba", **ENDLESS) as stream:
                await anext(stream)
        elif how == "break":
            await read()
        else:
            task = asyncio.create_task(
                model.agenerate("ba", **ENDLESS) if how == "cancel" else read()
            )
            while passes(model) < 3:
                await asyncio.sleep(0.001)
            task.cancel()
            await asyncio.wait([task])
        for _ in range(5):
            await asyncio.sleep(0)
        assert (live(model), passes(model) < 900) == (0, True)

    asyncio.run(main())


def test_a_thread_is_answered_while_a_task_keeps_the_engine_busy(model):
    async def main():
        task = asyncio.create_task(model.agenerate("ba", **ENDLESS))
        while not passes(model):
            await asyncio.sleep(0.001)
        answer = model.generate("de", **ASK)
        assert (len(answer.token_ids), live(model)) == (20, 1)
        task.cancel()

    asyncio.run(main())


def test_the_end_of_an_answer_does_not_wait_for_the_next_poll(model, monkeypatch):
    monkeypatch.setattr(events, "POLL_S", 3600)
    answer = asyncio.run(asyncio.wait_for(model.agenerate("ba", **ASK), 60))
    assert answer.text == model.generate("ba", **ASK).text


def test_closing_the_model_fails_a_waiting_task(model):
    async def main():
        task = asyncio.create_task(model.agenerate("ba", **ENDLESS))
        while not passes(model):
            await asyncio.sleep(0.001)
        model.close()
        with pytest.raises(noria.NoriaError, match="closed"):
            await task

    asyncio.run(main())


def test_a_stream_closed_by_another_thread_or_dropped_is_cancelled(model):
    stream, begun = model.stream("ba", **ENDLESS), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(lambda: [begun.set() for _ in stream])
        begun.wait()
        stream.close()
        assert len(reading.result()) < 900
    next(model.stream("ba", **ENDLESS))
    assert live(model) == 0


def test_a_thread_may_outlive_the_main_thread():
    script = """
import sys, threading, noria
model = noria.load(sys.argv[1], device="cpu")
def answer():
    threading.main_thread().join()
    print(len(model.generate("a", raw=True, max_tokens=9, logit_bias={2: -100}).token_ids))
threading.Thread(target=answer).start()
"""
    command = [sys.executable, "-c", script, tiny.folder()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr) == ("9\n", "")
