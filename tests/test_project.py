"""The docs' examples run, their links lead somewhere, and the wheel holds every file."""

import importlib
import inspect
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from tests.support.wheels import build_wheel

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
IGNORED = shutil.ignore_patterns("__pycache__", ".*")


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, tmp_path):
    program = "\n".join(examples(page))
    run = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert run.returncode == 0, run.stderr.decode()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_wheel_holds_every_file_of_the_source(tmp_path):
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    expected = set()
    for package, folder in settings["package-dir"].items():
        copy = shutil.copytree(ROOT / folder, tmp_path / folder, ignore=IGNORED)
        files = (path.relative_to(copy) for path in copy.rglob("*") if path.is_file())
        expected |= {"/".join([*package.split("."), *file.parts]) for file in files}
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    with zipfile.ZipFile(build_wheel(tmp_path)) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
    assert "fsio/py.typed" in expected


@pytest.mark.parametrize("name", ["fsio", "fsio.gfile", "fsio.checkpoint", "fsio.runtime"])
def test_every_public_name_has_a_docstring(name):
    module = importlib.import_module(name)
    assert [name for name in module.__all__ if not inspect.getdoc(getattr(module, name))] == []


def test_saving_and_loading_import_nothing_heavy(tmp_path):
    program = (
        "import sys; from fsio import checkpoint; checkpoint.save('m', [1]); checkpoint.load('m');"
        "print(*{'fsspec', 'h5py', 'ml_dtypes', 'rich', 'typer'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path).split() == []
