"""Fixture results as JUnit XML: a suite for each fixture, and a case for each stage."""

from collections.abc import Sequence
from typing import Any
from xml.etree import ElementTree

from replay.wording import printable


def junit_xml(fixtures: Sequence[dict[str, Any]], stages: Sequence[str]) -> bytes:
    root = ElementTree.Element("testsuites", name="grpo-replay")
    for fixture in fixtures:
        name = printable(fixture["fixture"])
        suite = ElementTree.SubElement(root, "testsuite", name=name)
        for stage in ["load"] if "error" in fixture else stages:
            case = ElementTree.SubElement(suite, "testcase", classname=name, name=stage)
            if text := fixture.get("error") or fixture["differences"].get(stage):
                ElementTree.SubElement(case, "error" if "error" in fixture else "failure", message=printable(text))
    for element in (root, *root):
        for attribute, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
            element.set(attribute, str(len(list(element.iter(tag)))))
    return ElementTree.tostring(root, "utf-8", xml_declaration=True)
