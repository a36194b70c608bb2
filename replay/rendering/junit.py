"""Results as JUnit XML: a suite for each fixture or recorded step, and a case for each stage."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal
from xml.etree import ElementTree

from replay.report import Report
from replay.wording import printable


@dataclass(frozen=True)
class Case:
    name: str
    outcome: Literal["failure", "error", "skipped"] | None = None
    """None is a pass."""
    message: str = ""


Suites = Mapping[str, Sequence[Case]]


def junit_xml(suites: Suites, seconds: float) -> bytes:
    """The run took `seconds`. Stages share their work, so each case is given an equal part of that."""
    seconds_per_case = seconds / max(1, sum(map(len, suites.values())))
    root = ElementTree.Element("testsuites", name="grpo-replay")
    for name, cases in suites.items():
        suite = ElementTree.SubElement(root, "testsuite", name=printable(name))
        for case in cases:
            element = ElementTree.SubElement(suite, "testcase", classname=printable(name), name=case.name)
            if case.outcome:
                ElementTree.SubElement(element, case.outcome, message=printable(case.message))
    for element in (root, *root):
        for attribute, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
            element.set(attribute, str(len(list(element.iter(tag)))))
    for element in (root, *root, *root.iter("testcase")):
        element.set("time", f"{seconds_per_case * len(list(element.iter('testcase'))):.3f}")
    return ElementTree.tostring(root, "utf-8", xml_declaration=True)


def unreadable(name: str, message: str) -> Suites:
    """For an input that gave no result at all."""
    return {name: [Case("load", "error", message)]}


def fixture_suites(fixtures: Sequence[dict[str, Any]]) -> Suites:
    """From the report's `fixtures`."""
    suites: dict[str, Sequence[Case]] = {}
    for fixture in fixtures:
        if "error" in fixture:
            suites |= unreadable(fixture["fixture"], fixture["error"])
            continue
        differences = fixture["differences"]
        suites[fixture["fixture"]] = [
            Case(stage, "failure", differences[stage]) if stage in differences else Case(stage)
            for stage in fixture["stages"]
        ]
    return suites


def step_suites(report: Report) -> Suites:
    """From the report of one recorded step, or of a folder of them."""
    whole = report.to_dict()
    steps = whole.get("steps", [whole])
    suites: dict[str, Sequence[Case]] = {}
    for step in steps:
        by_stage: dict[str, list[dict[str, Any]]] = {}
        for check in step["checks"]:
            by_stage.setdefault(check["id"].removeprefix("against.").partition(".")[0], []).append(check)
        number = (step.get("step") or step["against"])["number"]
        suites[f"step {number}"] = [_case(stage, checks, step["summary"]) for stage, checks in by_stage.items()]
    if "steps" in whole:
        for check in whole["checks"]:
            suites.setdefault(check["id"].replace(".", " "), [_case("load", [check], [])])
    return suites


def _case(name: str, checks: Sequence[dict[str, Any]], summary: Sequence[str]) -> Case:
    """A stage that could not be judged is an error, since the exit code is not 0 either."""

    def details(chosen: Sequence[dict[str, Any]]) -> str:
        return "; ".join(f"{check['id']}: {check['detail']}" for check in chosen)

    if failed := [check for check in checks if check["status"] == "fail"]:
        return Case(name, "failure", " ".join([f"{details(failed)}.", *summary]))
    if undecided := [check for check in checks if check["undecided"]]:
        return Case(name, "error", details(undecided))
    if all(check["status"] == "skipped" for check in checks):
        return Case(name, "skipped", details(checks))
    return Case(name)
