PYTHON ?= python3
VENV ?= .venv
TORCH ?= 2.13.0
BIN := $(VENV)/bin
GPU_VENV ?= .venv-gpu
GPU_TORCH ?= 2.14.1
BENCH_VENV ?= .venv-bench
COLAB_VENV ?= .venv-colab
# The browser's first test sees the chart change. Its others need nothing that differs there.
COLAB_TESTS ?= tests/jupyter tests/kept/test_notebook.py notebooks/01-quick-start.ipynb \
	-k 'not (test_browser or working_day or a_terminal_lists) or chart_and_bars'
TESTS ?= tests/cuda tests/test_private_interfaces.py
# Kernels are started as "python", which must be this environment's.
export PATH := $(abspath $(BIN)):$(PATH)
# The tests start hundreds of processes, and each would compile nbddp afresh.
unexport PYTHONDONTWRITEBYTECODE
# They also share the cores, on which OpenMP's idle threads would spin.
test test-colab test-gpu: export OMP_WAIT_POLICY = passive

.PHONY: demo lab test test-colab colab-environment test-gpu on-gpus gpu-environment lint bench

demo: $(VENV)/.tutorials
	$(BIN)/python scripts/demo.py notebooks/01-quick-start.ipynb build/quick-start.html

# In a container or on a rented GPU machine, root is often the only user.
lab: $(VENV)/.tutorials $(VENV)/.frameworks
	$(BIN)/jupyter lab --allow-root notebooks/01-quick-start.ipynb

# Three workers on two cores, since the tests of other hosts mostly wait for Slurm and for deadlines.
# tests/test_installation.py runs the quick start, from a wheel.
test: $(VENV)/.test
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder --durations 15 --nbmake tests notebooks \
		--deselect notebooks/01-quick-start.ipynb

test-colab: colab-environment
	PATH="$(abspath $(COLAB_VENV))/bin:$$PATH" pytest --numprocesses 3 --dist loadfile --nbmake $(COLAB_TESTS)

colab-environment: $(COLAB_VENV)/.colab

# As on Colab, the kernel is there first and nbddp comes after. JupyterLab draws ipywidgets 7 with its older extension.
$(COLAB_VENV)/.colab: pyproject.toml tests/stacks/colab.txt
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(PIP_FLAGS) torch==$(TORCH) --requirement tests/stacks/colab.txt 'jupyterlab-widgets<2'
	$(@D)/bin/pip install --quiet $(PIP_FLAGS) --editable '.[test-notebook]'
	test "$$($(@D)/bin/pip freeze | tr _ - | grep -cxFf tests/stacks/colab.txt)" = "$$(grep -vc '^#\|^ipyparallel' tests/stacks/colab.txt)"
	touch $@

test-gpu: COMMAND = pytest --numprocesses auto --dist loadfile --no-loadscope-reorder --durations 10 $(TESTS)
test-gpu: on-gpus

# Run COMMAND on this machine's GPUs, or on simulated ones if it has none, in an environment with a CUDA build of torch.
on-gpus: gpu-environment
	PATH="$(abspath $(GPU_VENV))/bin:$$PATH" python tests/simulated_gpu $(COMMAND)

gpu-environment:
	@$(MAKE) --silent VENV=$(GPU_VENV) TORCH=$(GPU_TORCH) $(GPU_VENV)/.test-gpu

lint: $(VENV)/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# In an environment of its own, since one of the peers takes over JupyterLab's kernels.
bench:
	@$(MAKE) --silent VENV=$(BENCH_VENV) $(BENCH_VENV)/.bench
	PATH="$(abspath $(BENCH_VENV))/bin:$$PATH" python benchmarks/compare.py $(ROWS)

# One stamp for each extra in pyproject.toml. torch comes first, so that the package's range does not pick another.
# The tests need none of fastai's vision, and a torchvision that does not match torch's build would break Transformers.
$(VENV)/.%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==$(TORCH)
	$(BIN)/pip install --quiet $(PIP_FLAGS) --editable '.[$*]'
	$(if $(filter test test-gpu,$*),$(BIN)/pip install --quiet $(PIP_FLAGS) --no-deps fastai)
	touch $@
