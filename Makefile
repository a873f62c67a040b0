PYTHON ?= python3
VENV ?= .venv
DEVICE ?= cpu
BIN := $(VENV)/bin
IS_NEW_ENOUGH := import sys; sys.exit(sys.version_info < (3, 11))
PYTEST := $(BIN)/python -m pytest -q

.PHONY: help demo test test-quick test-weekly test-hub test-package lint docs bench audit

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1|/p' Makefile | awk -F'|' '{ printf "  make %-14s %s\n", $$1, $$2 }'

demo: $(VENV)/.demo ## Train an encoder, a GPT and a custom layer on toy tasks
	$(BIN)/python examples/train_encoder.py
	$(BIN)/python examples/train_gpt.py
	$(BIN)/python examples/custom_layer.py

test: $(VENV)/.dev ## Run the tests, the doctests, the docs' code and the examples, offline
	$(PYTEST) -n auto --maxprocesses 4 --dist worksteal

test-quick: $(VENV)/.dev ## Run the tests of eager mode on their main path, in under a minute
	$(PYTEST) -n auto --maxprocesses 4 --dist worksteal --quick

test-weekly: $(VENV)/.dev ## Compile and export each layer on its own, and train the slow examples
	$(PYTEST) -n auto --maxprocesses 4 --dist worksteal -m weekly

test-hub: $(VENV)/.dev ## Compare with published models (downloads about 3 GB)
	$(PYTEST) -m hub

test-package: $(VENV)/.dev ## Build the package, and try it from the wheel and from git
	bash tests/package.sh $(BIN)/python

lint: $(VENV)/.dev ## Run ruff on all code and mypy on the package
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.dev ## Build the HTML manual in build/manual; a broken link fails it
	rm -rf build/manual
	$(BIN)/python -m sphinx -q --fail-on-warning --conf-dir docs . build/manual
	@echo "Open build/manual/README.html"

# glibc would otherwise return large temporaries to the system, and the page faults of getting
# them back would cost the padded peers more than they cost us.
bench: $(VENV)/.dev ## Time us against the peers; ONLY="training pools", ROUNDS=15, DEVICE=cuda, AUTOCAST=1
	MALLOC_MMAP_THRESHOLD_=4000000000 MALLOC_TRIM_THRESHOLD_=4000000000 \
		$(BIN)/python -m benchmarks --device $(DEVICE) $(ONLY)

audit: $(VENV)/.dev ## Look for leaks in transformers' architectures, and try skip_padding on them
	$(BIN)/python -m benchmarks.audit
	$(BIN)/python -m benchmarks.architectures

$(VENV)/.demo: pyproject.toml requirements-dev.txt
	@$(PYTHON) -c '$(IS_NEW_ENOUGH)' || { echo "$(PYTHON) is not Python 3.11 or later." \
		"Install a newer one, and name it, as in: make $(MAKECMDGOALS) PYTHON=python3.13"; exit 1; }
	@test ! -e $(BIN)/python || $(BIN)/python -c '$(IS_NEW_ENOUGH)' || { \
		echo "$(VENV) was made by an older Python. Remove it with: rm -r $(VENV)"; exit 1; }
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -c requirements-dev.txt -e . numpy torchinfo tqdm
	touch $@

$(VENV)/.dev: $(VENV)/.demo
	$(BIN)/python -m pip install -q -r requirements-dev.txt
	touch $@
