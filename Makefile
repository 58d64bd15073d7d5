# Every target installs what it needs. See CONTRIBUTING.md.

PYTHON ?= python3
# Tools and compiled wheels live outside the checkout, so that a second clone reuses them.
DEV_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/arriero-dev
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct

UV_VERSION := 0.13.15
TOOLS := $(DEV_CACHE)/uv-$(UV_VERSION)
UV := $(TOOLS)/bin/uv
BIN := .venv/bin
PARALLEL := --numprocesses=2 --dist=loadgroup
# The folders whose tests run no real model.
QUICK_TESTS := $(wildcard $(addprefix tests/,api chat cli engine gateway node_cache operator planning))
# PORTABLE=1 takes the build that the private cluster's images need, and so saves a second one.
LLAMA_WHEEL = $(TOOLS)/bin/python scripts/build_llama_wheel.py $(DEV_CACHE)/wheels $(if $(PORTABLE),--portable --quick)
# llama-cpp-python is compiled by our own script: its default build takes three times as long.
SYNC = $(UV) sync --frozen --inexact --python $(TOOLS)/bin/python --no-install-package llama-cpp-python

NATIVE_SOURCES := hatch_build.py $(shell find runtime -name '*.[ch]')

export ARRIERO_DEV_CACHE := $(DEV_CACHE)
export UV_SYSTEM_CERTS ?= 1
# Compile at install, as pip does. Where Python may not write bytecode, each start would be slower.
export UV_COMPILE_BYTECODE ?= 1

.PHONY: help check-configs check-templates run setup test test-quick test-arm test-clients test-hosts test-tpu test-xla lint format pin-clients protos bench bench-divergence bench-download bench-draft bench-embeddings bench-lora bench-neighbours bench-overheads bench-streams bench-admission bench-gateway bench-hosts bench-jax bench-torch bench-gpu soak

help: ## List the targets
	@awk -F':.*## ' '/^[a-z0-9-]+:.*## /{printf "  make %-16s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

run: .venv/.native ## Serve a small model with no cluster, stream one answer and stay up
	@$(BIN)/python scripts/first_answer.py $(MODEL)

setup: .venv/.everything ## Install all commands, backends and development tools into .venv

test: setup ## Run the tests that need no cluster
	$(BIN)/pytest $(PARALLEL) -m 'not libtpu and not arm' $(ARGS)

# Three processes on two cores, as many of these tests wait for timers.
test-quick: setup ## Run the fast tests, with no model to download, in a minute or so
	$(BIN)/pytest --numprocesses=3 --dist=loadgroup --offline -m 'not slow' $(QUICK_TESTS) $(ARGS)

# Elsewhere than on x86-64, `make test` runs these kernels natively.
test-arm: setup ## Run the NEON kernels under QEMU. As root, it installs that and a cross compiler
	$(BIN)/python -m devcluster.tools gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user-static
	$(BIN)/pytest -m arm tests/native/test_kernels.py $(ARGS)

# The server runs from .venv. tests/conftest.py is left out, as it imports the runtime.
test-clients: setup .venv-clients/.everything ## Run agent frameworks, SDKs and guidellm against the server
	nice .venv-clients/bin/pytest --confcutdir=tests/clients tests/clients $(ARGS)

test-hosts: setup ## Run a model over several processes, as over several hosts
	$(BIN)/pytest $(PARALLEL) tests/multihost $(ARGS)

test-tpu: setup ## Install libtpu, and compile the JAX step for real TPUs with it. Not in CI
	$(SYNC) --extra tpu
	$(BIN)/pytest $(PARALLEL) -m libtpu $(ARGS)

# At low priority, so that it does not slow the cluster tests that CI runs beside it.
# The cuda image has this torch and Triton too, so the GPU's kernels are checked here as well.
test-xla: .venv-xla/.everything ## Run the torch backend's tests on torch_xla, which pins its own torch
	TEST_TORCH=torch-xla nice .venv-xla/bin/pytest $(PARALLEL) tests/backends/test_conformance.py \
	  tests/backends/test_device_samplers.py tests/xla \
	  $(addprefix tests/torch_backend/test_,numerics.py lora_fused.py model_kernels.py kernels_compile.py sampler_compiles.py) \
	  $(addprefix tests/torch_backend/test_,quantized_kernels.py latent_compiles.py recurrent_compiles.py tp_plan.py) $(ARGS)

