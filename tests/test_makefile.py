"""Which torch the Makefile installs, from indexes on loopback that hold empty wheels."""

import os
import re
import subprocess
import sys
import venv
import zipfile
from pathlib import Path
from urllib.parse import quote

import pip
import pytest

from tests.helpers import ROOT

VERSION = re.search(r"^torch==(.+)$", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[1]
CPU_BUILD = f"{VERSION}+cpu"
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, PyPI's torch is a CPU build")


@pytest.fixture
def index(serve, tmp_path):
    def start(name, *versions):
        (folder := tmp_path / name).mkdir()
        for version in versions:
            with zipfile.ZipFile(folder / quote(f"torch-{version}-py3-none-any.whl"), "w") as wheel:
                info = f"torch-{version}.dist-info"
                wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n")
                wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
                wheel.writestr(f"{info}/RECORD", f"{info}/METADATA,,\n{info}/WHEEL,,\n{info}/RECORD,,\n")
        page = "".join(f'<a href="/{file.name}">{file.name}</a>' for file in folder.iterdir()).encode()
        server = serve(folder)
        server.fault = lambda request: request.name == "/torch/" and request.reply(200, page, Content_Type="text/html")
        return server

    return start


@pytest.fixture
def make(tmp_path):
    """Runs a target with no settings of pip's but one index. Returns the torch that is installed, and the output."""
    folder = tmp_path / "environment"
    venv.create(folder, symlinks=True)
    # Installing a pip of its own would take longer than all the rest.
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "pip").symlink_to(Path(pip.__file__).parent)
    (folder / "bin/pip").write_text('#!/bin/sh\nexec "$(dirname "$0")/python" -m pip "$@"\n')
    (folder / "bin/pip").chmod(0o755)

    def run(target, ordinary, cpu_index):
        settings = {"PIP_CONFIG_FILE": os.devnull, "PIP_INDEX_URL": ordinary.url, "PIP_NO_CACHE_DIR": "1"}
        command = ["make", target, f"VENV={folder}", f"CPU_INDEX={cpu_index}"]
        environment = {"PATH": os.environ["PATH"]} | settings
        ran = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=300)
        assert ran.returncode == 0, ran.stdout + ran.stderr
        (installed,) = packages.glob("torch-*.dist-info")
        return installed.stem.removeprefix("torch-"), ran.stdout

    return run


def test_the_cpu_index_is_preferred_to_a_cuda_build(make, index):
    ordinary = index("ordinary", VERSION)
    assert make("torch", ordinary, index("cpu", CPU_BUILD).url)[0] == CPU_BUILD
    assert not [request for request in ordinary.requests if request.name.endswith(".whl")]


def test_a_cpu_index_that_fails_is_asked_once_and_the_ordinary_build_is_announced(make, index):
    cpu = index("cpu", CPU_BUILD)
    cpu.fault = lambda request: request.reply(503)
    installed, output = make("torch", index("ordinary", VERSION), cpu.url)
    assert (installed, len(cpu.requests)) == (VERSION, 1)
    assert "Found no CPU build" in output


def test_a_cpu_build_at_hand_needs_no_other_index_and_cuda_replaces_it_for_good(make, index):
    ordinary = index("ordinary", VERSION, CPU_BUILD)
    cpu = index("cpu", CPU_BUILD)
    installed = [make(target, ordinary, cpu.url)[0] for target in ("torch", "cuda", "torch")]
    assert (installed, cpu.requests) == ([CPU_BUILD, VERSION, VERSION], [])


def test_ci_names_no_index_of_its_own(tmp_path):
    """make only prints its commands here."""
    environment = {"PATH": os.environ["PATH"], "MAKEFLAGS": "n", "VENV": str(tmp_path / "environment")}
    ran = subprocess.run(["bash", ROOT / ".ci/run"], env=environment, capture_output=True, text=True, check=True)
    assert all(words in ran.stdout for words in (CPU_BUILD, "ruff check", "lint-imports", "mypy", "pytest"))
    assert "://" not in ran.stdout
