import subprocess
import sys


def build_wheel(source):
    """Builds the project in the folder `source` with the installed setuptools."""
    build = "import setuptools.build_meta as backend; backend.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    return next(source.glob("dist/*.whl"))
