"""Every feature of the engine with recurrent state, against answering alone and afresh."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch
from support import running, tiny, tiny_recurrent
from support.running import assert_own_tokens, squeezed

import noria
from noria.base.errors import NoriaWarning, StageLostError
from noria.base.options import LoadOptions, Sampling
from noria.base.progress import silent
from noria.engine import snapshots
from noria.engine.engine import Engine
from noria.engine.request import Request
from noria.kvcache import export
from noria.kvcache.page_tables import CachedSequence
from noria.kvcache.state_pool import MOST_BUFFERS, SequenceStates
from noria.loading.model_files import ModelFiles
from noria.loading.planner import Planner
from noria.model.passes import Segment
from noria.model.stage import LocalStage

END = 2
"""The token that ends a message."""


@contextmanager
def engine(family="qwen35", sequences=8, states=None, prefix_ram=None, elastic=False, **options):
    """A function that answers a prompt. All requests share one context's worth of cache."""
    source = ModelFiles(tiny_recurrent.folder(family))
    drafts = {"qwen35": tiny_recurrent.folder(), "llama": tiny.folder()}
    options["draft"] = drafts.get(options.get("draft"), options.get("draft", "none"))
    settings = LoadOptions(**{"device": "cpu", "ctx_size": 512} | options)
    plan = Planner.here(source, settings).with_workload(sequences=sequences).plan()
    limits = {"cache_tokens": settings.ctx_size, "states": states or plan.capacity.states}
    plan = replace(plan, capacity=replace(plan.capacity, **limits))
    plan = squeezed(plan, 150_000, elastic=True) if elastic else plan
    plan = plan if prefix_ram is None else replace(plan, prefix_ram=prefix_ram)
    with closing(Engine(plan, source.tokenizer, settings.draft_nodes, silent)) as loaded:

        def answer(prompt, seed=0, n=25):
            request = Request(prompt, Sampling(seed=seed, max_tokens=n), warns_if_cut_off=False)
            stream = noria.Stream(loaded.submit(request))
            list(stream)
            return stream.completion

        answer.engine = loaded
        yield answer


def words(seed, count):
    return random.Random(seed).choices(range(260, 500), k=count)


@cache
def _alone(family, prompt, *arguments):
    with engine(family, sequences=1) as answer:
        return answer(list(prompt), *arguments).token_ids


def afresh(prompt, *arguments, family="qwen35"):
    return _alone(family, tuple(prompt), *arguments)


def test_a_row_of_a_tree_has_the_bits_of_its_chain_and_so_has_what_follows_a_kept_path():
    """The tree is wide, then deep, and is cut by the end of a chunk."""
    rng = random.Random(0)
    parents = [rng.randrange(-1, node) for node in range(40)] + list(range(39, 299))[:60]
    with running.loaded(tiny_recurrent.folder(), ctx_size=1024, draft_nodes=128) as model:
        chain, tokens = words(1, model.plan.capacity.chunk_rows - 30), words(2, len(parents))
        for leaf in (0, 25, 39, 99):
            path = [leaf]
            while parents[path[0]] >= 0:
                path.insert(0, parents[path[0]])
            story = chain + [tokens[node] for node in path] + [7]
            expected, sequence = running.chain_logits(model, story), CachedSequence()
            model.forward([Segment(sequence, chain + tokens, parents)])
            assert torch.equal(model.head(len(chain) + leaf, 1)[0], expected[-2])
            model.cache.keep(sequence, [*range(len(chain)), *(len(chain) + n for n in path)])
            model.forward([Segment(sequence, [7])])
            assert torch.equal(model.head(0, 1)[0], expected[-1])
            model.cache.trim(sequence, 0)


