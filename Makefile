PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
MINIO := .tools/bin/minio
SSHD := .tools/ssh/bin/sshd
AZURITE := .tools/azurite/node_modules/.bin/azurite-blob
MOUNTS := .tools/mounts/bin/gcsfuse

# Tests start hundreds of processes, and each would compile fsio again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-bridge test-peers test-stores test-all lint bench protos

demo: $(VENV)/.has-base
	$(BIN)/python examples/demo.py

test: $(VENV)/.has-test
	$(BIN)/pytest -q -n 2 --dist worksteal --ignore tests/interop -m "not real_server"

test-peers: $(VENV)/.has-test $(VENV)/.has-interop $(VENV)/.has-tf-keras $(MINIO) $(SSHD)
	$(BIN)/pytest -q -n 2 --dist loadfile tests/interop
	$(BIN)/pytest -q -n 2 --ignore tests/interop -m real_server

test-all: test test-peers

test-all test-peers test-bridge test-stores: export FSIO_DEPTH ?= 4

test-bridge: $(VENV)/.has-test $(VENV)/.has-azure-test $(MINIO) $(SSHD) $(AZURITE)
	FSIO_TEST_BRIDGED="s3fs gcsfs adlfs sftp" $(BIN)/pytest -q -n 2 --ignore tests/interop \
		--timeout 900 -k "via_ or test_bridge or InABucket"

# As root, on Debian. TESTBENCH names a virtual environment that has Google's storage-testbench.
test-stores: $(VENV)/.has-test $(MINIO) $(MOUNTS) /usr/bin/radosgw /usr/bin/s3fs
	scripts/isolated.sh $(BIN)/python -m tests.support.real_stores $(ONLY)

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-test $(VENV)/.has-interop $(VENV)/.has-bench $(MINIO)
	$(BIN)/python -m benchmarks $(ONLY)

# An old protoc, because every later protobuf release accepts what it generates.
protos:
	$(PYTHON) -m venv build/protoc
	build/protoc/bin/pip install -q grpcio-tools==1.49.1 "setuptools<80"
	build/protoc/bin/python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. \
		fsio/checkpoint/schema/protos/*.proto

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-base: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[$*]"
	touch $@

# tf_keras asks for `tensorflow`, whose files would overwrite those of `tensorflow-cpu`.
$(VENV)/.has-tf-keras: | $(BIN)/python
	$(BIN)/pip install -q --no-deps "tf_keras>=2.22"
	touch $@

$(MOUNTS):
	micromamba create -q -y -p $(CURDIR)/.tools/mounts -c conda-forge gcsfuse rclone

/usr/bin/radosgw /usr/bin/s3fs:
	apt-get update -q
	apt-get install -q -y --no-install-recommends ceph-mon ceph-osd radosgw s3fs fuse3

$(MINIO):
	micromamba create -q -y -p $(CURDIR)/.tools -c conda-forge minio-server

$(SSHD): | $(MINIO)
	micromamba create -q -y -p $(CURDIR)/.tools/ssh -c conda-forge openssh nss_wrapper

$(AZURITE): | $(MINIO)
	npm install --prefix .tools/azurite --no-audit --no-fund --ignore-scripts azurite@3.35.0
