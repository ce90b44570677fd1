"""Freeze a release: record its new surface and its stored files in `releases/VERSION`.

python tests/compatibility/record.py CHECKOUT
"""

import argparse
import json
import sys
import tomllib
from pathlib import Path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="a checkout of the release")
    checkout = parser.parse_args().checkout.resolve()
    # This replaces the script's folder on the path, so that `noria` is the checkout's.
    sys.path[:1] = [str(checkout / "src"), str(Path(__file__).resolve().parents[1])]

    from compatibility import harness, stored, surface

    import noria

    if not Path(noria.__file__).is_relative_to(checkout):
        parser.error(f"{checkout} has no src/noria. Name a checkout of a release.")
    version = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]["version"]
    release = harness.RELEASES / version
    if release.exists():
        parser.error(f"{release} exists. Remove it to record this release again.")

    (release / "surface").mkdir(parents=True)
    for observe in surface.OBSERVERS:
        with harness.fixed_workspace():
            facts = sorted(observe().items())
        for earlier in harness.RELEASES.glob(f"*/surface/{observe.__name__}.json"):
            known = harness.read_json(earlier).items()
            facts = [fact for fact in facts if fact not in known]
        if not facts:
            continue
        lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in facts)
        (release / f"surface/{observe.__name__}.json").write_text(f"{{\n{lines}\n}}\n")
    for name, (record, *arguments) in stored.RECORDERS.items():
        with harness.fixed_workspace():
            record(release / "stored" / name, *arguments)
    print(f"Recorded {release}.")


if __name__ == "__main__":
    main()
