"""The package as users get it. Dependencies come from this environment, so nothing is fetched."""

import json
import os
import shutil
import subprocess

import pytest

from tests.helpers import ROOT, python

SOURCES = ("replay", "schemas", "fixtures", "pyproject.toml", "README.md", "LICENSE", ".gitignore", ".gitattributes")


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_the_demo_runs_from_an_installation(tmp_path, route):
    (project := tmp_path / "project").mkdir()
    for name in SOURCES:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copyfile)(ROOT / name, project / name)
    if route == "wheel":
        assert python("-m", "build", "--no-isolation", "--outdir", tmp_path, project).returncode == 0
        package = next(tmp_path.glob("*.whl"))
    else:
        for words in ("init -q", "add -A", "-c user.name=test -c user.email=test@example.invalid commit -qm test"):
            subprocess.run(["git", *words.split()], cwd=project, check=True)
        package = f"git+{project.as_uri()}"
    target = tmp_path / "installed"
    ran = python("-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--target", target, package)
    assert ran.returncode == 0, ran.stderr
    assert {path.name for path in target.iterdir() if "dist-info" not in path.name} == {"replay", "bin"}
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(target)}}
    assert python("-c", "import replay; print(replay.__file__)", **outside).stdout.startswith(str(target))
    ran = python(target / "bin/replay", "demo", "--json", "--html", "page.html", **outside)
    assert (ran.returncode, json.loads(ran.stdout)["reports"][1]["verdict"]) == (0, "mismatch")
    assert "gate-reveal" in python(target / "bin/verify", "--help", **outside).stdout
