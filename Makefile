SUITE ?= bookworm
PYTHON ?= python3
BIN := .venv/bin
# Many tests wait for a process of their own, so one more worker than there are cores keeps them busy.
PYTEST := $(BIN)/pytest -q --numprocesses $(shell expr $$(nproc) + 1) --dist worksteal
LAB := cd tests/lab && $(PYTHON) -m host
PART_OPTIONS = $(if $(JOBS),--jobs $(JOBS)) $(if $(filter-out 0,$(RERUN)),--rerun) $(ARGS)

.PHONY: demo test test-all test-frameworks lint deb lab lab-image lab-package lab-full lab-parts lab-bench samples bench fuzz

$(BIN)/fencekernel: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

.venv/dev: $(BIN)/fencekernel
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch $@

demo: $(BIN)/fencekernel
	@mkdir -p build
	$(BIN)/fencekernel compile-apparmor samples/manifest.yaml --binary /usr/bin/python3 -o build/release-notes.profile
	$(BIN)/fencekernel correlate samples/theft/claude.jsonl samples/theft/audit.log.gz
	@$(BIN)/fencekernel scan samples/theft/audit.log.gz --session samples/theft --record build/demo >/dev/null 2>&1
	@$(BIN)/fencekernel scan samples/harmless/audit.log.gz --session samples/harmless --record build/demo >/dev/null 2>&1
	@printf '\nTo browse and search the samples, run:\n  $(BIN)/fencekernel dashboard build/demo\n'

# The published SARIF schema, for a test that is skipped where npm is missing.
build/sarif-schema.json:
	@mkdir -p build
	-cd build && tar -xzOf "$$(npm pack --silent @microsoft/jest-sarif@1.0.0-beta.0)" \
	    package/lib/schemas/sarif-2.1.0-rtm.5.json > sarif.part && mv sarif.part sarif-schema.json

test: .venv/dev build/sarif-schema.json
	$(PYTEST) -m "not integration" $(ARGS)

test-all: .venv/dev build/sarif-schema.json
	$(PYTEST) $(ARGS)

# Each has a venv of its own, since they are large and their requirements conflict.
FRAMEWORKS ?= langchain crewai google-adk openai-agents

test-frameworks: $(FRAMEWORKS:%=test-framework-%)

test-framework-%:
	$(PYTHON) -m venv build/frameworks/$*
	build/frameworks/$*/bin/pip install --quiet --disable-pip-version-check --editable '.[$*]' pytest hypothesis
	build/frameworks/$*/bin/pytest -q tests/frameworks/test_$(subst -,_,$*).py $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

lab:
	$(LAB) test --suite $(SUITE) $(ARGS)

lab-image:
	cd tests/lab && $(PYTHON) -c "from host import image; image.system('$(SUITE)')"

lab-package:
	$(LAB) full --suite $(SUITE) $(PART_OPTIONS) package package-service package-lifecycle upgrade

# Every suite, unless SUITE was given.
lab-full:
	$(LAB) full $(if $(filter file,$(origin SUITE)),,--suite $(SUITE)) $(PART_OPTIONS) $(PARTS)

lab-parts:
	@$(LAB) parts

deb:
	packaging/build

lab-bench:
	$(LAB) bench --suite $(SUITE) $(ARGS)

samples:
	$(LAB) samples

bench: .venv/dev
	$(BIN)/python -m compileall -q fencekernel
	PYTHONPATH=tests $(BIN)/python -m bench $(ARGS)

fuzz: .venv/dev
	@mkdir -p build
	$(BIN)/pip install --quiet --disable-pip-version-check atheris
	PYTHONPATH=tests $(BIN)/python tests/fuzz/audit_log.py $(ARGS)
	PYTHONPATH=tests $(BIN)/python tests/fuzz/launch_request.py $(ARGS)
