# The tests and benchmarks need onnxruntime, which has no build for Python 3.15. The demo runs on any supported Python.
DEV_VERSION := $(shell cat .python-version)
DEV_PYTHON ?= python$(DEV_VERSION)
PYTHON ?= python3
BIN := .venv/bin
BENCH_PYTHON := .venv-bench/bin/python
SOURCES := pyproject.toml $(wildcard csrc/*.[ch])

.PHONY: demo test test-wheel sanitize aarch64 fuzz lint bench sweep clean
.PRECIOUS: %/pyvenv.cfg

demo: .venv-demo/.demo
	.venv-demo/bin/python examples/semantic_search.py

test: .venv/.dev
	$(BIN)/pytest -q -n auto

test-wheel: .venv/.dev
	tools/test_wheel.sh $(BIN)/python python3.15

# setarch turns off address randomisation, of which new kernels have more than older sanitizers can take.
sanitize: build/core-address,undefined build/core-thread
	for test in $^; do $(if $(shell command -v setarch),setarch -R) $$test || exit; done

build/core-%: $(wildcard csrc/*.[ch] tests/core/*.[ch])
	mkdir -p build
	$(CC) -std=c11 -Wall -Wextra -Werror -O1 -g -pthread -fsanitize=$* -fno-sanitize-recover=all -Icsrc -o $@ $(filter %.c,$^)

aarch64: .venv/.dev
	PYTHON=$(BIN)/python tools/test_aarch64.sh

fuzz: .venv/.fuzz
	$(BIN)/python tools/fuzz.py build/fuzz --run -max_total_time=600

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(CC) -std=c11 -Wall -Wextra -Wpedantic -Wconversion -Werror -fsyntax-only csrc/*.c

bench: .venv-bench/.bench
	$(BENCH_PYTHON) benchmarks/zoo.py zoo/models
	-$(BENCH_PYTHON) benchmarks/race.py zoo/models --markdown --svg docs/speed.svg
	$(BENCH_PYTHON) benchmarks/startup.py zoo/models
	$(BENCH_PYTHON) benchmarks/call_overhead.py
	$(BENCH_PYTHON) benchmarks/training.py zoo/training
	$(BENCH_PYTHON) benchmarks/torch_compile.py
	$(BENCH_PYTHON) benchmarks/clients.py

sweep: .venv-bench/.bench
	$(BENCH_PYTHON) benchmarks/architectures.py zoo/architectures
	$(BENCH_PYTHON) benchmarks/operators.py zoo/operators
	-$(BENCH_PYTHON) benchmarks/race.py zoo/architectures --engines kernelrt,onnxruntime --rounds 3 --markdown
	$(BENCH_PYTHON) benchmarks/race.py zoo/operators --engines kernelrt,onnxruntime --rounds 3 --markdown

clean:
	rm -rf .venv .venv-* .aarch64 build dist *.egg-info kernelrt/*.so

.venv-demo/pyvenv.cfg:
	$(PYTHON) -m venv $(@D)

%/pyvenv.cfg: .python-version
	@$(DEV_PYTHON) -c "" || { echo "This target needs Python $(DEV_VERSION). Install it, for example with" \
		"'uv python install $(DEV_VERSION)', or set DEV_PYTHON to its path." >&2; exit 1; }
	$(DEV_PYTHON) -m venv --clear $(@D)

# The stamp .NAME records that the package is installed with the extra NAME. The benchmarks have a separate
# environment, since OpenVINO would downgrade the NumPy that the tests use.
.venv/.dev .venv/.fuzz: .venv/pyvenv.cfg
.venv-demo/.demo: .venv-demo/pyvenv.cfg
.venv-bench/.bench: .venv-bench/pyvenv.cfg
.venv/.dev .venv/.fuzz .venv-demo/.demo .venv-bench/.bench: $(SOURCES)
	$(@D)/bin/pip install --quiet --editable ".[$(patsubst .%,%,$(@F))]"
	touch $@
