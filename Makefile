# Each target does all its own set-up, in .venv. docs/building.md describes the variables.
PYTHON ?= python3
CUDA ?= $(shell $(PYTHON) -c 'import json; print(json.load(open("wheels/flavours.json"))["default"])')
ARCHS ?=
TRITON ?=
TORCH ?= torch==2.13.0
TORCH_INDEX ?=
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= What is the capital of France?
PYTEST_ARGS ?=

export PATH := $(CURDIR)/.venv/bin:$(PATH)
export PROMPT MODEL
PIP := .venv/bin/python -m pip install --quiet
WHEEL := dist/sgl_prebuilt-*+$(CUDA)-*.whl

.PHONY: run test lint format wheel install clean

run: install
	.venv/bin/sgl-prebuilt generate --model "$$MODEL" --prompt "$$PROMPT" --temperature 0

test: install .venv/.test
	SGL_PREBUILT_WHEEL="$$(echo $(WHEEL))" .venv/bin/pytest $(PYTEST_ARGS)

CXX_SOURCES = $(shell find cuda tests benchmarks -name '*.cuh' -o -name '*.cpp' -o -name '*.h')

lint: install .venv/.lint
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/clang-format --dry-run --Werror $(CXX_SOURCES)
	.venv/bin/mypy

format: .venv/.lint
	.venv/bin/ruff check --quiet --select I,RUF022 --fix .
	.venv/bin/ruff format .
	.venv/bin/clang-format -i $(CXX_SOURCES)

wheel: .venv/.wheel
	rm -rf build/$(CUDA)/unaudited $(WHEEL)
	SGL_PREBUILT_CUDA="$(CUDA)" SGL_PREBUILT_ARCHS="$(ARCHS)" SGL_PREBUILT_TRITON="$(TRITON)" \
	  .venv/bin/python -m build --wheel --no-isolation -Cbuild-dir=build/$(CUDA) -o build/$(CUDA)/unaudited
	PYTHONPATH=python .venv/bin/python wheels/audit.py build/$(CUDA)/unaudited/*.whl dist

install: wheel .venv/.torch
	$(PIP) --force-reinstall --no-deps $(WHEEL)
	$(PIP) "$$(echo $(WHEEL))[inference]"

clean:
	rm -rf build dist

.venv/.created:
	$(PYTHON) -m venv .venv
	$(PIP) "pip>=25.1"
	touch $@

.venv/.torch: .venv/.created
	$(PIP) $(if $(TORCH_INDEX),--index-url "$(TORCH_INDEX)") "$(TORCH)"
	touch $@

.venv/.wheel .venv/.test .venv/.lint: .venv/.%: .venv/.created pyproject.toml
	$(PIP) --group $*
	touch $@
