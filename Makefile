SHELL := bash
.SHELLFLAGS := -eo pipefail -c
.PHONY: build command package demo demo-cluster test lint advisories fuzz soak test-otp test-systems test-upgrade test-vm test-gramine test-hardware reproducible bench

# Everything uses the release profile, so that the dependencies are built once.
RUN := . scripts/env; PATH="$(CURDIR)/target/release:$$PATH";
WORKSPACE := --release --locked --workspace
# The build script of owner/ builds the images.
CARGO_FLAGS := $(WORKSPACE) --exclude 'donjon-image-*'

build:
	@scripts/setup build
	@$(RUN) cargo build $(CARGO_FLAGS) $(TARGETS)
	@scripts/build-erlang

package: build
	@scripts/setup package
	@packaging/build

# Only `donjon` and its images, which is all that the demos need.
command:
	@scripts/setup demo
	@$(RUN) cargo build --release --locked --package donjon
	@scripts/setup namespaces

# Under Gramine: make demo DEMO="--platform sgx --simulate"
demo: command
	@$(RUN) examples/watchlist/demo $(DEMO)

demo-cluster: command
	@$(RUN) examples/watchlist/demo-cluster $(DEMO)

target/releases: FORCE
	@scripts/setup test
	@scripts/build-releases
	@scripts/build-images

lint:
	@scripts/setup test
	@$(RUN) cargo fmt --all --check
	@scripts/check-erlang
	@$(RUN) cargo clippy $(WORKSPACE) --all-targets --features donjon-fuzz/lua -- -D warnings
	@scripts/check-boundary
	@scripts/check-names
	@scripts/trusted-code --check
	@scripts/check-dependencies

# Apart from lint, since it needs the network, and its verdict changes when the code does not.
advisories:
	@scripts/setup test
	@scripts/check-dependencies advisories

# Built apart, the tests' dependencies would change features, and all would be compiled twice.
test soak test-systems test-upgrade test-vm test-gramine test-hardware bench: TARGETS := --lib --bins --tests

# A test that lacks a file or root is compiled as ignored. A new value has it look again.
RUN_TESTS := $(RUN) export DONJON_TEST_RUN=$(shell date +%s);

# Many tests wait for other programs, so more run at once than two cores would suggest.
# The linters get the processors' time that is still left over.
test: target/releases package
	@scripts/setup namespaces
	@$(RUN_TESTS) cargo test $(CARGO_FLAGS) --no-run --quiet; status=0; \
		nice -n 19 $(MAKE) --no-print-directory lint >target/lint.log 2>&1 & \
		cargo test $(CARGO_FLAGS) --no-fail-fast -- --test-threads 4 || status=$$?; \
		wait $$! || status=$$?; cat target/lint.log; exit $$status

# Ten minutes for each target, or: make fuzz FUZZ='store ring'
fuzz:
	@scripts/fuzz $(FUZZ)

# The tests that take too long for CI: an hour, or DONJON_SOAK_SECONDS=600 make soak
# They are chosen by name, since tests for other platforms are ignored too.
soak: target/releases build
	@$(RUN_TESTS) cargo test $(CARGO_FLAGS) --no-fail-fast --test '*' -- --ignored --nocapture soak_

# OTP's own suites, outside an enclave and inside. Some of them: make test-otp SUITES=os_SUITE
test-otp: build
	@scripts/setup test
	@scripts/test-otp $(SUITES)

# The .deb on Debian 12 with its own kernel and systemd, in software emulation.
test-systems: package
	@scripts/setup systems
	@tests/systems/run

# The first release's enclaves and manual, under this one. The first run builds that release.
test-upgrade: target/releases package
	@scripts/build-released
	@$(RUN_TESTS) cargo test $(CARGO_FLAGS) --no-fail-fast --test manual --test package -- --ignored released::

# Every enclave is a VM in software emulation, so this takes hours. A part: make test-vm ONLY=keys
test-vm: target/releases build
	@$(RUN_TESTS) DONJON_TEST_PLATFORM=vm DONJON_GUEST_ROOT=$$DONJON_TOOLS/guest \
		cargo test $(CARGO_FLAGS) --no-fail-fast $(foreach it,$(or $(ONLY),*),--test '$(it)')

test-gramine: target/releases build
	@$(RUN_TESTS) scripts/test-sgx gramine

test-hardware: target/releases build
	@$(RUN_TESTS) scripts/test-sgx hardware

reproducible:
	@scripts/setup demo
	@scripts/check-reproducible

bench: target/releases build
	@$(RUN) donjon-bench --page $(BENCH)

FORCE:
