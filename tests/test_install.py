"""The package as users get it."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import venv

import pytest

from tests.helpers import ROOT, load, python

SOURCES = ("replay", "schemas", "fixtures", "pyproject.toml", "README.md", "LICENSE", ".gitignore", ".gitattributes")
PASSES = {"honest": True, "master": True, "free-file": True, "rollout-dropped": False, "round": True}
RUN_EACH = """
import json, runpy, sys

program, commands = sys.argv[1:]
codes = []
for command in json.loads(commands):
    sys.argv = [program, *map(str, command)]
    try:
        runpy.run_path(program, run_name="__main__")
    except SystemExit as stop:
        codes.append(stop.code)
print("exit codes:", codes)
"""
"""Runs an installed program several times in one process, which imports torch once."""


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    for name in SOURCES:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copyfile)(ROOT / name, folder / name)
    return folder


def lend_torch(environment):
    """Link this environment's torch into another, where pip then finds it installed. PyPI's is 6 GB on Linux."""
    (packages,) = environment.glob("lib/*/site-packages")
    torch = importlib.metadata.distribution("torch")
    # A CUDA build looks for its libraries beside itself.
    lent = [torch, *(each for each in importlib.metadata.distributions() if each.name.startswith(("nvidia", "triton")))]
    for name in {file.parts[0] for each in lent for file in each.files} - {"..", "__pycache__"}:
        (packages / name).symlink_to(torch.locate_file(name))


@pytest.fixture(params=["this torch", pytest.param("the newest torch", marks=pytest.mark.latest_torch)])
def fresh_environment(request, project, tmp_path, monkeypatch):
    """The README's install from a wheel, with whatever pip resolves today."""
    for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE"):
        monkeypatch.delenv(name, raising=False)
    assert python("-m", "build", "--no-isolation", "--outdir", tmp_path, project).returncode == 0
    wheel = next(tmp_path.glob("*.whl"))
    folder = tmp_path / "environment"
    venv.create(folder, symlinks=True)
    if request.param == "this torch":
        lend_torch(folder)
    pip = ["-m", "pip", "--python", folder / "bin/python"]
    ran = python(*pip, "install", "--no-compile", f"{wheel}[grades,bundle]", cwd=tmp_path, timeout=1500)
    assert ran.returncode == 0, ran.stderr
    yield folder
    shutil.rmtree(folder)


def test_an_unconstrained_install_audits_every_shipped_fixture(fresh_environment, tmp_path):
    def run(program, *arguments):
        command = [fresh_environment / "bin" / program, *map(str, arguments)]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)

    (package,) = fresh_environment.glob("lib/*/site-packages/replay")
    templates = {file.name for file in (ROOT / "replay/rendering").glob("*.html")}
    assert {file.name for file in package.glob("rendering/*.html")} == templates
    shipped = package / "data/fixtures"
    fixtures = {file.parent.name: load(file) for file in shipped.glob("*/fixture.json")}
    assert fixtures.keys() == PASSES.keys()
    commands = []
    for name, fixture in fixtures.items():
        if "round" in fixture:
            step = ("round", fixture["round"], "--depth", "weights")
        else:
            step = ("turn", fixture["epoch"], "--seed", 0)
        commands.append((*step, "--source", shipped / name / "site"))
    commands += [("fixture", "check", shipped), ("step", shipped / "trl")]
    ran = run("python", "-c", RUN_EACH, fresh_environment / "bin/replay", json.dumps(commands, default=str))
    codes = [0 if PASSES[name] else 1 for name in fixtures] + [0, 0]
    assert ran.stdout.endswith(f"exit codes: {codes}\n"), ran.stdout + ran.stderr
    assert run("python", "-c", "import trl").returncode == 1
    assert "gate-reveal" in run("verify", "--help").stdout


def test_the_demo_runs_from_a_git_install(project, tmp_path):
    """Dependencies come from this environment, so nothing is fetched."""
    for words in ("init -q", "add -A", "-c user.name=test -c user.email=test@example.invalid commit -qm test"):
        subprocess.run(["git", *words.split()], cwd=project, check=True)
    package = f"git+{project.as_uri()}"
    target = tmp_path / "installed"
    flags = ("--no-index", "--no-deps", "--no-build-isolation", "--no-compile")
    ran = python("-m", "pip", "install", *flags, "--target", target, package)
    assert ran.returncode == 0, ran.stderr
    assert {path.name for path in target.iterdir() if "dist-info" not in path.name} == {"replay", "bin"}
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(target)}}
    assert python("-c", "import replay; print(replay.__file__)", **outside).stdout.startswith(str(target))
    ran = python(target / "bin/replay", "demo", "--json", "--html", "page.html", **outside)
    assert (ran.returncode, json.loads(ran.stdout)["reports"][1]["verdict"]) == (0, "mismatch")
    assert "gate-reveal" in python(target / "bin/verify", "--help", **outside).stdout
