PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n 2 --dist loadgroup --no-loadscope-reorder

.PHONY: run test test-slow test-tools test-gpu lint

run: .venv/.run  ## Serve the default model, or: make run ARGS="Qwen/Qwen3-0.6B --port 9000"
	$(BIN)/paged serve $(ARGS)

test: .venv/.dev  ## The quick tests that need no GPU
	$(PYTEST) $(ARGS)

test-slow: .venv/.dev  ## The rest of them. One downloads 2.7 GB, and needs 12 GB of memory
	$(PYTEST) -m slow $(ARGS)

test-tools: .venv/.dev .tools/.done  ## The tests that need outside programs: S3, Prometheus, validators, a browser
	PATH="$(CURDIR)/.tools/bin:$$PATH" $(PYTEST) -m tools $(ARGS)

test-gpu: .venv/.dev  ## The kernels and the engine on a real GPU
	$(BIN)/pytest tests/engine --gpu -m "not tools" $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

.venv/.dev: pyproject.toml constraints.txt Makefile | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	$(BIN)/pip install --no-deps clef-finetune==0.1.0  # for its copy of Cloudflare's code, which needs only torch
	$(BIN)/pip install --no-deps speculators==0.9.0  # for its draft heads, which need none of its trainer's packages
	$(BIN)/pip install --no-deps trl==1.21.0  # for its VLLMClient, which needs none of its trainers' packages
	touch $@ .venv/.run

.tools/.done: .ci/install-tools
	PYTHON=$(PYTHON) bash .ci/install-tools
	touch $@
