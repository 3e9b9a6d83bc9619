# The GPU path's targets. The Makefile includes this file.
.PHONY: gpu-prepare gpu-check gpu-rehearse gpu-sanitized nccl

# For a GPU machine without a network, whose Python has this version.
GPU_PYTHON ?= 3.12
gpu-prepare: $(RUNNABLE)
	$(BIN)/python tests/gpu/check_needs.py $(GPU_PYTHON)

# These use what is installed, not .venv's pins: the first interpreter on PATH whose torch will do.
GPU_REPORT ?= build/gpu-check/report.md
gpu-check: CONDITION = torch.cuda.is_available()
gpu-rehearse: CONDITION = True
gpu-rehearse: FLAGS = --rehearse
gpu-check gpu-rehearse:
	@for python in $$(which -a $(PYTHON)); do \
		if $$python -c 'import torch; assert $(CONDITION)' 2>/dev/null; then \
			exec $$python tests/gpu/check.py --report $(GPU_REPORT) $(FLAGS) $(GPU_STEPS); \
		fi; \
	done; \
	echo "$@ needs a Python with torch, where $(CONDITION); name one with PYTHON=" >&2; exit 2

# The tests hold our declarations to NCCL's real header, and load its real library. It has a folder
# of its own, since in .venv it would overwrite the copy that a CUDA build of torch brings.
NCCL_VERSION := 2.32.7
NCCL_INSTALLED := build/nccl/nvidia_nccl_cu12-$(NCCL_VERSION).dist-info

test-all: nccl
nccl: configure
	@if [ -d $(BUILD_DIR)/csrc/cuda ] && [ ! -d $(NCCL_INSTALLED) ]; then \
		rm -rf build/nccl; \
		$(BIN)/pip install --quiet --no-deps --target build/nccl nvidia-nccl-cu12==$(NCCL_VERSION); \
	fi

# The executor and the kernels on the stand-in, under the host's sanitizers.
gpu-sanitized: $(SET_UP) $(DOCTEST)
	for sanitizer in thread address; do \
		$(CONFIGURE) -B build/gpu-$$sanitizer -DBUCKETLINE_SANITIZE=$$sanitizer \
			-DBUCKETLINE_PYTHON=OFF -DBUCKETLINE_CUDA=ON && \
		$(BIN)/cmake --build build/gpu-$$sanitizer -j $(JOBS) \
			--target executor_test kernel_test_on_stand_in && \
		setarch --addr-no-randomize build/gpu-$$sanitizer/tests/cuda/kernel_test_on_stand_in && \
		setarch --addr-no-randomize build/gpu-$$sanitizer/tests/cuda/executor_test || exit; \
	done
