JOB ?= $(if $(ENDPOINT),jobs/vllm.toml,jobs/local-forks.toml)
BIN := .venv/bin

# The extras that this job needs, so that a job on your own servers never installs torch.
NEEDS = $(BIN)/python -m tts_async.config.extras "$$JOB"
export JOB ENDPOINT OUT PYTHON

.PHONY: run-all test test-slow test-servers lint bench FORCE

run-all: .venv/has-base
	@for extra in $$($(NEEDS)); do $(MAKE) -s .venv/has-$$extra || exit; done
	@exec $(BIN)/tts-async run "$$JOB" $${ENDPOINT:+--endpoint "$$ENDPOINT"} $${OUT:+--out "$$OUT"}

test: .venv/has-dev .venv/has-games
	$(BIN)/pytest -q -n 2 --dist worksteal

test-slow: .venv/has-dev .venv/has-games .venv/has-local .venv/has-ray
	$(BIN)/pytest -q -n 3 --dist loadfile -m slow --durations=20

test-servers: .venv/has-dev
	$(BIN)/pytest -q -m servers tests/real_servers

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/has-dev $(if $(filter first_run local_accuracy,$(or $(ONLY),first_run)),.venv/has-local)
	$(BIN)/python -m benchmarks $(ONLY) $(if $(AGAINST),--against $(AGAINST))

# The script rewrites this file only when the packages must be installed again.
.venv/python-version: FORCE
	@scripts/ensure-venv.sh

.venv/has-base: pyproject.toml .venv/python-version
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/has-%: .venv/has-base
	$(BIN)/pip install --quiet --editable '.[$*]'
	@touch $@
