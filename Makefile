PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
MINIO := .tools/bin/minio

.PHONY: demo test test-peers test-all lint bench protos

demo: $(VENV)/.has-conformance
	$(BIN)/python examples/demo.py

test: $(VENV)/.has-test
	$(BIN)/pytest -q -n 2 --ignore tests/interop -m "not real_server"

test-peers: $(VENV)/.has-test $(VENV)/.has-interop $(MINIO)
	$(BIN)/pytest -q -n 2 --dist loadfile tests/interop
	$(BIN)/pytest -q -n 2 --ignore tests/interop -m real_server

test-all: test test-peers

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

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[$*]"
	touch $@

$(MINIO):
	micromamba create -q -y -p $(CURDIR)/.tools -c conda-forge minio-server
