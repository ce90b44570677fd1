import pytest
from hypothesis import given
from hypothesis import strategies as st

from noria import NoriaError
from noria.base.options import LoadOptions, Prompting, Sampling
from noria.base.units import as_budget, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("20G", 20 << 30),
        ("512MiB", 512 << 20),
        ("1.5 GB", 1_500_000_000),
        ("400m", 400 << 20),
        (9, 9),
    ],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "G", "-1G", "1e9", "12 gigs", "1,5G", "nan"])
def test_what_is_no_size(text):
    with pytest.raises(NoriaError, match="not a size"):
        parse_size(text)


@given(st.integers(1, 2**42))
def test_a_suggested_budget_is_enough_and_not_much_more(size):
    assert size <= parse_size(as_budget(size)) <= size * 1.011 + 2**20


@pytest.mark.parametrize(
    ("group", "name", "value"),
    [
        (Sampling, "temp", -0.1),
        (Sampling, "temp", float("nan")),
        (Sampling, "temp", None),
        (Sampling, "top_p", 1.1),
        (Sampling, "top_k", 2.5),
        (Sampling, "max_tokens", -2),
        (Sampling, "seed", 2**64),
        (Sampling, "repeat_penalty", 0),
        (LoadOptions, "threads", 0),
        (LoadOptions, "ctx_size", "4096"),
        (LoadOptions, "draft_nodes", 5000),
    ],
)
def test_a_bad_value_names_its_flag(group, name, value):
    with pytest.raises(NoriaError, match="--" + name.replace("_", "-")):
        group(**{name: value})


def test_options_that_contradict_each_other():
    with pytest.raises(NoriaError, match="--raw"):
        Prompting(raw=True, system="Be brief.")
    with pytest.raises(NoriaError, match="--raw"):
        Prompting(special=True)


def test_one_string_is_one_stop():
    assert list(Sampling(stop="END").stop) == ["END"]
