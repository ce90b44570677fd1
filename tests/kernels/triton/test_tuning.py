import pytest

from noria import NoriaWarning
from noria.kernels.triton.tiles import Card, Method
from noria.kernels.triton.tuning import TRIED_ROWS, choose_methods, remembered


def card(**costs):
    """Each way's seconds as (fixed, for each row)."""
    seconds = {way: {n: a + b * n for n in TRIED_ROWS} for way, (a, b) in costs.items()}
    return Card(82, choose_methods(seconds))


def test_the_fastest_way_wins_and_int8_only_by_a_margin():
    consumer = card(fp16=(0, 4), cublas=(300, 3), int8=(0, 2))
    assert [consumer.method(rows)[1:] for rows in (15, 16, 4000)] == [
        (False, False), (False, True), (True, True),
    ]  # fmt: skip
    datacentre = card(fp16=(0, 4), cublas=(300, 1), int8=(0, 3.8))
    assert [datacentre.method(rows)[1:] for rows in (64, 65)] == [(False, False), (True, False)]


def test_cublas_must_repay_its_launches_where_no_graph_replays_them():
    quick = card(fp16=(0, 0.33e-6), cublas=(10e-6, 0.1e-6), int8=(1, 0))
    assert [quick.method(rows).expands for rows in (64, 65, 128, 129)] == [True, False, False, True]


def test_a_measurement_is_kept_and_a_damaged_one_is_made_again(tmp_path):
    path, first, second = (
        tmp_path / "a/b.json",
        (Method(1, True, False),),
        (Method(2, False, True),),
    )
    assert remembered(path, lambda: first) == remembered(path, lambda: second) == first
    path.write_text("[[1, true")
    assert remembered(path, lambda: second) == remembered(path, lambda: first) == second


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(NoriaWarning, match="measured again"):
        assert remembered(tmp_path / "file/b.json", lambda: (Method(1, True, False),))[0].expands
