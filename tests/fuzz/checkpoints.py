"""Coverage-guided fuzzing: `python -m tests.fuzz.checkpoints TARGET CORPUS [libFuzzer options]`."""

import functools
import importlib
import pkgutil
import sys
from pathlib import Path

import atheris

import tests.support.environment  # noqa: F401


def main():
    target, corpus, *options = sys.argv[1:]
    with atheris.instrument_imports(include=["fsio"], enable_loader_override=False):
        formats = importlib.import_module("fsio.checkpoint.formats")
        for module in pkgutil.walk_packages(formats.__path__, f"{formats.__name__}."):
            importlib.import_module(module.name)
        from tests.fuzz import parsers

    Path(corpus).mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(parsers.seeds(target)):
        Path(corpus, f"seed-{number}").write_bytes(seed)
    limits = ["-timeout=10", "-rss_limit_mb=768", f"-artifact_prefix={corpus}-"]
    atheris.Setup([sys.argv[0], corpus, *limits, *options], functools.partial(parsers.run, target))
    atheris.Fuzz()


if __name__ == "__main__":
    main()