@pytest.mark.parametrize("family", tiny_recurrent.FAMILIES)
@pytest.mark.parametrize(
    "options",
    [
        {"n_gpu_layers": 0, "draft": "ngram"},
        {"draft": "qwen35", "draft_nodes": 100},
        {"draft": "llama", "draft_nodes": 9},
        {"draft": "qwen35", "draft_nodes": 12, "device": "cpu,cpu,cpu", "n_gpu_layers": 0},
    ],
)
def test_placement_drafts_and_stages_change_no_token(family, options):
    """Two of the three stages have no attention."""
    with engine(family, sequences=1, **options) as answer:
        completion = answer(words(0, 70), 1, 60)
    assert completion.token_ids == afresh(words(0, 70), 1, 60, family=family)
    if options["draft"] == family:
        assert completion.stats.tokens_per_pass > 4
    elif options.get("draft_nodes") == 100:  # Another model's large trees hold by chance.
        assert completion.stats.tokens_per_pass > 1


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"family": "qwen3next", "draft": "qwen35", "draft_nodes": 40},
        {"family": "qwen35moe", "states": 4, "draft": "ngram"},
        {"draft": "qwen35", "n_gpu_layers": 0, "ctx_size": 192},
        {"ctx_size": 192, "prefix_ram": 0, "states": 5},
        {"draft": "qwen35", "ctx_size": 1024, "elastic": True},
    ],
)
def test_each_request_gives_the_same_tokens_among_others(options):
    """In the small contexts, requests push each other out as they grow."""
    jobs = [
        ([*words(0, 80)[: 13 * (i % 7)], END, *words(i, 1 + i * i % 50)], i, 20 + 3 * i)
        for i in range(10)
    ]
    with engine(**options) as answer, ThreadPoolExecutor(len(jobs)) as pool:
        together = list(pool.map(lambda job: answer(*job).token_ids, jobs))
        status = answer.engine.status()
    assert together == [afresh(*job, family=options.get("family", "qwen35")) for job in jobs]
    assert status.decoding_steps > 1.2 * status.passes


SYSTEM, QUESTION, OPENING = [*words(1, 50), END], [*words(2, 40), END], words(3, 4)
CHAT = SYSTEM + QUESTION + OPENING


def later_prompts(reply):
    """Each with the tokens that it need not read."""
    second = [END, *words(4, 9), END, *OPENING]
    return {
        "follow-up": (CHAT + reply + second, len(CHAT) + len(reply) - 1),
        "dropped reasoning": (CHAT[:-1] + reply[15:] + second, len(SYSTEM + QUESTION)),
        "the same again": (CHAT, len(SYSTEM + QUESTION)),
        "edited": (SYSTEM + QUESTION[:20] + words(5, 9) + [END, *OPENING], len(SYSTEM)),
        "another chat": (SYSTEM[:-1] + words(6, 30), 0),
    }


@pytest.mark.parametrize("kind", later_prompts([]))
@pytest.mark.parametrize("tier", ["slots", "ram", "disk"])
def test_a_later_prompt_reads_only_what_follows_the_nearest_snapshot(tmp_path, tier, kind):
    options = {"sequences": 1, "draft": "ngram", "cache_dir": tmp_path if tier == "disk" else None}
    with engine(states=3 if tier == "ram" else None, **options) as answer:
        prompt, cached = later_prompts(answer(CHAT).token_ids)[kind]
        if tier == "ram":  # These take all slots and all pages.
            answer(words(7, 470)), answer(words(8, 470))
        completion = answer(prompt, 1) if tier != "disk" else None
    if tier == "disk":
        assert [path.name[:3] for path in tmp_path.glob("*/*.kv")] == ["v2-"]
        with engine(device="cpu,cpu", **options) as answer:
            completion = answer(prompt, 1)
    assert (completion.token_ids, completion.stats.cached_tokens) == (afresh(prompt, 1), cached)


@pytest.mark.parametrize(
    ("seed", "states", "prefix_ram"), [(0, 3, 0), (1, 3, 150_000), (2, 5, None)]
)
def test_random_edits_of_random_chats_are_answered_as_if_afresh(tmp_path, seed, states, prefix_ram):
    """Snapshots are taken, moved to RAM, lost and read from files all the while."""
    rng, chats, cached = random.Random(seed), [CHAT], 0
    options = {"draft": "qwen35", "draft_nodes": 8, "ctx_size": 320, "cache_dir": tmp_path}
    with (
        engine(states=states, prefix_ram=prefix_ram, **options) as answer,
        engine(sequences=1) as plain,
        ThreadPoolExecutor(3) as pool,
    ):
        plain.engine._prefixes.resume = lambda *_: None
        for turn in range(8):
            starts = [
                chat[: rng.choice([200, rng.randrange(200)])] for chat in rng.choices(chats, k=3)
            ]
            prompts = [[*start, *words(turn, rng.randrange(20)), END, *OPENING] for start in starts]
            for completion in pool.map(lambda prompt: answer(prompt, 0, 8), prompts):
                assert completion.token_ids == plain(completion.prompt_ids, 0, 8).token_ids
                chats.append(completion.prompt_ids + completion.token_ids)
                cached += completion.stats.cached_tokens > 0
    assert cached > 8


