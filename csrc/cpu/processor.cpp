#include "cpu/processor.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include <stdexcept>

#include "core/system.h"

namespace flash::cpu {

extern const Kernels kAvx512, kAvx2, kNeon, kBaseline;
extern const AttentionKernels kAmx, kAvx512Bf16, kNeonBf16;

namespace {

#if defined(__x86_64__)

// The processor is asked directly, because not every toolchain starts `__builtin_cpu_supports`.
struct Leaf {
  explicit Leaf(unsigned number, unsigned part = 0) {
    __get_cpuid_count(number, part, &eax, &ebx, &ecx, &edx);
  }
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

bool has_all(unsigned word, unsigned bits) { return (word & bits) == bits; }

// Those that the operating system keeps for each thread.
unsigned saved_registers() {
  unsigned low = 0, high = 0;
  if (Leaf(1).ecx & bit_OSXSAVE) asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

bool has_amx() {
#ifdef FLASH_AMX_MODEL
  return true;
#else
  constexpr unsigned kBfloat16Tiles = 1 << 22 | 1 << 24, kTileRegisters = 3 << 17;
  return has_all(Leaf(7).edx, kBfloat16Tiles) && has_all(saved_registers(), kTileRegisters) &&
         os::claim_amx();
#endif
}

bool is_zen_3_or_4() {
  const unsigned version = Leaf(1).eax, family = (version >> 8 & 0xF) + (version >> 20 & 0xFF);
  return is_amd() && family == 0x19;
}

std::vector<InstructionSet> vector_sets() {
  constexpr unsigned kAvxRegisters = 0x06, kAvx512Registers = 0xE0;
  constexpr unsigned kAvx512Parts = bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL;
  if (!has_all(saved_registers(), kAvxRegisters) || !has_all(Leaf(1).ecx, bit_FMA | bit_F16C) ||
      !has_all(Leaf(7).ebx, bit_AVX2))
    return {};
  const InstructionSet avx2{"avx2", &kAvx2}, avx512{"avx512", &kAvx512};
  if (!has_all(saved_registers(), kAvx512Registers) || !has_all(Leaf(7).ebx, kAvx512Parts))
    return {avx2};
  if (!has_all(Leaf(7, 1).eax, bit_AVX512BF16)) return {avx512, avx2};
  // Pairs were measured to be faster on AMD's cores, and elsewhere are only a choice.
  const InstructionSet pairs{"avx512_bf16", &kAvx512, &kAvx512Bf16};
  std::vector sets = is_amd() ? std::vector{pairs, avx512, avx2} : std::vector{avx512, pairs, avx2};
  if (has_amx()) sets.insert(sets.begin(), {"amx", &kAvx512, &kAmx});
  return sets;
}

#elif defined(__aarch64__)

std::vector<InstructionSet> vector_sets() {
  const InstructionSet neon{"neon", &kNeon}, pairs{"neon_bf16", &kNeon, &kNeonBf16};
  if (!os::has_arm_bfloat16()) return {neon};
  // Apple's cores are reported to run these instructions no faster than float32's.
  return os::has_apple_cores() ? std::vector{neon, pairs} : std::vector{pairs, neon};
}

#else

std::vector<InstructionSet> vector_sets() { return {}; }

#endif

const std::vector<InstructionSet>& all_sets() {
  static const std::vector<InstructionSet> supported = [] {
    std::vector<InstructionSet> found = vector_sets();
    found.push_back({"baseline", &kBaseline});
    return found;
  }();
  return supported;
}

std::atomic<std::size_t> selected{0};

}  // namespace

#if defined(__x86_64__)
bool prefers_small_tiles = is_zen_3_or_4();
#else
bool prefers_small_tiles = false;
#endif

std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
  for (const InstructionSet& set : all_sets()) names.push_back(set.name);
  return names;
}

void select_isa(const std::string& name) {
  std::string choices;
  for (std::size_t i = 0; i < all_sets().size(); ++i) {
    if (all_sets()[i].name == name) return selected.store(i);
    choices += (i ? ", " : "") + std::string(all_sets()[i].name);
  }
  throw std::invalid_argument("instruction set '" + name +
                              "' is not one that this processor runs: " + choices);
}

const InstructionSet& selected_isa() { return all_sets()[selected]; }

bool is_amd() {
#if defined(__x86_64__)
  return Leaf(0).ebx == signature_AMD_ebx;
#else
  return false;
#endif
}

}  // namespace flash::cpu