lint: setup ## Run ruff, mypy and import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: setup ## Format the code and sort its imports
	$(BIN)/ruff check --fix --quiet --exit-zero .
	$(BIN)/ruff format .

# guidellm needs torch. At the version in uv.lock, uv links its gigabytes from the cache.
pin-clients: | $(UV) ## Pin the newest releases of the clients in tests/clients/requirements.in
	$(UV) export --frozen --extra torch --no-dev --no-hashes --no-annotate | grep -E '^(torch|triton|cuda-|nvidia-)' | \
	  $(UV) pip compile --quiet --upgrade --universal --python-version 3.11 --no-annotate --constraints - \
	  --custom-compile-command 'make pin-clients' -o tests/clients/requirements.txt tests/clients/requirements.in

protos: setup ## Regenerate the Python modules of the .proto files
	$(BIN)/python scripts/generate_protos.py runtime
	$(BIN)/python scripts/generate_protos.py operator operator

check-configs: setup ## Serve a tiny model of each config.json, and compare with transformers: DIR=folder
	$(BIN)/python -m scripts.check_configs $(or $(DIR),tests/support/configs) $(ARGS)

check-templates: setup ## Check chat templates against transformers and our parser: DIR=folder
	$(BIN)/python -m scripts.check_templates $(or $(DIR),tests/support/templates)

bench: setup ## Compare with llama-server, which is compiled on first use
	$(BIN)/python -m benchmarks.versus_llama_server $(ARGS)

bench-divergence: setup ## Compare native's KL divergence from float32 with llama.cpp's
	$(BIN)/python -m benchmarks.divergence $(ARGS)

bench-download: setup ## Time a download on one connection and on many, and kill it midway
	$(BIN)/python -m benchmarks.download $(ARGS)

bench-draft: setup ## Measure what a draft model gains
	$(BIN)/python -m benchmarks.draft $(ARGS)

bench-embeddings: setup ## Compare an embedder with llama-server and sentence-transformers
	$(BIN)/python -m benchmarks.embeddings $(ARGS)

bench-lora: setup ## Measure what four adapters cost eight clients
	$(BIN)/python -m benchmarks.lora $(ARGS)

bench-neighbours: setup ## Compare with llama-server beside a busy process, and under a CPU quota
	$(BIN)/python -m benchmarks.neighbours

bench-overheads: setup ## Time scheduling, a gRPC Decode, start-up and llama-cpp-python's server
	$(SYNC) --group peer
	$(BIN)/python -m benchmarks.overheads

bench-streams: setup ## Measure whether the host keeps up with a simulated accelerator
	$(BIN)/python -m benchmarks.streams $(ARGS)

bench-admission: setup ## Time the admission of a request beside thousands of cached conversations
	$(BIN)/python -m benchmarks.admission

bench-gateway: setup ## Measure the gateway's routing, added latency and memory
	$(BIN)/python -m benchmarks.gateway

bench-hosts: setup ## Measure what a step costs over several hosts
	$(BIN)/python -m benchmarks.hosts

bench-jax: setup ## Compare the JAX backend with transformers
	$(BIN)/python -m benchmarks.versus_transformers jax $(ARGS)

bench-torch: setup ## Compare the torch backend with transformers
	$(BIN)/python -m benchmarks.versus_transformers torch $(ARGS)

bench-gpu: setup ## Check and time a GPU on Llama 3.1 8B's shape, with no download: [ARGS='--out FOLDER']
	$(BIN)/python -m benchmarks.gpu $(ARGS)

soak: setup ## Mix ordinary and troublesome clients for five minutes, under a memory limit
	$(BIN)/python -m benchmarks.soak $(ARGS)

.PHONY: crds images check-cuda demo e2e e2e-setup bench-operator bench-sizing cluster

