"""Reading the explanations in a report."""

from tests.helpers import fields, load
from tests.round_edits import after, assert_renders, report_or_refusal, spoiled

MISHAPS = ("deleted", "wrong type", "blank", "huge", "negative")


def explanation(report):
    (only,) = report.sections["explanations"]
    return only


def notes(report):
    return explanation(report)["notes"]


def changes(report):
    return {change["measure"]: change for change in explanation(report)["changes"]}


def shortfalls(report):
    return {each["rule"]: each for each in explanation(report)["shortfalls"]}


def assert_decides_nothing(file, wanted, audit, without_explaining, stride=1):
    """Whatever becomes of the wanted fields, the checks are those of an audit that explains nothing."""

    def checks():
        report = report_or_refusal(audit)
        if report:
            assert_renders(report)
        return report and report.checks

    cases = [(path, after(each, value)) for path, value in fields(load(file)) if wanted(path) for each in MISHAPS]
    assert len(cases) > 20
    for path, value in cases[::stride]:
        with spoiled(file, path, value):
            explained = checks()
            with without_explaining():
                plain = report_or_refusal(audit)
        assert explained == (plain and plain.checks), (path, value)
        assert plain is None or "explanations" not in plain.sections
