"""Runs the named benchmarks, or all of them, each in a process of its own."""

import subprocess
import sys
from pathlib import Path

runnable = [
    path.stem
    for path in sorted(Path(__file__).parent.glob("[a-z]*.py"))
    if 'if __name__ == "__main__"' in path.read_text()
]
for name in sys.argv[1:] or runnable:
    if name not in runnable:
        sys.exit(f"There is no benchmark {name!r}. Choose from: {', '.join(runnable)}")
    print(f"\n## {name}\n", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
