"""Today's public surface is a superset of every release's."""

import pytest
from compatibility.harness import RELEASES, read_json, workspace
from compatibility.surface import OBSERVERS
from compatibility.surface.facts import differences, json_types


@pytest.mark.parametrize("name", sorted({path.stem for path in RELEASES.glob("*/surface/*.json")}))
def test_every_recorded_fact_still_holds(name, tmp_path):
    (observe,) = (each for each in OBSERVERS if each.__name__ == name)
    with workspace(tmp_path):
        observed = observe()
    paths = RELEASES.glob(f"*/surface/{name}.json")
    broken = [line for path in paths for line in differences(read_json(path), observed)]
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize(
    ("reply", "is_compatible"),
    [
        ({"rows": [{"count": 2, "share": 1, "new": None}], "new": 1}, True),
        ({"rows": [{"count": 2.5, "share": 0.5}]}, False),
        ({"rows": [{"count": 2, "share": None}]}, False),
        ({"rows": [{"share": 0.5}]}, False),
        ({"rows": []}, False),
    ],
)
def test_fields_may_be_added_but_not_removed_or_retyped(reply, is_compatible):
    recorded = json_types("reply", {"rows": [{"count": 1, "share": 0.5}]})
    assert (not differences(recorded, json_types("reply", reply))) == is_compatible
