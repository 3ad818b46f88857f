PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install demo test test-slow test-all lint docs serve-docs benchmarks

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt src/fairad/__init__.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,docs,cluster]'
	touch $@

node_modules: package.json
	npm install --silent --no-package-lock --no-audit --no-fund
	touch $@

demo: $(INSTALLED)
	$(BIN)/fairad demo

test: PYTEST_MARKERS := not slow
test-slow: PYTEST_MARKERS := slow
test-all: PYTEST_MARKERS :=

test test-slow test-all: $(INSTALLED)
	$(BIN)/python -m compileall -q schemas warehouse src cli
	OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 MALLOC_TRIM_THRESHOLD_=268435456 MALLOC_MMAP_THRESHOLD_=33554432 \
		$(BIN)/pytest --numprocesses 2 --dist worksteal -m '$(PYTEST_MARKERS)'

lint: $(INSTALLED) node_modules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	npm run --silent lint

docs: $(INSTALLED)
	$(BIN)/python docs/generate_reference.py
	rm -rf site && mkdir -p site/sources
	cp -R README.md CHANGELOG.md CONTRIBUTING.md CITATION.cff docs examples site/sources
	$(BIN)/zensical build --clean

serve-docs: docs
	$(BIN)/python -m http.server --bind 127.0.0.1 --directory site/html

benchmarks: $(INSTALLED)
	$(BIN)/python benchmarks/everything.py
