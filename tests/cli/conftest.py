import json
from typing import NamedTuple

import numpy as np
import pytest

from fsio import checkpoint
from fsio.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=lambda bare: pytest.fail(f"{bare} is not JSON"))

    @property
    def rows(self):
        """Each line's words."""
        return [line.split() for line in self.out.splitlines()]


@pytest.fixture
def fsio_(capsys, tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder, and checks its exit status."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        result = Result(main(list(map(str, arguments))), *capsys.readouterr())
        assert result.status == status, result
        assert "a bug in fsio" not in result.err
        return result

    return run


@pytest.fixture
def tree():
    weights = np.arange(24, dtype=np.float32).reshape(4, 6)
    layers = [{"kernel": weights + n, "bias": np.zeros(6, np.float32)} for n in range(12)]
    return {"layers": layers, "step": 7, "vocabulary": "assets/words.txt"}


@pytest.fixture
def model(tmp_path, tree):
    """A bundle called `model` in the folder that `fsio_` runs in."""
    checkpoint.save(tmp_path / "model", tree, metadata={"run": "baseline"})
    return "model"