@pytest.mark.parametrize("buffers", [1, 2, 3])
@pytest.mark.parametrize("stages", [1, 2])
def test_snapshots_come_back_whole_however_late_their_buffers_are_emptied(
    monkeypatch, device, buffers, stages
):
    """Each thread that empties a buffer runs only when somebody waits for it."""
    started = []
    monkeypatch.setattr(export, "threading", SimpleNamespace(Thread=partial(LateThread, started)))
    with engine(sequences=1, states=3, device=",".join([device] * stages)) as answer:
        pool = answer.engine.model.cache.states
        pool.use_ram(4 * buffers, is_buffered=True)
        contents = torch.arange(3 * pool.state_bytes / 4).view(3, -1)
        taken = [pool.snapshot_of(each) for each in contents]
        turn = SequenceStates(wanted=[5, 9])
        pool.begin_pass([(turn, 0, 10, 0)])
        assert [each.slot for each in taken] == [None] * 3
        assert sum(not each.has_run for each in started) == buffers
        pool.rewind(turn, 0)
        fork = pool.fork(SequenceStates(None, {7: taken[2]}), 7)
        read = [torch.cat(pool.read(state)) for state in (*taken[:2], fork.own)]
        assert torch.equal(torch.stack(read), contents)


class LateThread:
    def __init__(self, started, _, function, name, arguments):
        self.start = partial(started.append, self)
        self.work, self.has_run = partial(function, *arguments), False

    def join(self):
        if not self.has_run:
            self.work()
        self.has_run = True


@pytest.mark.parametrize("family", ["qwen35moe", "qwen3next"])
def test_a_model_with_experts_resumes_from_memory_and_from_a_file(tmp_path, family):
    with engine(family, cache_dir=tmp_path) as answer:
        prompts = later_prompts(answer(CHAT).token_ids)
        completions = {"edited": answer(prompts["edited"][0], 1)}
    with engine(family, cache_dir=tmp_path) as answer:
        completions["follow-up"] = answer(prompts["follow-up"][0], 1)
    for kind, completion in completions.items():
        prompt, cached = prompts[kind]
        assert completion.token_ids == afresh(prompt, 1, family=family)
        assert completion.stats.cached_tokens == cached


def test_a_text_without_messages_has_snapshots_at_intervals_and_where_prompts_part(monkeypatch):
    monkeypatch.setattr(snapshots, "SNAPSHOT_INTERVAL", 100)
    prompts = [words(0, 290) + words(seed, 50) for seed in (1, 2, 3)]
    with engine(sequences=1) as answer:
        completions = list(map(answer, prompts))
    assert [each.stats.cached_tokens for each in completions] == [0, 200, 290]
    assert [each.token_ids for each in completions] == list(map(afresh, prompts))


def test_requests_that_arrive_together_read_their_common_start_once():
    prompts = [words(0, 200) + words(seed, 5) for seed in (1, 2, 3)]
    with engine() as answer:
        requests = [Request(each, Sampling(seed=0, max_tokens=25)) for each in prompts]
        events = list(answer.engine.submit(*requests))
        assert answer.engine.status().cached_tokens == 400
    finished = sorted((e for e in events if e.completion), key=lambda event: event.index)
    assert [each.completion.token_ids for each in finished] == list(map(afresh, prompts))


def test_a_recurrent_draft_resumes_the_next_turn_from_its_snapshot():
    with engine(sequences=1, draft="qwen35", draft_nodes=8) as answer:
        prompt, _ = later_prompts(answer(CHAT).token_ids)["dropped reasoning"]
        draft, read = answer.engine.speculator.drafters[-1].model, []
        forward = draft.forward
        draft.forward = lambda segments: (
            read.append(segments[0].sequence.length),
            forward(segments),
        )
        completion = answer(prompt, 1)
    assert len(CHAT) - 16 <= read[0] < len(CHAT)
    assert completion.token_ids == afresh(prompt, 1)
    assert completion.stats.tokens_per_pass > 3


