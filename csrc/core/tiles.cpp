#include "core/tiles.h"

namespace flash {
namespace {

// The bit patterns that make a mask element clear (adds zero, of either sign) or hidden.
template <class Bits>
struct Patterns {
  Bits clear, clear_bits, hidden;
};

template <class Bits>
Cover cover_of(const Matrix& cell, Patterns<Bits> patterns) {
  Bits not_clear = 0, not_hidden = 0;
  const auto visit = [&](Index cols, Index stride) {
    for (Index i = 0; i < cell.rows; ++i) {
      const Bits* row = cell.row<Bits>(i);
      for (Index j = 0; j < cols; ++j) {
        not_clear |= row[j * stride] ^ patterns.clear;
        not_hidden |= row[j * stride] ^ patterns.hidden;
      }
    }
  };
  if (cell.cols == kCell && cell.col_stride == 1) {
    visit(kCell, 1);  // constant bounds vectorise
  } else {
    visit(cell.cols, cell.col_stride);
  }
  if (!not_hidden) return Cover::kHidden;
  return not_clear & patterns.clear_bits ? Cover::kPartial : Cover::kClear;
}

// Row by row, so that memory is read in order, and a dense bias is settled by its first row.
template <class Bits>
void scan_rows(const Matrix& rows, Patterns<Bits> patterns, Cover* cells) {
  const Range cols{0, rows.cols};
  for (Index i = 0; i < rows.rows;) {
    const Range some = Range{0, rows.rows}.piece(i, i == 0 ? 1 : 5);
    for (Index j = 0; j < rows.cols; j += kCell) {
      Cover& cell = cells[j / kCell];
      if (i > 0 && cell == Cover::kPartial) continue;
      const Cover cover = cover_of(rows.block(some, cols.piece(j, kCell)), patterns);
      cell = i == 0 || cover == cell ? cover : Cover::kPartial;
    }
    i = some.end;
  }
}

template <class Bits>
constexpr Patterns<Bits> additive(Bits minus_infinity) {
  return {0, static_cast<Bits>(static_cast<Bits>(-1) >> 1), minus_infinity};
}

}  // namespace

MaskSummary::MaskSummary(const Operand& mask, const Band& band) : mask_(&mask) {
  if (!mask) return;
  const Matrix& layout = mask.layout();
  rows_ = layout.row_stride ? layout.rows : 1;
  cols_ = layout.col_stride ? layout.cols : 1;
  if (rows_ > 1 && cols_ > 1) band_ = band;
  cell_rows_ = ceil_div(rows_, kCell);
  cell_cols_ = ceil_div(cols_, kCell);
  cells_.resize(mask.slices() * cell_rows_ * cell_cols_, Cover::kHidden);
}

void MaskSummary::scan(Index part) {
  const Range down = Range{0, rows_}.piece(part % cell_rows_ * kCell, kCell);
  const Range seen = band_.seen_by_any(down).clipped({0, cols_});
  if (seen.empty()) return;
  const Range across{seen.begin / kCell * kCell, std::min(round_up(seen.end, kCell), cols_)};
  const Matrix rows = mask_->slice(part / cell_rows_).block(down, across);
  Cover* cells = cells_.data() + part * cell_cols_ + across.begin / kCell;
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

MaskSummary::Slice MaskSummary::slice(Index head) const {
  if (cells_.empty()) return {};
  return {cells_.data() + mask_->slice_of(head) * cell_rows_ * cell_cols_,
          rows_ > 1 ? cell_cols_ : 0, cols_ > 1 ? 1 : 0};
}

TileClassifier::TileClassifier(const Band& band, const MaskSummaries& masks, Index head)
    : band_(band) {
  for (int m = 0; m < kMasks; ++m) masks_[m] = masks[m].slice(head);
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
    const Range panel = queries.piece(i, kPanel);
    if (band_.seen_by_any(panel).clipped(keys).empty()) continue;
    if (unmasked && band_.seen_by_all(panel).clipped(keys) == keys) {
      *end++ = {panel, keys, {}};
      continue;
    }
    for (Index j = keys.begin; j < keys.end; j += kCell) {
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
