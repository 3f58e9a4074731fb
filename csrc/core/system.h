// All that the kernels and the Vulkan runtime ask of the operating system.
#pragma once

#include <string>

#include "core/matrix.h"

namespace flash::os {

// These two return null if the library or the function is missing.
void* find_in_torch_python(const char* function);
void* find_in_vulkan_loader(const char* function);
// The files that the second one tries.
std::string vulkan_loader_names();

Index process_id();
void call_in_forked_children(void (*function)());

// Of one core, or 0 if that is not known.
Index second_level_cache_bytes();
// Whether this process may use AMX's registers, on a processor that has them.
bool claim_amx();
bool has_arm_bfloat16();
bool has_apple_cores();

// The next three take addresses of whole pages. A system that takes no advice calls all mapped.
Index page_bytes();
bool is_mapped(Index page);
void prefer_huge_pages(Range addresses);
void map_for_writing(Range addresses);

}  // namespace flash::os
