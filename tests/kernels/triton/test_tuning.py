import pytest

from noria import NoriaWarning
from noria.formats.tensor_types import TYPES
from noria.kernels.triton import tiles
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


@pytest.mark.parametrize("multiprocessors", [28, 82, 132, 170])
@pytest.mark.parametrize("outputs", [(57_344,), (8192, 1024, 1024), (8192, 9), (768,) * 16])
def test_tall_strips_cover_their_matrices_and_fit_in_each(multiprocessors, outputs):
    card = Card(multiprocessors, ())
    alone, shared = (
        tiles.tall(card, outputs, 4096, TYPES["IQ2_S"], each) for each in (False, True)
    )
    height = tiles.STRIP_WARPS * alone.rows
    assert height <= min(outputs) and alone.rows * alone.prefetches <= 32
    assert alone.strips == sum(-(-count // height) for count in outputs)
    assert alone.programs <= multiprocessors
    assert shared.programs * shared.warps >= shared.strips * tiles.STRIP_WARPS


@pytest.mark.parametrize(
    ("name", "outputs"), [("Q4_K", [8192]), ("Q3_K", [8192, 7]), ("Q3_K", [64]), ("Q2_K", [8192])]
)
def test_other_types_and_small_matrices_are_not_cut_into_tall_strips(name, outputs):
    assert tiles.tall(Card(82, ()), outputs, 768, TYPES[name], has_experts=False) is None
