# Short names for the usual commands. docs/internals/building.md describes each.
BUILD ?= build
VENV ?= .venv
PYTHON ?= python3
PREFIX ?= /usr/local
JOBS ?= $(shell nproc)
CMAKE_FLAGS ?=
export BUILD VENV PYTHON JOBS CMAKE_FLAGS

.PHONY: build demo test tests test-packaging test-engines test-fleet test-rdma sanitize races fuzz \
	soak bench compare docs site lint wheel install clean
# The targets share one build folder, and each is parallel within.
.NOTPARALLEL:

build:
	@scripts/build.sh weightsync_product examples

demo:
	@scripts/build.sh weightsync
	@$(BUILD)/bin/weightsync demo

test:
	@scripts/test.sh

# Otherwise make would take the folder of this name for the target, and call it up to date.
tests: test

test-packaging:
	@scripts/test-packaging.sh

test-engines:
	@scripts/test-engines.sh $(ENGINES)

test-fleet:
	@PYTEST_ADDOPTS='-s -k test_chaos' scripts/test-engines.sh vllm

test-rdma:
	@scripts/test-rdma.sh

sanitize:
	@BUILD=$(BUILD)-sanitize scripts/sanitize.sh

races:
	@BUILD=$(BUILD)-races scripts/races.sh

fuzz:
	@BUILD=$(BUILD)-fuzz scripts/fuzz.sh

soak:
	@scripts/soak.sh

bench:
	@scripts/build.sh weightsync benchmarks
	$(BUILD)/bin/weightsync bench sync
	$(BUILD)/bin/weightsync bench collectives

compare:
	@scripts/compare.sh

docs:
	@scripts/build.sh common_settings_page
	TEST_WRITE_DOCS=1 $(BUILD)/tests/common_settings_page

site:
	@scripts/environment.sh $(BUILD)/site-environment -r docs/site/requirements.txt <docs/site/requirements.txt
	NO_MKDOCS_2_WARNING=1 $(BUILD)/site-environment/bin/mkdocs build --strict --site-dir $(BUILD)/manual

lint:
	@scripts/lint.sh

wheel:
	@scripts/wheel.sh

install:
	@scripts/build.sh weightsync_product
	@cmake --install $(BUILD) --prefix "$(PREFIX)" || { echo 'To install without root, name' \
		'a folder of your own: make install PREFIX=$$HOME/.local' >&2; exit 1; }

clean:
	rm -rf "$(BUILD)" "$(BUILD)-sanitize" "$(BUILD)-races" "$(BUILD)-fuzz" dist
