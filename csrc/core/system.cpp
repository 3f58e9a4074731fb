#include "core/system.h"

#include <vector>

#if defined(_WIN32)
#define NOMINMAX
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
#else
#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>
#endif

#if defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#endif

namespace flash::os {

// ---- Libraries and processes

#if defined(_WIN32)

namespace {

constexpr const char* kVulkanLoaders[] = {"vulkan-1.dll"};

void* open_library(const char* file) {
  return LoadLibraryExA(file, nullptr, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
}
void* find_in(void* library, const char* function) {
  if (!library) return nullptr;
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), function));
}

}  // namespace

void* find_in_torch_python(const char* function) {
  return find_in(GetModuleHandleA("torch_python.dll"), function);
}

Index process_id() { return GetCurrentProcessId(); }
void call_in_forked_children(void (*)()) {}

#else

namespace {

#if defined(__APPLE__)
constexpr const char* kTorchPython = "@rpath/libtorch_python.dylib";
// The Vulkan SDK's loader, Homebrew's, and MoltenVK without one.
constexpr const char* kVulkanLoaders[] = {"libvulkan.1.dylib", "/usr/local/lib/libvulkan.1.dylib",
                                          "/opt/homebrew/lib/libvulkan.1.dylib",
                                          "/opt/homebrew/lib/libMoltenVK.dylib"};
#else
constexpr const char* kTorchPython = "libtorch_python.so";
constexpr const char* kVulkanLoaders[] = {"libvulkan.so.1"};
#endif

void* open_library(const char* file) { return dlopen(file, RTLD_NOW | RTLD_LOCAL); }
void* find_in(void* library, const char* function) {
  return library ? dlsym(library, function) : nullptr;
}

}  // namespace

void* find_in_torch_python(const char* function) {
  return find_in(dlopen(kTorchPython, RTLD_LAZY | RTLD_NOLOAD), function);
}

Index process_id() { return getpid(); }
void call_in_forked_children(void (*function)()) { pthread_atfork(nullptr, nullptr, function); }

#endif

void* find_in_vulkan_loader(const char* function) {
  for (const char* file : kVulkanLoaders) {
    if (void* found = find_in(open_library(file), function)) return found;
  }
  return nullptr;
}

std::string vulkan_loader_names() {
  std::string names;
  for (const char* file : kVulkanLoaders) names.append(names.empty() ? "" : " or ").append(file);
  return names;
}

// ---- The processor

#if defined(_WIN32)

Index second_level_cache_bytes() {
  DWORD bytes = 0;
  GetLogicalProcessorInformation(nullptr, &bytes);
  std::vector<SYSTEM_LOGICAL_PROCESSOR_INFORMATION> parts(bytes / sizeof parts[0]);
  if (!GetLogicalProcessorInformation(parts.data(), &bytes)) return 0;
  for (const auto& part : parts) {
    if (part.Relationship == RelationCache && part.Cache.Level == 2) return part.Cache.Size;
  }
  return 0;
}

// Windows needs no request. Under Wine, which makes none of Linux, the feature is left out here.
bool claim_amx() {
  constexpr DWORD64 kTileData = DWORD64{1} << 18;
  using Features = DWORD64 WINAPI();
  void* enabled = find_in(GetModuleHandleA("kernel32.dll"), "GetEnabledXStateFeatures");
  return enabled && reinterpret_cast<Features*>(enabled)() & kTileData;
}
bool has_arm_bfloat16() { return false; }
bool has_apple_cores() { return false; }

#elif defined(__APPLE__)

namespace {

Index kernel_value(const char* name) {
  Index value = 0;  // of which a shorter answer fills the low bytes
  std::size_t bytes = sizeof value;
  return sysctlbyname(name, &value, &bytes, nullptr, 0) == 0 ? value : 0;
}

}  // namespace

Index second_level_cache_bytes() {
  return kernel_value("hw.perflevel0.l2cachesize") /
         std::max<Index>(kernel_value("hw.perflevel0.cpusperl2"), 1);
}
bool claim_amx() { return false; }
bool has_arm_bfloat16() { return kernel_value("hw.optional.arm.FEAT_BF16"); }
bool has_apple_cores() { return kernel_value("hw.optional.arm64"); }

#else

Index second_level_cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  return std::max<Index>(sysconf(_SC_LEVEL2_CACHE_SIZE), 0);
#else
  return 0;
#endif
}

#if defined(__aarch64__)
bool claim_amx() { return false; }
bool has_arm_bfloat16() { return getauxval(AT_HWCAP2) >> 14 & 1; }
// Linux runs on them too, as it does for a container on a Mac.
bool has_apple_cores() {
  constexpr std::uint64_t kApple = 0x61;
  std::uint64_t identity = 0;
  if (getauxval(AT_HWCAP) & HWCAP_CPUID) asm volatile("mrs %0, midr_el1" : "=r"(identity));
  return (identity >> 24 & 0xFF) == kApple;
}
#else
bool claim_amx() {
#ifdef SYS_arch_prctl
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}
bool has_arm_bfloat16() { return false; }
bool has_apple_cores() { return false; }
#endif

#endif

// ---- Pages

#if defined(MADV_HUGEPAGE) && defined(MADV_POPULATE_WRITE)

namespace {

void advise(Range addresses, int advice) {
  if (addresses.empty()) return;
  madvise(reinterpret_cast<void*>(addresses.begin), addresses.size(), advice);
}

}  // namespace

Index page_bytes() { return getpagesize(); }
bool is_mapped(Index page) {
  unsigned char answer = 1;
  mincore(reinterpret_cast<void*>(page), page_bytes(), &answer);
  return answer & 1;
}
void prefer_huge_pages(Range addresses) { advise(addresses, MADV_HUGEPAGE); }
void map_for_writing(Range addresses) { advise(addresses, MADV_POPULATE_WRITE); }

#else

Index page_bytes() { return 4096; }
bool is_mapped(Index) { return true; }
void prefer_huge_pages(Range) {}
void map_for_writing(Range) {}

#endif

}  // namespace flash::os
