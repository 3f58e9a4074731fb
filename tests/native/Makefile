# Runs kernel_check.cpp under sanitizers, and on emulated processors. Call it from the top folder.

SOURCES := tests/native/kernel_check.cpp $(shell find csrc/core csrc/cpu -name '*.cpp')
FLAGS := -std=c++20 -ffp-contract=fast -Wall -Wextra -Wno-psabi -Werror -DFLASH_POISON_SCRATCH -Icsrc -Itests -MMD -pthread

sanitized_CXX := $(CXX) -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all \
	'-DFLASH_AMX_MODEL="native/amx_model.h"'
aarch64_CXX := aarch64-linux-gnu-g++ -O2
x86_64_CXX := $(CXX) -O2

.PHONY: all sanitized neon old-x86
all: sanitized $(if $(filter x86_64,$(shell uname -m)),neon old-x86)

sanitized: build/sanitized/check
	$< 200

neon: build/aarch64/check
	qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu max $< 64 neon_bf16
	qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu cortex-a72 $< 8 neon

# An instruction that leaked from a wider set's file would stop these.
old-x86: build/x86_64/check
	qemu-x86_64 -cpu Nehalem $< 32 baseline
	qemu-x86_64 -cpu max,-avx512f $< 32 avx2

define variant
build/$(1)/%.o: %.cpp
	@mkdir -p $$(@D)
	@$$($(1)_CXX) $(FLAGS) -c $$< -o $$@
build/$(1)/check: $(SOURCES:%.cpp=build/$(1)/%.o)
	@$$($(1)_CXX) -pthread $$^ -o $$@
-include $(SOURCES:%.cpp=build/$(1)/%.d)
endef
$(foreach name,sanitized aarch64 x86_64,$(eval $(call variant,$(name))))
