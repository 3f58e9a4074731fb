#include "core/tiles.h"

#include <cstring>

#include "core/pack.h"

namespace flash {
namespace {

// The bit patterns that make a mask element clear (adds zero, of either sign) or hidden.
template <class Bits>
struct Patterns {
  Bits clear, clear_bits, hidden;
};

// Gathers the bits in which elements differ from the patterns. `Word` is Bits or a vector of them.
template <class Bits, class Word = Bits>
struct Differences {
  Word from_clear{}, from_hidden{};

  void add(Word word, Patterns<Bits> patterns) {
    from_clear |= (word ^ patterns.clear) & patterns.clear_bits;
    from_hidden |= word ^ patterns.hidden;
  }
  Cover cover() const {
    return is_zero(from_hidden)  ? Cover::kHidden
           : is_zero(from_clear) ? Cover::kClear
                                 : Cover::kPartial;
  }
  static bool is_zero(Word word) {
    const Word zero{};
    return std::memcmp(&word, &zero, sizeof word) == 0;
  }
};

template <class Bits>
Cover cover_of(const Matrix& rows, Range across, Patterns<Bits> patterns) {
  if (across.size() < kCell || rows.col_stride != 1) {
    Differences<Bits> seen;
    for (Index i = 0; i < rows.rows; ++i) {
      for (Index j = across.begin; j < across.end; ++j)
        seen.add(rows.row<Bits>(i)[j * rows.col_stride], patterns);
    }
    return seen.cover();
  }
  using Word = Pack<Bits, kCell / sizeof(Bits)>;
  Differences<Bits, Word> seen;
  for (Index i = 0; i < rows.rows; ++i) {
    Word words[sizeof(Bits)];
    std::memcpy(words, rows.row<Bits>(i) + across.begin, sizeof words);
    for (const Word word : words) seen.add(word, patterns);
  }
  return seen.cover();
}

// A few rows at a time, so that memory is read in order, and a dense bias is settled by its first.
template <class Bits>
void scan_rows(const Matrix& rows, Patterns<Bits> patterns, Cover* cells) {
  for (Index i = 0; i < rows.rows;) {
    const Matrix some = rows.block(Range{0, rows.rows}.piece(i, i == 0 ? 1 : 5));
    for (Index j = 0; j < rows.cols; j += kCell) {
      Cover& cell = cells[j / kCell];
      if (i > 0 && cell == Cover::kPartial) continue;
      const Cover cover = cover_of(some, Range{0, rows.cols}.piece(j, kCell), patterns);
      cell = i == 0 || cover == cell ? cover : Cover::kPartial;
    }
    i += some.rows;
  }
}

template <class Bits>
constexpr Patterns<Bits> additive(Bits minus_infinity) {
  return {0, static_cast<Bits>(static_cast<Bits>(-1) >> 1), minus_infinity};
}

void scan_cells(const Matrix& rows, Cover* cells) {
  switch (rows.dtype) {
    case DType::kFloat64:
      return scan_rows(rows, additive<std::uint64_t>(0xFFF0000000000000), cells);
    case DType::kFloat32:
      return scan_rows(rows, additive<std::uint32_t>(0xFF800000), cells);
    case DType::kFloat16:
      return scan_rows(rows, additive<std::uint16_t>(0xFC00), cells);
    case DType::kBFloat16:
      return scan_rows(rows, additive<std::uint16_t>(0xFF80), cells);
    case DType::kKeep:
      return scan_rows(rows, Patterns<std::uint8_t>{1, 0xFF, 0}, cells);
    default:
      return scan_rows(rows, Patterns<std::uint8_t>{0, 0xFF, 1}, cells);
  }
}

}  // namespace

MaskSummary::MaskSummary(const Operand& mask, const Band& band, const Operand* map)
    : mask_(&mask), map_(map) {
  if (!mask) return;
  const Matrix& layout = mask.layout();
  rows_ = layout.row_stride ? layout.rows : 1;
  cols_ = layout.col_stride ? layout.cols : 1;
  if (rows_ > 1 && cols_ > 1 && !map) band_ = band;
  cell_rows_ = ceil_div(rows_, kCell);
  cell_cols_ = ceil_div(cols_, kCell);
  cells_.resize(mask.slices() * cell_rows_ * cell_cols_, Cover::kHidden);
  visible_.resize(parts());
}

void MaskSummary::scan(Index part) {
  const Range down = Range{0, rows_}.piece(part % cell_rows_ * kCell, kCell);
  const Range seen = band_.seen_by_any(down).clipped({0, cols_});
  if (seen.empty()) return;
  const Range across{seen.begin / kCell * kCell, std::min(round_up(seen.end, kCell), cols_)};
  const Matrix rows = mask_->slice(part / cell_rows_).block(down, across);
  Cover* cells = cells_.data() + part * cell_cols_;
  scan_cells(rows, cells + across.begin / kCell);
  Range& visible = visible_[part];
  for (Index j = across.begin; j < across.end; j += kCell) {
    if (cells[j / kCell] != Cover::kHidden)
      visible = visible.hull({j, cols_ > 1 ? j + kCell : Band::kUnbounded});
  }
}

MaskSummary::Slice MaskSummary::slice(Index head) const {
  const Index first = mask_->slice_of(head) * cell_rows_;
  return {cells_.data() + first * cell_cols_, visible_.data() + first, rows_ > 1 ? cell_cols_ : 0,
          cols_ > 1 ? 1 : 0, map_ ? map_->at(head) : Matrix{}};
}

Range MaskSummary::Slice::visible_among(Index query, Range keys) const {
  if (!map) return visible[row_step ? query / kCell : 0];
  Range found;
  for (Index j = keys.begin / kMaskBlock * kMaskBlock; j < keys.end; j += kMaskBlock) {
    const Index row = block_at(query, j) * kMaskBlock + query % kMaskBlock;
    found = found.hull(visible[row / kCell].shifted(j));
  }
  return found;
}

Range TileClassifier::visible_keys(Range queries, Range keys) const {
  Range visible = keys;
  for (const auto& mask : masks_) {
    if (!mask.cells) continue;
    Range some;
    for (Index i = queries.begin; i < queries.end; i += kCell)
      some = some.hull(mask.visible_among(i, keys));
    visible = visible.clipped(some);
  }
  return visible.empty() ? Range{keys.begin, keys.begin} : visible;
}

Range TileClassifier::without_ends_left_out(Range panel) const {
  if (left_out_ == 0) return panel;
  Range kept;
  for (Index i = panel.begin; i < panel.end; i += kCell) {
    if (!(left_out_ >> (i - first_query_) / kCell & 1)) kept = kept.hull(panel.piece(i, kCell));
  }
  return kept;
}

// The tile of a strip spans from its first visible cell to its last.
Tile TileClassifier::classify_strip(Range panel, Range strip) const {
  Tile tile{{}, strip, {}};
  for (Index i = panel.begin; i < panel.end; i += kCell) {
    const Range queries = panel.piece(i, kCell);
    bool visible = !band_.seen_by_any(queries).clipped(strip).empty();
    for (const auto& mask : masks_) visible &= mask.at(i, strip.begin) != Cover::kHidden;
    if (visible) tile.queries = tile.queries.hull(queries);
  }
  for (int m = 0; m < kMasks; ++m) {
    for (Index i = tile.queries.begin; masks_[m].cells && i < tile.queries.end; i += kCell) {
      if (masks_[m].at(i, strip.begin) != Cover::kClear) tile.masked[m] = strip;
    }
  }
  return tile;
}

std::span<Tile> TileClassifier::cover(Range queries, Range keys, Tile* room) const {
  const bool unmasked = std::ranges::none_of(masks_, &MaskSummary::Slice::cells);
  Tile* end = room;
  for (Index i = queries.begin; i < queries.end; i += kPanel) {
    const Range panel = without_ends_left_out(queries.piece(i, kPanel));
    if (panel.empty() || band_.seen_by_any(panel).clipped(keys).empty()) continue;
    if (unmasked && band_.seen_by_all(panel).clipped(keys) == keys) {
      *end++ = {panel, keys, {}};
      continue;
    }
    const Range visible = visible_keys(panel, keys);
    for (Index j = visible.begin; j < visible.end; j += kCell) {
      const Tile strip = classify_strip(panel, keys.piece(j, kCell));
      if (strip.queries.empty()) continue;
      if (end == room || end[-1].queries != strip.queries || end[-1].keys.end != j) {
        *end++ = strip;
        continue;
      }
      Tile& last = end[-1];
      last.keys.end = strip.keys.end;
      for (int m = 0; m < kMasks; ++m) last.masked[m] = last.masked[m].hull(strip.masked[m]);
    }
  }
  return {room, end};
}

}  // namespace flash
