PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST_PYTHON ?= python3.10
OLDEST := .venv-oldest
D3RLPY := .venv-d3rlpy
# The az:// tests run against Azurite, and are skipped where there is no npm to install it.
AZURITE_VERSION := 3.35.0
AZURITE_INSTALLED := $(if $(shell command -v npm),.azurite/.installed-$(AZURITE_VERSION))
# The viewer's tests drive this browser, and are skipped without it.
export CHROMIUM ?= chromium
AS_ROOT = $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: demo test test-all test-oldest lint bench chromium

# Records PPO on the default API stack, looks at the data, and trains BC from it.
demo: $(VENV)/.installed
	$(BIN)/python -m tools.local_ray examples/quickstart.py

test: $(VENV)/.installed
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

test-all: $(VENV)/.installed $(D3RLPY)/.installed $(AZURITE_INSTALLED)
	$(BIN)/pytest -n 2 --dist loadfile

# The same tests on Python 3.10, with the oldest supported version of each dependency.
test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/pytest -n 2 --dist loadfile -m "not slow"

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.installed
	$(BIN)/pip install -q -c constraints.txt -e ".[bench]"
	$(BIN)/python -m benchmarks.throughput

# Installs Debian's Chromium, unless the browser is there already. No other target needs root.
chromium:
ifeq ($(shell command -v "$(CHROMIUM)"),)
	$(AS_ROOT) apt-get update -q
	$(AS_ROOT) env DEBIAN_FRONTEND=noninteractive apt-get install -q -y --no-install-recommends chromium fonts-dejavu-core
endif

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c constraints.txt -e ".[test]"
	touch $@

$(OLDEST)/.installed: pyproject.toml constraints-oldest.txt
	$(OLDEST_PYTHON) -m venv --clear $(OLDEST)
	$(OLDEST)/bin/pip install -q -c constraints-oldest.txt -e ".[test]"
	touch $@

# d3rlpy pins another Gymnasium than Ray does. Its environment borrows torch and all else from the main one.
$(D3RLPY)/.installed: constraints-d3rlpy.txt $(VENV)/.installed
	$(BIN)/python -m venv --clear $(D3RLPY)
	$(BIN)/python -c 'import site; print(site.getsitepackages()[0])' > "$$(echo $(D3RLPY)/lib/*/site-packages)/main.pth"
	$(D3RLPY)/bin/pip install -q --no-deps -r constraints-d3rlpy.txt
	touch $@

.azurite/.installed-%:
	npm install --prefix .azurite --save-exact --ignore-scripts --no-audit --no-fund --loglevel error azurite@$*
	touch $@