crds: setup ## Regenerate the CRD from the operator's typed spec
	$(BIN)/python -m arriero_operator.api.crd > crds/inferenceservices.yaml
	cp crds/inferenceservices.yaml charts/arriero/files/

images: ## Build the images: REGISTRY=... [VARIANTS='cpu cuda tpu xla'] [TAG=...] [PUSH=1]
	@scripts/build_images.sh

check-cuda: .venv/.native ## Build the cuda image and serve from it on the CPU, as root. Not in CI
	$(BIN)/python -m devcluster.cuda_image $(ARGS)

# The private cluster needs root and cgroup v1. See docs/kubernetes.md.
CLUSTER ?= $(shell [ "$$(id -u)" = 0 ] && [ -d /sys/fs/cgroup/memory ] && echo private || echo kind)

# The images need the portable wheel, so a new .venv takes that one too.
demo e2e e2e-setup bench-sizing cluster: PORTABLE = 1

ifeq ($(CLUSTER),private)
demo: .venv/.runtime ## Serve a model from a throwaway cluster: [CLUSTER=private|kind|current]
	@$(BIN)/python -m devcluster $(BIN)/python -m devcluster.demo
else
demo:
	@PYTHON=$(PYTHON) scripts/demo.sh $(CLUSTER)
endif

e2e: setup .venv-clients/.everything ## Run the cluster tests, as root: [ONLY=name]
	$(BIN)/python -m devcluster --test-images $(BIN)/pytest tests/e2e --timeout=900 $(if $(ONLY),-k '$(ONLY)') $(ARGS)

e2e-setup: .venv/.runtime ## Only fetch the cluster's programs and build its images, as root
	$(BIN)/python -m devcluster --test-images --prepare-only

bench-operator: setup ## Time the operator on 1,000 resources, as root
	$(BIN)/python -m devcluster --parts api-server $(BIN)/python -m benchmarks.operator_scale $(ARGS)

bench-sizing: setup ## Compare pods' memory requests with their peaks under load, as root
	$(BIN)/python -m benchmarks.pod_memory --download $(ARGS)
	$(BIN)/python -m devcluster $(BIN)/python -m benchmarks.pod_memory $(ARGS)

cluster: .venv/.runtime ## Open a shell in a throwaway cluster that has the images, as root
	@$(BIN)/python -m devcluster

$(UV):
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Arriero needs Python 3.11 or later: run make PYTHON=python3.11")'
	$(PYTHON) -m venv $(TOOLS)
	$(TOOLS)/bin/python -m pip install --quiet uv==$(UV_VERSION)

# Installing the project compiles the native backend's kernels.
.venv/.native: pyproject.toml uv.lock $(NATIVE_SOURCES) | $(UV)
	$(SYNC) --no-dev
	@touch $@

.venv/.runtime: .venv/.native scripts/build_llama_wheel.py
	$(SYNC) --no-dev --extra llamacpp
	wheel=$$($(LLAMA_WHEEL)) && $(UV) pip install --python .venv --no-deps --reinstall "$$wheel"
	@touch $@

.venv/.everything: .venv/.runtime
	$(SYNC) --extra llamacpp --extra operator --extra jax --extra torch
	@touch $@

# These tests run on a CPU, so they need no libtpu.
.venv-xla/.everything: pyproject.toml uv.lock scripts/build_llama_wheel.py | $(UV)
	UV_PROJECT_ENVIRONMENT=.venv-xla $(SYNC) --no-dev --extra llamacpp --extra xla --group xla-tests \
	  --no-install-package libtpu
	wheel=$$($(LLAMA_WHEEL)) && $(UV) pip install --python .venv-xla --no-deps --reinstall "$$wheel"
	@touch $@

# The clients have an environment of their own, so that their pins never hold back the runtime's.
.venv-clients/.everything: tests/clients/requirements.txt | $(UV)
	$(UV) venv --quiet --allow-existing --python $(TOOLS)/bin/python .venv-clients
	$(UV) pip sync --python .venv-clients $<
	@touch $@