def test_scoring_leaves_a_cache_that_later_requests_can_use():
    """A request that only scores keeps a part of its chain, which the state has run past."""
    text, ending = "da do di " * 20, "ba be"
    with noria.load(tiny_recurrent.folder(), device="cpu", draft="none") as model:
        scores = [model.score(text, ending) for _ in range(2)]
        completion = model.generate(text + ending + " bi", seed=1, max_tokens=25, raw=True)
    assert scores[0] == scores[1]
    assert completion.stats.cached_tokens > 0
    assert completion.token_ids == afresh(completion.prompt_ids, 1)


def test_the_plan_counts_the_state_and_names_a_budget_that_works():
    with running.loaded(tiny_recurrent.folder(), sequences=4) as model:
        tensors = [each for each in model.lead.states.of_block(0)[0] if torch.is_tensor(each)]
        assert model.plan.overheads["state"] == sum(each.nbytes for each in tensors)
        assert model.cache.most_sequences(4) == 4
    options = {"device": "cpu", "sequences": 16, "ctx_size": 64}
    with pytest.raises(noria.NoriaError, match="The least that works") as refusal:
        running.plan_for(tiny_recurrent.folder(), ram="1M", **options)
    least = str(refusal.value).split()[-1].rstrip(".")
    assert running.plan_for(tiny_recurrent.folder(), ram=least, **options).capacity.states >= 3


def test_a_damaged_snapshot_is_noticed(tmp_path):
    with engine(cache_dir=tmp_path) as answer:
        prompt, _ = later_prompts(answer(CHAT).token_ids)["follow-up"]
    (path,) = tmp_path.glob("*/*.kv")
    data = bytearray(path.read_bytes())
    data[-1000] ^= 1
    path.write_bytes(data)
    with engine(cache_dir=tmp_path) as answer, pytest.warns(NoriaWarning, match="damaged"):
        completion = answer(prompt, 1)
    assert (completion.token_ids, completion.stats.cached_tokens) == (afresh(prompt, 1), 0)


def test_a_lost_stage_costs_no_token(monkeypatch):
    passes, report = itertools.count(), LocalStage.report

    def report_or_die(stage):
        if not stage.plan.layout.ends and next(passes) in (0, 3):
            stage.states._recurrence.states.fill_(torch.nan)
            raise StageLostError("the stage died.")
        return report(stage)

    with engine(device="cpu,cpu", draft="qwen35", draft_nodes=4) as answer:
        monkeypatch.setattr(LocalStage, "report", report_or_die)
        assert answer(CHAT).token_ids == afresh(CHAT)
    assert next(passes) > 4


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"n_gpu_layers": 0}])
def test_on_a_gpu_drafted_and_resumed_tokens_are_the_models_own(options):
    with engine(device="cuda", draft="qwen35", draft_nodes=64, **options) as answer:
        first = answer(CHAT, 0, 120)
        prompt, cached = later_prompts(first.token_ids)["dropped reasoning"]
        with ThreadPoolExecutor(3) as pool:
            others = list(pool.map(lambda seed: answer(prompt, seed, 60), (1, 2, 3)))
    assert first.stats.tokens_per_pass > 3
    assert min(each.stats.cached_tokens for each in others) >= cached
    for seed, completion in enumerate([first, *others]):
        assert_own_tokens(tiny_recurrent.folder(), completion, "cuda", seed=seed)


@pytest.mark.gpu
def test_on_a_gpu_a_chat_resumes_from_a_snapshot_that_left_through_a_pinned_buffer():
    with engine(device="cuda", sequences=1, states=3) as answer:
        prompt, cached = later_prompts(answer(CHAT).token_ids)["follow-up"]
        answer(words(7, 470)), answer(words(8, 470))
        completion = answer(prompt, 1)
        assert len(answer.engine.model.lead.states._buffers) == MOST_BUFFERS
    assert completion.stats.cached_tokens == cached
    assert_own_tokens(tiny_recurrent.folder(), completion, "cuda", seed=1)
