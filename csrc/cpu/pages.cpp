#include "cpu/pages.h"

#include "core/system.h"

namespace flash::cpu {

void map_ahead(void* data, Index bytes, const Threads& threads) {
  // Beyond the upper bound, pages would leave the cache between being zeroed and being written.
  constexpr Index kLeast = 256 << 10, kHugePage = 2 << 20, kMost = 16 << 20;
  if (bytes < kLeast) return;
  const auto inside = [start = reinterpret_cast<Index>(data), bytes](Index unit) {
    return Range{round_up(start, unit), (start + bytes) / unit * unit};
  };
  const Index page = os::page_bytes();
  const Range pages = inside(page);
  if (os::is_mapped(pages.end - page)) return;
  os::prefer_huge_pages(inside(kHugePage));
  if (bytes > kMost) return;
  const int workers = std::min<Index>(threads.count, bytes / kLeast);
  const Index share = round_up(ceil_div(pages.size(), workers), page);
  threads.run(workers,
              [&](int w) { os::map_for_writing(pages.piece(pages.begin + w * share, share)); });
}

}  // namespace flash::cpu
