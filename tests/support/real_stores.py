"""`python -m tests.support.real_stores [STORE...]`: real servers and mounts, one after another.

It runs conformance, the checkpoint tests and 100 races on each, and `--run COMMAND` in their place.
Run it by `make test-stores`, which gives it a network that has only loopback, as several of these
programs look for metadata servers. `TESTBENCH` names a virtual environment that has Google's
storage-testbench.
"""

import argparse
import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

from tests.support import services
from tests.support.services import BUCKET

TOOLS = Path(__file__).resolve().parents[2] / ".tools" / "mounts" / "bin"
KEY, SECRET = os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]

CEPH_CONFIG = """
[global]
fsid = {fsid}
mon host = v2:127.0.0.1:3300
public addr = 127.0.0.1
auth cluster required = none
auth service required = none
auth client required = none
ms mon client mode = crc
ms mon service mode = crc
osd objectstore = memstore
memstore device bytes = 8000000000
osd pool default size = 1
osd pool default min size = 1
osd pool default pg num = 1
osd pool default pgp num = 1
osd crush chooseleaf type = 0
mon allow pool size one = true
mon data avail crit = 0
run dir = {folder}
admin socket =
log file = {folder}/$name.log
mon cluster log to file = false
mon data = {folder}/mon
osd data = {folder}/osd
rgw data = {folder}
rgw frontends = beast endpoint=127.0.0.1:7480
rgw thread pool size = 32
"""


def program(name):
    found = shutil.which(name, path=TOOLS) or shutil.which(name)
    assert found, f"{name} is not installed; `make test-stores` installs it"
    return found


def wait_until(is_ready, what):
    deadline = time.monotonic() + 120
    while not is_ready():
        assert time.monotonic() < deadline, f"{what} did not start"
        time.sleep(0.1)


def spawn(stack, folder, name, *arguments, **variables):
    """Runs a program until `stack` closes. Its output goes to `folder`."""
    log = stack.enter_context(open(folder / f"{Path(name).name}.out", "a"))  # noqa: SIM115
    command = [program(name), *map(str, arguments)]
    process = subprocess.Popen(command, env=os.environ | variables, stdout=log, stderr=log)
    stack.callback(process.wait)
    stack.callback(process.kill)


def mount(stack, folder, name, command):
    """Runs the `command(point)` of a FUSE program, and returns the mount point."""
    (point := folder / name).mkdir()
    stack.callback(subprocess.run, ["umount", "--lazy", point])
    spawn(stack, folder, *command(point))
    wait_until(point.is_mount, name)
    return str(point)


def enter(stack, service):
    service = stack.enter_context(service)
    os.environ[service.variable] = service.url
    stack.callback(os.environ.update, {service.variable: "http://127.0.0.1:9"})
    return service


def ceph(stack, folder):
    fsid, config = uuid.uuid4(), folder / "ceph.conf"
    config.write_text(CEPH_CONFIG.format(fsid=fsid, folder=folder))

    def run(name, *arguments):
        command = [program(name), "-c", config, *arguments]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=300)

    members = ["--addv", "a", "[v2:127.0.0.1:3300]", "--fsid", str(fsid)]
    run("monmaptool", "--create", *members, folder / "monmap")
    run("ceph-mon", "-i", "a", "--mkfs", "--monmap", folder / "monmap")
    spawn(stack, folder, "ceph-mon", "-c", config, "-i", "a", "-f")
    (folder / "osd").mkdir()
    run("ceph", "osd", "create")
    run("ceph-osd", "-i", "0", "--mkfs", "--no-mon-config")
    spawn(stack, folder, "ceph-osd", "-c", config, "-i", "0", "-f")
    keys = ["--access-key", KEY, "--secret", SECRET]
    run("radosgw-admin", "user", "create", "--uid=test", "--display-name=test", *keys)
    spawn(stack, folder, "radosgw", "-c", config, "-f")
    wait_until(lambda: services._listens(7480), "radosgw")
    return [enter(stack, services.existing("s3", "http://127.0.0.1:7480")).fresh_uri()] * 2


def testbench(stack, folder):
    assert os.environ.get("TESTBENCH"), "TESTBENCH must name the environment that has it"
    gunicorn = f"{os.environ['TESTBENCH']}/bin/gunicorn"
    options = ["--bind=127.0.0.1:{port}", "--threads=16"]
    options += ["--worker-tmp-dir", folder, "tests.support.testbench_app:app"]
    url = stack.enter_context(services._serving(gunicorn, *options))
    return [enter(stack, services.existing("gs", url)).fresh_uri()] * 2


def gcsfuse(stack, folder):
    """Two mounts of one bucket, as two hosts would have, each with its default caches."""
    testbench(stack, folder)
    options = ["--foreground", "--anonymous-access", "--implicit-dirs", "--enable-hns=false"]
    options += ["--machine-type=test", "--disable-autoconfig", f"--temp-dir={folder}"]
    options += [f"--custom-endpoint={os.environ['STORAGE_EMULATOR_HOST']}/storage/v1/"]
    return [mount(stack, folder, n, lambda at: ["gcsfuse", *options, BUCKET, at]) for n in "ab"]


def rclone(stack, folder):
    options = ["--s3-provider=Minio", f"--s3-endpoint={enter(stack, services.minio()).url}"]
    options += ["--s3-env-auth", f"--config={os.devnull}", f"--cache-dir={folder}"]
    return [
        mount(stack, folder, "a", lambda at: ["rclone", "mount", f":s3:{BUCKET}", at, *options])
    ] * 2


def s3fs(stack, folder):
    (keys := folder / "keys").touch(0o600)
    keys.write_text(f"{KEY}:{SECRET}")
    options = f"url={enter(stack, services.minio()).url},use_path_request_style,passwd_file={keys}"
    return [mount(stack, folder, "a", lambda at: ["s3fs", BUCKET, at, "-f", "-o", options])] * 2


STORES = {store.__name__: store for store in (ceph, testbench, gcsfuse, rclone, s3fs)}


def checks(hosts):
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short"]
    return {
        "conformance": [sys.executable, "-m", "fsio", "conformance", hosts[0]],
        "checkpoint tests": [*pytest, "--timeout=900", "tests/checkpoint", "-k", "[given"],
        "races": [sys.executable, "-m", "tests.support.races", "100", *hosts],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stores", nargs="*", metavar="STORE", help=", ".join(STORES))
    parser.add_argument("--run", help="a shell command, which gets the hosts' folders as $1 and $2")
    arguments = parser.parse_args()
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "use `make test-stores`"
    results = {}
    for name in arguments.stores or STORES:
        with tempfile.TemporaryDirectory(prefix=f"{name}-") as folder, contextlib.ExitStack() as up:
            hosts = STORES[name](up, Path(folder))
            own = arguments.run and {"command": ["sh", "-c", arguments.run, name, *hosts]}
            for check, command in (own or checks(hosts)).items():
                print(f"\n=== {name}: {check}", flush=True)
                environment = os.environ | {"FSIO_TEST_FOLDER": hosts[0]}
                results[f"{name}: {check}"] = subprocess.run(command, env=environment).returncode
    for check, status in results.items():
        print("FAIL" if status else "ok  ", check)
    return any(results.values())


if __name__ == "__main__":
    sys.exit(main())
