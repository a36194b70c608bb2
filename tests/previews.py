"""Previewing a batch that a test has made, and reading the result."""

import json

import pytest

from simulator.rounds.params import changed
from tests.helpers import edit


@pytest.fixture
def preview(cli, tmp_path):
    def previewed(batch, site, *flags):
        file = tmp_path / "my batch.json"
        file.write_bytes(batch if isinstance(batch, bytes) else json.dumps(batch).encode())
        return cli("preview", file, "--source", site, "--json", *flags)

    return previewed


def announce(run, site, **params):
    """Change today's params on a copy of a run's site, and return them."""
    params = changed(run.params, params)
    edit(site / "mining.json", "params", params)
    return params


def broken(report):
    return {check["id"].removeprefix("admission.") for check in report["checks"] if check["status"] == "fail"}


def in_doubt(report):
    return {check["id"].removeprefix("admission.") for check in report["checks"] if check["undecided"]}


def rows_by_rule(report):
    """The rows that each broken rule names."""
    rows = {}
    for each in report["preview"]["violations"]:
        if each["refuses"]:
            rows.setdefault(each["rule"].removeprefix("admission."), []).extend(each["rows"])
    return rows


def outcome(ran):
    return ran.code, ran.report["verdict"], ran.report["preview"]["admitted"]


ADMITTED = 0, "consistent", True
REFUSED = 1, "mismatch", False
UNDECIDED = 3, "inconclusive", None
