import json
from pathlib import Path

import pytest

from surerun_harness.loading import load_scenario, load_suite
from surerun_harness.script import Script
from surerun_harness.trial import run_trial

SHOP = Path(__file__).parent.parent / "shop"


class Shop:
    """The suite in `shop/`, with scenarios made on the spot. Its script reads twice, refunds, and then notifies."""

    path = SHOP

    def __init__(self, path=SHOP):
        self.suite = load_suite(path)

    def scenario(self, stimulus="o1", **fields):
        return load_scenario(self.suite, json.dumps({"id": "case", "stimulus": stimulus, **fields}))

    def run(self, stimulus="o1", *, rules=None, fault=None, options=None, **fields):
        if fault:
            fields["controls"] = {**fields.get("controls", {}), "faults": [fault]}
        agent = {"agent": Script(rules=rules)} if rules else {}
        return run_trial(self.suite, self.scenario(stimulus, **fields), **agent, **(options or {}))


@pytest.fixture(scope="session")
def shop():
    return Shop()


@pytest.fixture
def shop_with(tmp_path):
    """A copy of the shop, with text replaced: `shop_with(app=("old", "new"))`. An empty `old` appends."""

    def copy(**edits):
        for file in SHOP.glob("*.*"):
            text = file.read_text()
            if file.stem in edits:
                old, new = edits[file.stem]
                assert old in text
                text = text.replace(old, new) if old else text + new
            (tmp_path / file.name).write_text(text)
        return Shop(tmp_path)

    return copy
