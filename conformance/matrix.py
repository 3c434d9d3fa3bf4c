"""The results by scheme and area."""

from collections import Counter

import pytest

from fsio.errors import printable

_MOST_FAILURES_SHOWN = 30


class Matrix:
    """A pytest plugin that counts the cases passed and run."""

    def __init__(self) -> None:
        self._cells: dict[str, tuple[str, str]] = {}
        self._failed: dict[str, str] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Notes one phase of a case. A skip is no pass."""
        labels = dict(report.user_properties)
        if "scheme" not in labels:
            return
        self._cells[report.nodeid] = str(labels["area"]), str(labels["scheme"])
        if not report.passed:
            crash = getattr(report.longrepr, "reprcrash", None)
            self._failed.setdefault(report.nodeid, crash.message if crash else report.longreprtext)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        """Notes a module that could not be loaded."""
        if report.failed:
            self._failed[report.nodeid] = report.longreprtext.splitlines()[-1]

    def failures(self) -> str:
        """Returns a line for each of the first failures."""
        lines = [
            printable(f"FAILED {case}: {why.strip().partition(chr(10))[0][:300]}")
            for case, why in list(self._failed.items())[:_MOST_FAILURES_SHOWN]
        ]
        if len(self._failed) > len(lines):
            lines.append(f"and {len(self._failed) - len(lines)} more")
        return "".join(f"{line}\n" for line in lines)

    def table(self) -> str:
        """Returns a row for each area and a column for each scheme."""
        run: Counter[tuple[str, str]] = Counter()
        passed: Counter[tuple[str, str]] = Counter()
        for case, (area, scheme) in self._cells.items():
            for cell in (area, scheme), ("all", scheme):
                run[cell] += 1
                passed[cell] += case not in self._failed

        def score(cell: tuple[str, str]) -> str:
            return f"{'FAIL ' * (passed[cell] < run[cell])}{passed[cell]}/{run[cell]}"

        areas = sorted({area for area, _ in self._cells.values()})
        schemes = list(dict.fromkeys(scheme for _, scheme in self._cells.values()))
        rows = [["", *schemes]]
        rows += [[area, *(score((area, scheme)) for scheme in schemes)] for area in [*areas, "all"]]
        return "\n".join(
            f"{row[0]:<12}" + "".join(f" {cell:>13}" for cell in row[1:]) for row in rows
        )
