PYTHON ?= python3
BIN := .venv/bin
GPU_PYTHON ?= $(BIN)/python
INSTALLED := .venv/.installed
JS := clients/javascript
JS_INSTALLED := $(JS)/node_modules/.package-lock.json

.PHONY: setup run bench bench-large bench-real-time gpu-check gpu-test real-size evaluate soak fuzz stress train test test-slow test-simulated test-long test-vision test-clients javascript perf lint lint-javascript format typecheck layout

setup: $(INSTALLED)

# openpi-client is only a test's client. It asks for NumPy 1, which it does not need.
$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps openpi-client==0.1.2
	touch $@

$(JS_INSTALLED): $(JS)/package-lock.json
	cd $(JS) && npm ci --silent

# After a change to the JavaScript client. Commit what it writes.
javascript: $(JS_INSTALLED)
	$(JS)/node_modules/.bin/biome check --write
	cd $(JS) && npm run --silent bundle

run: setup
	$(BIN)/worldsvc serve $(ARGS)

bench: setup
	$(BIN)/python -m benchmarks $(ARGS)

bench-large: setup
	$(BIN)/python -m benchmarks.large_sessions $(ARGS)

bench-real-time: setup
	$(BIN)/python -m benchmarks.real_time $(ARGS)

# These two use whichever Python has a CUDA build of torch, and install nothing.
gpu-check:
	$(GPU_PYTHON) -m benchmarks.gpu_check $(ARGS)

gpu-test:
	$(GPU_PYTHON) -m benchmarks.gpu_check tests

real-size: setup
	$(BIN)/python -m benchmarks.real_size $(ARGS)

evaluate: setup
	$(BIN)/python -m benchmarks.quality.tabletop $(ARGS)

soak: setup
	$(BIN)/python -m benchmarks.soak $(ARGS)

fuzz: setup
	$(BIN)/pytest tests/server/test_fuzzing.py tests/protocol/test_codec.py --hypothesis-profile fuzz $(ARGS)

stress: setup
	$(BIN)/python -m benchmarks.stress $(ARGS)

train: setup
	$(BIN)/python -m worldsvc.adapters.tabletop.training $(ARGS)

test: setup
	$(BIN)/pytest --numprocesses 2 --dist loadscope -m "not slow and not long and not installs" $(ARGS)

test-slow: setup
	$(BIN)/pytest --numprocesses 2 -m "slow and not long" $(ARGS)

test-clients: setup $(JS_INSTALLED)
	$(BIN)/pytest -m installs $(ARGS)

test-simulated: setup
	$(BIN)/pytest --numprocesses 2 -m "gpu and not long" --simulated-gpu $(ARGS)

test-long: setup
	$(BIN)/pytest --numprocesses 2 -m "long and not gpu" $(ARGS)
	$(BIN)/pytest --numprocesses 2 -m "long and gpu" --simulated-gpu $(ARGS)

# PyPI's torchvision needs PyPI's torch, so the families that use it have an environment of their own.
test-vision:
	$(PYTHON) -m venv .venv-vision
	.venv-vision/bin/pip install --quiet torch==2.14.1 torchvision==0.29.1
	.venv-vision/bin/pip install --quiet --editable '.[dev,vision]'
	.venv-vision/bin/pip install --quiet --no-deps openpi-client==0.1.2
	.venv-vision/bin/pytest -m vision tests/conformance/test_cases.py $(ARGS)

perf: setup
	$(BIN)/python -m benchmarks.regression $(or $(ARGS),check)

lint: setup layout
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd build/layout && PYTHONPATH=../.. ../../$(BIN)/lint-imports --no-cache ../../.importlinter

lint-javascript: $(JS_INSTALLED)
	$(JS)/node_modules/.bin/biome ci --error-on-warnings
	cd $(JS) && npx tsc --noEmit --emitDeclarationOnly false

format: setup
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

typecheck: setup layout
	cd build/layout && ../../$(BIN)/mypy --config-file ../../pyproject.toml -p worldsvc

# mypy and import-linter cannot follow the mapping of state/ and adapters/ into the package. They read this copy.
layout:
	rm -rf build/layout/worldsvc && mkdir -p build/layout
	cp -Rp worldsvc build/layout/ && cp -Rp state adapters build/layout/worldsvc/
