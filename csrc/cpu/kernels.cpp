#include "cpu/kernels.h"

#if defined(__x86_64__) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include <stdexcept>

namespace flash::cpu {

extern const Kernels kAmx, kAvx512Bf16, kAvx512, kAvx2, kNeon, kBaseline;

namespace {

struct Isa {
  const char* name;
  const Kernels* kernels;
};

// Whether Linux grants AMX's registers to this process, as it does to torch's own kernels.
[[maybe_unused]] bool claim_tiles() {
#if defined(FLASH_AMX_MODEL)
  return true;
#elif defined(__x86_64__) && defined(__linux__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

const std::vector<Isa>& isas() {
  static const std::vector<Isa> supported = [] {
    std::vector<Isa> found;
#if defined(__x86_64__)
    __builtin_cpu_init();
    // Every processor with AVX2 and FMA has F16C, which older compilers cannot ask for.
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
      // Pairs were measured to be faster on AMD's cores, and elsewhere are only a choice.
      const bool pairs = __builtin_cpu_supports("avx512bf16");
      if (pairs && claim_tiles()) found.push_back({"amx", &kAmx});
      if (pairs && is_amd()) found.push_back({"avx512_bf16", &kAvx512Bf16});
      found.push_back({"avx512", &kAvx512});
      if (pairs && !is_amd()) found.push_back({"avx512_bf16", &kAvx512Bf16});
    }
    if (avx2) found.push_back({"avx2", &kAvx2});
#elif defined(__aarch64__)
    found.push_back({"neon", &kNeon});
#endif
    found.push_back({"baseline", &kBaseline});
    return found;
  }();
  return supported;
}

std::atomic<std::size_t> selected{0};

}  // namespace

std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
  for (const Isa& isa : isas()) names.push_back(isa.name);
  return names;
}

void select_isa(const std::string& name) {
  std::string choices;
  for (std::size_t i = 0; i < isas().size(); ++i) {
    if (isas()[i].name == name) return selected.store(i);
    choices += (i ? ", " : "") + std::string(isas()[i].name);
  }
  throw std::invalid_argument("instruction set '" + name +
                              "' is not one that this processor runs: " + choices);
}

std::string selected_isa() { return isas()[selected].name; }

const Kernels& kernels() { return *isas()[selected].kernels; }

bool is_amd() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

Counters& counters() {
  static Counters totals;
  return totals;
}

}  // namespace flash::cpu
