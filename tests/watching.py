"""A watch as its user meets it: one visit at a time, with a command that keeps each finding that it is sent."""

import json
import shlex
import sys
from dataclasses import dataclass
from html.parser import HTMLParser
from xml.etree import ElementTree

from tests.helpers import load

ATOM = "{http://www.w3.org/2005/Atom}"
APPEND = "import sys; open(sys.argv[1], 'a').write(sys.stdin.read())"


@dataclass
class Visited:
    code: int
    kinds: list
    """Of the findings that this visit announced, sorted."""
    announced: list
    report: dict

    @property
    def counts(self):
        return self.report["watch"]["counts"]

    @property
    def audited(self):
        return self.report["watch"]["audited"]


class Watch:
    def __init__(self, cli, folder, source, *flags):
        self.cli, self.source, self.flags = cli, source, flags
        self.out, self.inbox = folder / "watch out", folder / "inbox.jsonl"
        self.command = shlex.join([sys.executable, "-S", "-c", APPEND, str(self.inbox)])

    def arguments(self, *flags):
        named = ("--out", self.out, "--source", self.source, "--on-finding", self.command)
        return ["watch", *map(str, (*named, *self.flags, *flags))]

    def received(self):
        return [json.loads(line) for line in self.inbox.read_text().splitlines()] if self.inbox.exists() else []

    def visit(self, *flags):
        before = len(self.received())
        ran = self.cli(*self.arguments("--once", "--json", *flags))
        assert "a fault in grpo-replay" not in ran.out + ran.err
        announced = self.received()[before:]
        assert ran.report["watch"]["exit_code"] == ran.code
        assert (ran.report["verdict"] == "mismatch") == (ran.code == 1)
        assert (ran.report["verdict"] == "consistent") == (ran.code == 0)
        return Visited(ran.code, sorted(each["kind"] for each in announced), announced, ran.report)

    def expect(self, code, *kinds, flags=()):
        visited = self.visit(*flags)
        assert (visited.code, visited.kinds) == (code, sorted(kinds)), visited.report["checks"]
        return visited

    def acknowledge(self, name="all"):
        return self.cli("watch", "--out", self.out, "--acknowledge", name)

    def feed(self):
        """Oldest first."""
        return list(reversed(ElementTree.parse(self.out / "feed.xml").getroot().findall(f"{ATOM}entry")))

    def page(self, name):
        return Page((self.out / f"{name}.html").read_text())

    def step_files(self):
        return {path.name: path.stat().st_mtime_ns for path in (self.out / "steps").iterdir()}

    def state(self):
        return load(self.out / "watch.json")


class Page(HTMLParser):
    """What a browser would make of a page: its words, its elements and its links."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.links, self.commands, self._text, self._open = [], [], [], [], [], []
        self.feed(html)
        self.text = " ".join("".join(self._text).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += [name for name, _ in attributes]
        self.links += [value for name, value in attributes if name in ("href", "src")]
        if tag in ("style", "pre"):
            self._open.append(tag)
        if tag == "pre":
            self.commands.append("")

    def handle_endtag(self, tag):
        if self._open[-1:] == [tag]:
            self._open.pop()

    def handle_data(self, data):
        if "pre" in self._open:
            self.commands[-1] += data
        if "style" not in self._open:
            self._text.append(data)
