"""The suite passes on each scheme, by each way of running it."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import fsio
from fsio import conformance
from tests.support.wheels import build_wheel

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin"


def totals(output):
    return [tuple(map(int, cell)) for cell in re.findall(r"(\d+)/(\d+)", output.split("\nall")[1])]


def assert_all_pass(output, schemes=1):
    assert [passed == run >= 200 for passed, run in totals(output)] == [True] * schemes, output


def test_built_in_scheme(any_uri, capsys):
    status = conformance.run([any_uri])
    assert_all_pass(capsys.readouterr().out)
    assert status == 0
    assert not fsio.glob(f"{any_uri}/*")


def test_bridged_scheme_with_a_report_and_nothing_else_left(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").write_text("untouched")
    status = conformance.run([f"local://{tmp_path}/made/for/it"], junit="report.xml")
    output = capsys.readouterr().out
    assert_all_pass(output)
    assert status == 0
    assert sorted(os.listdir()) == ["mine", "report.xml"]
    assert len(ElementTree.parse("report.xml").findall(".//testcase")) == totals(output)[0][1]


def test_an_unknown_scheme_fails(capsys):
    assert conformance.run(["nonesuch://x"], stop_early=True) == 1
    assert "unknown scheme 'nonesuch'" in capsys.readouterr().out


def test_the_example_plugin_installs_and_passes_under_pytest(tmp_path):
    source, site = shutil.copytree(EXAMPLE, tmp_path / "source"), tmp_path / "site"
    shutil.unpack_archive(build_wheel(source), site, "zip")
    command = ["pytest", "--pyargs", "fsio.conformance", "--fsio-uri", "sqlite://top", "-q"]
    run = subprocess.run(
        [sys.executable, "-m", *command, "-p", "no:cacheprovider"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert_all_pass(run.stdout)
