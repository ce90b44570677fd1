"""Today's code opens and uses the files that every release wrote.

Where measuring again would give the same result, a test also edits the stored values. The edit
shows in the output only if the file is used.
"""

import hashlib
import shutil
import sqlite3
import struct
import time
from contextlib import closing
from pathlib import Path

import pytest
import torch
from compatibility.harness import (
    RELEASES,
    copy_private,
    fixed_workspace,
    read_json,
    read_jsonl,
    run,
    run_json,
    workspace,
)
from compatibility.stored import (
    INDEXES,
    SIMILARITIES,
    read_expert_uses,
    read_similarities,
)


def each(kind):
    """Run a test for every release's fixtures of one format."""
    folders = sorted(RELEASES.glob(f"*/stored/{kind}/*"))
    assert folders, f"there are no fixtures of {kind}"
    ids = [f"{folder.parents[2].name}-{folder.name}" for folder in folders]
    return pytest.mark.parametrize("fixture", folders, ids=ids)


@pytest.fixture
def expected(fixture, tmp_path):
    """Enter a workspace for the fixture, and give what the release recorded."""
    may_move = fixture.parent.name in ("chat", "batch", "training")
    with workspace(tmp_path) if may_move else fixed_workspace():
        yield read_json(fixture / "expected.json")


@each("chat")
def test_a_saved_chat_is_loaded_whole_and_continued(fixture, expected):
    shutil.copy(fixture / "chat.json", ".")
    *_, question, answer = expected["messages"]
    shown = run(expected["command"], f"/load chat.json\n{question['content']}\n/save chat.json\n")
    assert answer["content"] in shown
    saved = [{k: m[k] for k in ("role", "content")} for m in read_json("chat.json")["messages"]]
    assert saved == expected["messages"]


@each("prefix_cache")
def test_a_cache_entry_gives_cached_tokens_and_the_same_text(fixture, expected):
    copy_private(fixture / "prefixes", "prefixes")
    completion = run_json(expected["command"])
    assert completion["stats"]["cached_tokens"] == expected["cached_tokens"]
    assert completion["token_ids"] == expected["token_ids"]
    assert completion["text"] == expected["text"]


@each("batch")
def test_a_batch_resumes_and_leaves_finished_lines_alone(fixture, expected):
    copy_private(fixture, ".")
    count, records = expected["finished"], expected["records"]
    finished = Path("out.jsonl").read_bytes().splitlines(keepends=True)[:count]
    summary = run_json(expected["command"])
    assert summary["resumed"] == count
    assert summary["prompt_tokens"] == sum(r["usage"]["prompt_tokens"] for r in records[count:])
    assert Path("out.jsonl").read_bytes().startswith(b"".join(finished))
    for now, was in zip(read_jsonl("out.jsonl"), records, strict=True):
        assert all(now.get(key) == was.get(key) for key in ("job", "line", "id", "text"))


@each("each_document")
def test_a_question_for_every_document_resumes(fixture, expected):
    copy_private(fixture, ".")
    assert run_json(expected["command"])["resumed"] == 1
    for now, was in zip(read_jsonl("out.jsonl"), expected["rows"], strict=True):
        assert {key: now[key] for key in was} == was


@each("training")
def test_training_resumes_from_its_checkpoint(fixture, expected):
    copy_private(fixture, ".")
    checkpoint = torch.load(path := "stopped/training-checkpoint.pt")
    checkpoint["history"]["losses"][0] = 9.0
    torch.save(checkpoint, path)
    losses = run_json(expected["command"])["losses"]
    assert losses == pytest.approx([9.0, *expected["losses"][1:]], abs=1e-3)


@each("expert_uses")
def test_a_run_adds_to_the_stored_uses_of_experts(fixture, expected, expert_history):
    copy_private(fixture / "experts", expert_history)
    (entry,) = expert_history.iterdir()
    before = read_expert_uses(entry)
    run(expected["command"])
    assert read_expert_uses(entry) == pytest.approx([2 * uses for uses in before], rel=0.01)


@pytest.fixture
def index(fixture, expected):
    copy_private(fixture / "docs", "docs")
    copy_private(fixture / "index", INDEXES)
    (path,) = INDEXES.iterdir()
    return path


def execute(index, statement, *parameters):
    with closing(sqlite3.connect(index)) as database, database:
        return database.execute(statement, parameters).fetchall()


def ask(expected, case):
    """Today's sources, with the fields that the release gave."""
    sources = run_json(f"{expected['command']} -p {expected[case]['question']}")["sources"]
    return [{key: source[key] for key in expected[case]["sources"][0]} for source in sources]


@each("index")
def test_an_index_gives_the_same_sources_without_parsing_again(expected, index):
    execute(index, "UPDATE passages SET text = text || ' (stored)'")
    for case in ("by_words", "by_vectors"):
        sources = expected[case]["sources"]
        assert ask(expected, case) == [s | {"text": f"{s['text']} (stored)"} for s in sources]


@each("index")
def test_an_index_ranks_by_its_stored_vectors(expected, index):
    for key, vector in execute(index, "SELECT rowid, vector FROM vectors"):
        negated = bytes(byte ^ 0x80 * (at % 2) for at, byte in enumerate(vector))  # fp16 signs
        execute(index, "UPDATE vectors SET vector = ? WHERE rowid = ?", negated, key)
    assert ask(expected, "by_vectors") == expected["by_vectors"]["sources"][::-1]


@each("index")
def test_an_index_does_not_read_files_whose_stamps_match(expected, index):
    """A stamp holds an inode and a ctime, which cannot be restored, so this writes new stamps."""
    for (name,) in execute(index, "SELECT name FROM files"):
        (path := Path("docs", name.decode())).write_text("This must not be read.")
        status = path.stat()
        stamp = f"1 {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
        execute(index, "UPDATE files SET stamp = ? WHERE name = ?", stamp, name)
    time.sleep(2.1)  # A file's stamp is trusted once it is two seconds old.
    assert ask(expected, "by_words") == expected["by_words"]["sources"]


@each("similarities")
def test_stored_similarities_decide_which_layers_are_skipped(fixture, expected):
    copy_private(fixture / "similarity", SIMILARITIES)
    (entry,) = SIMILARITIES.iterdir()
    zeros = struct.pack("<d", 0) * len(read_similarities(entry))
    assert run_json(expected["command"])["token_ids"] == expected["skipping"]

    shutil.rmtree(SIMILARITIES)
    SIMILARITIES.mkdir()
    entry.write_bytes(zeros + hashlib.sha256(zeros).digest())
    assert run_json(expected["command"])["token_ids"] == expected["whole"]
