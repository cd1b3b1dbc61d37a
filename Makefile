PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
LOWEST := $(VENV)/lowest
DEBIAN_PACKAGES := chromium chromium-driver dataset-fashion-mnist git iproute2 libnss-wrapper mpich \
	munge openmpi-bin openssh-client openssh-server rabbitmq-server slurm-client slurmctld slurmd
# The endpoint starts its workers by the names of their programs.
export PATH := $(abspath $(BIN)):$(PATH)
# uv compiles nothing, so without a cache each of the tests' many processes would compile every import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick test-lowest test-cuda test-hosted lint docs bench bench-gpu system-packages

$(VENV)/.base: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

# Debian's pip backtracks through these extras for many minutes, and uv resolves them at once.
$(VENV)/.dev: $(VENV)/.base
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(VENV) --editable ".[dev]"
	touch $@

# The oldest Python and libraries that pyproject.toml admits, with the newest test tools.
$(LOWEST)/.dev: $(VENV)/.dev
	$(BIN)/python -m tests.conda_forge $(VENV)/oldest-python "$$($(BIN)/python -m tests.lowest python)"
	$(BIN)/uv venv --quiet --allow-existing --python $(VENV)/oldest-python/bin/python $(LOWEST)
	$(BIN)/python -m tests.lowest libraries > $(LOWEST)/constraints.txt
	$(BIN)/uv pip install --quiet --python $(LOWEST) --constraints $(LOWEST)/constraints.txt --editable ".[dev]"
	touch $@

demo: $(VENV)/.base
	$(BIN)/fedspan run

system-packages: $(VENV)/.dev
	tests/install-system-packages $(DEBIAN_PACKAGES)
	$(BIN)/python -m tests.conda_forge $(VENV)/servers minio-server redis-server

# These tests expect a CPU's bits. test-cuda has those for a GPU.
NO_GPU := $(if $(wildcard /dev/nvidiactl),CUDA_VISIBLE_DEVICES=)

# The tests with real services mostly wait, so they run beside the others, in a network of their own.
test: system-packages
	$(BIN)/python -m tests.shipping.other_python
	tests/services/isolated $(BIN)/pytest -q -m "services and not hosted" -p no:cacheprovider > $(VENV)/services.log 2>&1 & \
	services=$$!; \
	$(NO_GPU) $(BIN)/pytest -q -m "not services and not hosted" -n 2 --dist loadfile; others=$$?; \
	wait $$services; services=$$?; \
	cat $(VENV)/services.log; \
	test $$others = 0 && test $$services = 0

test-quick: $(VENV)/.dev
	$(NO_GPU) $(BIN)/pytest -q -m "not (services or slow or thorough or hosted)" -n 2 --dist loadfile

test-lowest: export PATH := $(abspath $(LOWEST))/bin:$(PATH)
test-lowest: $(LOWEST)/.dev system-packages
	$(NO_GPU) $(LOWEST)/bin/pytest -q -m "not services and not slow and not hosted" -n 2 --dist loadfile

test-cuda: $(VENV)/.dev
	$(BIN)/python -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'torch finds no GPU here')"
	$(BIN)/pytest -q -m "cuda and not hosted"

test-hosted: $(VENV)/.dev
	$(BIN)/pytest -q -m hosted tests/hosted

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/.dev
	$(BIN)/python -m sphinx --quiet --fail-on-warning --fresh-env docs build/docs

bench: system-packages
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.latency
	$(BIN)/python -m benchmarks.ssh
	$(BIN)/python -m benchmarks.many_sites
	$(BIN)/python -m benchmarks.regress

bench-gpu: $(VENV)/.dev
	$(BIN)/python -m benchmarks.gpu
