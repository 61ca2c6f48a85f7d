# Each target does its own set-up, in .venv. docs/contributing/building.md has the variables.
PYTHON ?= python3
CUDA ?= $(shell $(PYTHON) wheels/matrix.py default)
ARCHS ?=
TRITON ?=
# torch 2.13.0 has no wheel for Python 3.15.
TORCH ?= $(shell .venv/bin/python -c 'import sys; print("torch==2.13.0" if sys.version_info < (3, 15) else "torch")')
TORCH_INDEX ?=
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= What is the capital of France?
PYTEST_ARGS ?=
CONTAINER_BUILD ?= docker build
# cibuildwheel's toolchains are kept apart, because a toolchain only works at the path that it was made for.
CONTAINER_CACHE ?= $(HOME)/.cache/sgl-prebuilt-container

export PATH := $(CURDIR)/.venv/bin:$(PATH)
export PROMPT MODEL
# The archives' timestamps, so that a commit always gives the same bytes.
export SOURCE_DATE_EPOCH ?= $(shell git log -1 --format=%ct 2>/dev/null || echo 315532800)
# Most of torch and transformers is never imported, so Python, not pip, compiles what is. It must be
# able to keep the result, or each of the tests' processes would compile torch again.
unexport PYTHONDONTWRITEBYTECODE
PIP := .venv/bin/python -m pip install --quiet --no-compile
WHEEL := dist/sgl_prebuilt-*+$(CUDA)-*.whl

.PHONY: run test test-gpu lint lint-workflows format reference wheel builder wheels cibuildwheel rehearsal sdist image install clean check-python

# Only for this machine's GPUs, and while torch is being installed.
run: .venv/.wheel
	archs="$(ARCHS)"; [ -n "$$archs" ] || archs=$$(PYTHONPATH=python .venv/bin/python wheels/local_archs.py "$(CUDA)") \
	  && $(MAKE) --jobs --no-print-directory install ARCHS="$$archs"
	.venv/bin/sgl-prebuilt generate --model "$$MODEL" --prompt "$$PROMPT" --temperature 0

test: install .venv/.test
	OMP_NUM_THREADS=1 SGL_PREBUILT_WHEEL="$$(echo $(WHEEL))" \
	  .venv/bin/pytest --numprocesses auto --maxprocesses 4 \
	  --dist loadfile --no-loadscope-reorder $(PYTEST_ARGS)

test-gpu: install .venv/.test
	SGL_PREBUILT_WHEEL="$$(echo $(WHEEL))" .ci/gpu all

CXX_SOURCES = $(shell find cuda launcher tests benchmarks examples -name '*.cuh' -o -name '*.cu' -o -name '*.cpp' -o -name '*.h')

lint: install .venv/.lint
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/clang-format --dry-run --Werror $(CXX_SOURCES)
	PYTHONPATH=python .venv/bin/lint-imports --no-cache
	.venv/bin/mypy

lint-workflows: install .venv/.workflows
	.venv/bin/python wheels/check_workflows.py

format: .venv/.lint
	.venv/bin/ruff check --quiet --select I,RUF022 --fix .
	.venv/bin/ruff format .
	.venv/bin/clang-format -i $(CXX_SOURCES)

reference: install
	.venv/bin/python docs/generate_reference.py

wheel: .venv/.wheel
	rm -rf build/$(CUDA)/unaudited $(WHEEL)
	SGL_PREBUILT_CUDA="$(CUDA)" SGL_PREBUILT_ARCHS="$(ARCHS)" SGL_PREBUILT_TRITON="$(TRITON)" \
	  .venv/bin/python -m build --wheel --no-isolation -Cbuild-dir=build/$(CUDA) -o build/$(CUDA)/unaudited
	PYTHONPATH=python .venv/bin/python wheels/audit.py build/$(CUDA)/unaudited/*.whl dist

builder: .venv/.wheel
	rm -f dist/sgl_prebuilt_build-*.whl
	.venv/bin/python -m build --wheel --no-isolation -o dist builder

wheels: builder
	for flavour in $$($(PYTHON) wheels/matrix.py flavours); do $(MAKE) wheel CUDA=$$flavour || exit; done

cibuildwheel: .venv/.workflows
	mkdir -p "$(CONTAINER_CACHE)"
	SGL_PREBUILT_CUDA="$(CUDA)" \
	  CIBW_CONTAINER_ENGINE="docker; disable_host_mount: true; create_args: '--volume=$(CONTAINER_CACHE):/root/.cache/sgl-prebuilt'" \
	  .venv/bin/cibuildwheel --platform linux --output-dir dist

rehearsal: .venv/.wheel
	wheels/rehearse.sh cu126 cu129

sdist: .venv/.wheel
	.venv/bin/python -m build --sdist --no-isolation -o dist

image: wheel
	$(CONTAINER_BUILD) -f wheels/Dockerfile --build-arg CUDA=$(CUDA) -t sgl-prebuilt:$(CUDA) .

install: wheel .venv/.torch
	$(PIP) --compile --force-reinstall $(WHEEL)
	$(PIP) "$$(echo $(WHEEL))[serve,vision,build]"

clean:
	rm -rf build dist

# Refuses a Python that cannot build, before any download. Once .venv exists, its Python counts.
check-python:
	@SGL_PREBUILT_TRITON="$(TRITON)" $(if $(wildcard .venv/.created),.venv/bin/python,$(PYTHON)) wheels/backend.py \
	  || { echo "Run: $(if $(wildcard .venv),rm -rf .venv && )make $(MAKECMDGOALS) PYTHON=python3.12" >&2; exit 1; }

.venv/.created: | check-python
	$(PYTHON) -m venv .venv
	$(PIP) "pip>=25.1"
	touch $@

.venv/.torch: .venv/.created
	$(PIP) $(if $(TORCH_INDEX),--index-url "$(TORCH_INDEX)") "$(TORCH)"
	touch $@

.venv/.wheel .venv/.test .venv/.lint .venv/.workflows: .venv/.%: .venv/.created pyproject.toml
	$(PIP) --group $*
	touch $@
