PYTHON ?= python3
BIN := .venv/bin
RELEASE := ccfb55a

.PHONY: demo test test-fast test-outages test-harm test-transactions test-pg18 test-upgrade test-long test-ops lint chaos bench

demo: .venv/ready
	$(BIN)/tieout demo

test: lint
	scripts/need 'test -x /usr/sbin/mariadbd || command -v mariadbd' mariadb-server
	scripts/need 'test -x /usr/sbin/pgbouncer || command -v pgbouncer' pgbouncer
	scripts/need 'command -v openssl' openssl
	scripts/need 'command -v chromium' chromium
	$(BIN)/pytest -n 3 --dist worksteal -m 'not (long or pg18 or disruptive)'

test-fast: .venv/ready
	$(BIN)/pytest --fast -n 2 --dist worksteal $(ARGS)

test-outages: .venv/ready
	scripts/need 'test -x /usr/sbin/mariadbd || command -v mariadbd' mariadb-server
	scripts/need 'command -v openssl' openssl
	$(BIN)/pytest -m 'disruptive and not long'

test-harm: .venv/ready
	scripts/need 'test -x /usr/sbin/mariadbd || command -v mariadbd' mariadb-server
	$(BIN)/pytest -n 3 --dist worksteal tests/harm

test-transactions: .venv/ready
	$(BIN)/pytest -n 3 --dist worksteal tests/transactions

test-pg18: .venv/ready
	scripts/need 'test -x /usr/sbin/pgbouncer || command -v pgbouncer' pgbouncer
	programs=$$(scripts/postgres 18) && PATH="$$programs:$$PATH" TIEOUT_TEST_POSTGRES=18 \
		$(BIN)/pytest -o addopts=--import-mode=importlib --ignore=tests/ops --ignore=tests/upgrade -n 3 -m 'pg18 and not long'

test-upgrade: .venv/ready
	scripts/install-release $(RELEASE) .venv/release-$(RELEASE)
	TIEOUT_TEST_RELEASE=$(CURDIR)/.venv/release-$(RELEASE) $(BIN)/pytest -n 2 tests/upgrade

test-long: .venv/ready
	$(BIN)/pytest -n 2 -m long

test-ops: .venv/ready
	scripts/ops-tools
	$(BIN)/pytest -o addopts=--import-mode=importlib tests/ops

chaos: .venv/ready
	$(BIN)/python -m tests.chaos $(ARGS)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/ready
	$(BIN)/python -m benchmarks $(ARGS)

.venv/ready: pyproject.toml constraints.txt
	scripts/need '$(PYTHON) -c "import ensurepip"' python3 python3-venv
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tieout needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@
