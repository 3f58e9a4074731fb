#pragma once

#include "cpu/threads.h"

namespace flash::cpu {

// Prepares memory that is about to be written in full. A result is often fresh from the system, and
// faulting it in page by page can take longer than computing it. Mapping many pages in one call
// takes half that time, and huge pages a seventh. It is only advice, so failures are ignored.
void map_ahead(void* data, Index bytes, const Threads& threads);

}  // namespace flash::cpu
