# onnxruntime has no build for Python 3.15 yet.
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-core lint servers peers test-faults test-frameworks

demo: $(VENV)/.core
	$(BIN)/fissure demo

# The processes already occupy every core, and torch's idle threads would spin.
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal
CORE_TESTS = tests/system/test_formats.py $(addprefix tests/engine/,api core data preflight results \
	attacks/test_thompson.py attacks/test_faulty_attacks.py job/test_baseline.py job/test_gate.py scheduler/test_plan.py)

test: $(VENV)/.test servers
	$(PYTEST)

test-core: $(VENV)/.test-core
	$(PYTEST) $(CORE_TESTS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=.typing $(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.test-core: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@

# The cuda extra compiles the kernels to PTX, which needs no GPU. It comes second, so that it takes the
# CUDA libraries that torch pins: older pips cannot resolve the two together.
$(VENV)/.test: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --editable '.[dev,data,torch,transformers,sklearn,ray]'
	[ "$$(uname -s)" != Linux ] || $(BIN)/pip install --quiet --no-compile --editable '.[cuda]'
	touch $@

# Real model servers for the tests, each in an environment of its own. Both need Python 3.12 or older, and
# Triton needs Linux. Their tests skip where they cannot be had.
SERVER_PYTHON ?= $(shell for python in python3.12 python3.11 /usr/bin/python3.12 /usr/bin/python3.11; do \
	$$python -c 'import ensurepip' 2>/dev/null && echo $$python && break; done)
SERVERS = mlserver $(if $(filter Linux,$(shell uname -s)),triton)
servers: $(if $(SERVER_PYTHON),$(SERVERS:%=.venv-%/.ready))

.venv-%/.ready: tests/support/servers/%.txt
	$(SERVER_PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --requirement $<
	touch $@

# The other attack libraries, for bench/throughput/speed.py. torchattacks pins dependencies that no longer install.
PEERS ?= .venv-peers
peers:
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet torch torchvision timm pyautoattack adversarial-robustness-toolbox packaging onnxruntime
	$(PEERS)/bin/pip install --quiet --no-deps torchattacks

test-faults: $(VENV)/.test
	FISSURE_THOROUGH=1 $(BIN)/pytest -n 2 -rP tests/system/test_faults.py

# TensorFlow and JAX each get an environment of their own: jax2onnx installs the other onnxruntime wheel.
test-frameworks:
	$(PYTHON) -m venv $(VENV)-tensorflow
	$(VENV)-tensorflow/bin/pip install --quiet --no-compile --editable '.[tensorflow]' pytest hypothesis
	$(PYTHON) -m venv $(VENV)-jax
	$(VENV)-jax/bin/pip install --quiet --no-compile jax2onnx
	FISSURE_JAX_PYTHON=$(abspath $(VENV)-jax/bin/python) $(VENV)-tensorflow/bin/pytest -m heavy \
		tests/exporters/test_export_tensorflow.py tests/exporters/test_export_jax.py
