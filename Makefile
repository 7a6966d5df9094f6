# Resolved outside this directory, where pyenv would insist on the version in .python-version.
PYTHON ?= $(shell cd / && python3 -c "import sys; print(sys.executable)")
BIN := .venv/bin
UV := .venv-uv/bin/uv
BASELINES := .venv-bench/.ready .venv-adelie/.ready .venv-r/.ready

.PHONY: demo test lint docs bench bench-full bench-convex gpu

demo: .venv-demo/.ready
	.venv-demo/bin/python examples/demo.py

# Work stealing starts each worker on other files, so that few kernels compile twice. Idle BLAS threads must not spin.
test: .venv/.ready
	OPENBLAS_THREAD_TIMEOUT=4 $(BIN)/python -m pytest -q -n auto --dist worksteal

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.ready
	$(BIN)/sphinx-build -q -W -E docs build/docs

# ONLY=text runs only the cases whose title contains the text, and writes no file.
bench: $(BASELINES)
	.venv-bench/bin/python -m benchmarks.run $(if $(ONLY),summary --only "$(ONLY)",--publish)

bench-full: $(BASELINES)
	.venv-bench/bin/python -m benchmarks.run $(if $(ONLY),--only "$(ONLY)")

# For example: make bench-convex OPTIONS="--seed 1 --size 0.1 --models portfolio mpc"
bench-convex: .venv-bench/.ready
	.venv-bench/bin/python -m benchmarks.run convex convex-cvxpy maros-meszaros re-solve cvxpy-sweep $(OPTIONS)

# These builds must use CUDA 13, like the kernel compiler of the dev extra.
GPU_PACKAGES ?= torch cupy-cuda13x
gpu: | $(UV)
	@nvidia-smi -L 2>/dev/null || { echo "No GPU: nvidia-smi finds none, so nothing was tested or measured."; exit 1; }
	$(UV) venv -q --clear .venv-gpu
	$(UV) pip install -q -p .venv-gpu -e ".[dev]" pyproximal $(GPU_PACKAGES)
	.venv-gpu/bin/python -m benchmarks.gpu --check
	.venv-gpu/bin/python -m pytest -q tests/devices -k "cuda or cupy"; status=$$?; \
		.venv-gpu/bin/python -m benchmarks.gpu $(if $(ONLY),--only $(ONLY)) && exit $$status

.venv-demo/.ready: pyproject.toml
	"$(PYTHON)" -m venv .venv-demo
	.venv-demo/bin/python -m pip install -q -e ".[plot]"
	touch $@

# CVXPY needs osqp, which has no Python 3.15 build, so uv finds or downloads the interpreter in .python-version.
$(UV):
	"$(PYTHON)" -m venv .venv-uv
	.venv-uv/bin/python -m pip install -q uv

.venv/.ready: pyproject.toml .python-version | $(UV)
	$(UV) venv -q --clear .venv
	$(UV) pip install -q -p .venv --compile-bytecode -e ".[dev]"
	touch $@

.venv-bench/.ready: pyproject.toml benchmarks/requirements.txt | $(UV)
	$(UV) venv -q --clear .venv-bench
	$(UV) pip install -q -p .venv-bench --compile-bytecode -e ".[cli,dask]" -r benchmarks/requirements.txt
	$(UV) pip install -q -p .venv-bench --no-build-isolation prox-tv || echo "proxTV needs liblapacke-dev; its rows will say failed"
	touch $@

# adelie needs NumPy 1.x, whose last wheels are for Python 3.12.
.venv-adelie/.ready: | $(UV)
	$(UV) venv -q --clear -p 3.12 .venv-adelie
	$(UV) pip install -q -p .venv-adelie adelie "numpy<2" scikit-learn
	touch $@

# glassoFast is built for another version of R. Without these environments, the rows of the R baselines say failed.
.venv-r/.ready:
	-micromamba create -y -q -p "$(CURDIR)/.venv-r" -c conda-forge r-glmnet r-quantreg r-softimpute r-survival \
		&& micromamba create -y -q -p "$(CURDIR)/.venv-glassofast" -c conda-forge r-glassofast && touch $@
