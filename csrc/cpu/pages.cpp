#include "cpu/pages.h"

#include <sys/mman.h>
#include <unistd.h>

namespace flash::cpu {

#if defined(MADV_HUGEPAGE) && defined(MADV_POPULATE_WRITE)

void map_ahead(void* data, Index bytes, const Threads& threads) {
  // Beyond the upper bound, pages would leave the cache between being zeroed and being written.
  constexpr Index kLeast = 256 << 10, kHugePage = 2 << 20, kMost = 16 << 20;
  if (bytes < kLeast) return;
  const auto inside = [start = reinterpret_cast<Index>(data), bytes](Index unit) {
    return Range{round_up(start, unit), (start + bytes) / unit * unit};
  };
  const auto advise = [](Range range, int advice) {
    if (!range.empty()) madvise(reinterpret_cast<void*>(range.begin), range.size(), advice);
  };
  const Index page = getpagesize();
  const Range pages = inside(page);
  unsigned char is_mapped = 1;
  mincore(reinterpret_cast<void*>(pages.end - page), page, &is_mapped);
  if (is_mapped & 1) return;
  advise(inside(kHugePage), MADV_HUGEPAGE);
  if (bytes > kMost) return;
  const int workers = std::min<Index>(threads.count, bytes / kLeast);
  const Index share = round_up(ceil_div(pages.size(), workers), page);
  threads.run(workers, [&](int w) {
    advise(pages.piece(pages.begin + w * share, share), MADV_POPULATE_WRITE);
  });
}

#else

void map_ahead(void*, Index, const Threads&) {}

#endif

}  // namespace flash::cpu
