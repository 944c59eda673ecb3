# Each target sets up what it needs, in .venv or, for the large packages, in .venv-heavy.
PYTHON ?= python3
ARGS ?=
BIN := .venv/bin
HEAVY := .venv-heavy/bin
# The tests start thousands of Pythons, and without cached bytecode each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE
BIOME_VERSION := 2.4.10
BIOME := build/biome-$(BIOME_VERSION)/bin/biome

.PHONY: run test test-heavy lint lint-page bench bench-all chaos soak fuzz cluster clean

run: .venv/.run .venv/.loop
	$(BIN)/zmqvec run CartPole-v1 $(ARGS)

test: .venv/.test .venv/.loop
	$(BIN)/pytest --ignore tests/heavy -n 2 --dist loadfile $(ARGS)

test-heavy: .venv-heavy/.test .venv-heavy/.loop
	$(HEAVY)/pytest tests/heavy $(ARGS)

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The page's JavaScript and CSS. ARGS=--write formats them.
lint-page: $(BIOME)
	$(BIOME) check --error-on-warnings $(ARGS)

bench: .venv/.test .venv/.loop
	$(BIN)/python -m benchmarks $(ARGS)

bench-all: .venv-heavy/.test .venv-heavy/.loop
	$(HEAVY)/python -m benchmarks all $(ARGS)

chaos: .venv/.test .venv/.loop
	$(BIN)/python -m tests.chaos $(ARGS)

soak: .venv/.test .venv/.loop
	$(BIN)/python -m tests.soak $(ARGS)

fuzz: .venv-heavy/.test .venv-heavy/.loop
	$(HEAVY)/python -m tests.fuzz $(ARGS)

cluster: .venv-heavy/.test
	$(HEAVY)/python -m tests.cluster

clean:
	rm -rf .venv .venv-heavy build client/rust/target zmqvec/envs/*.so

$(BIOME):
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@:/bin/biome=) --channel conda-forge biome=$(BIOME_VERSION)

.venv/bin/pip .venv-heavy/bin/pip:
	$(PYTHON) -m venv $(@:/bin/pip=)

# The compiled loop is optional. If it cannot be built, this file says why.
.venv/.loop .venv-heavy/.loop: %/.loop: zmqvec/envs/_compiled_loop.c build_loop.py | %/bin/pip
	$*/bin/python build_loop.py 2>$@ || true

.venv/.run: pyproject.toml | .venv/bin/pip
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.test: pyproject.toml tests/requirements.txt | .venv/bin/pip
	$(BIN)/python -m pip install --quiet --editable '.[atari,metrics,mujoco,pettingzoo,policy,video,watch]' -r tests/requirements.txt
	touch $@ .venv/.run

.venv-heavy/.test: pyproject.toml tests/requirements.txt tests/heavy/requirements.txt | .venv-heavy/bin/pip
	$(HEAVY)/python -m pip install --quiet --editable '.[atari,metrics,mujoco,pettingzoo,policy,ray,sb3,torch,video,watch]' \
		-r tests/requirements.txt -r tests/heavy/requirements.txt
	touch $@
