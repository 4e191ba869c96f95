// Walks a layout as pieces of lines along one axis.
#pragma once

#include <algorithm>
#include <cstdlib>

#include "repack/layout.h"
#include "threads/pool.h"

namespace dlhub::repacking {

// Calls `copy_piece(dst, src, steps)` for pieces of the axis `along`, at every position of the
// other axes from `first_axis` up. The axes below `first_axis` are left to `copy_piece`.
template <class CopyPiece>
void for_each_piece(const Layout& layout, int first_axis, int along, int threads,
                    const CopyPiece& copy_piece) {
  constexpr int64_t kCachedBytes = 4 << 10, kStreamedBytes = 256 << 10;
  const Axis line = layout.axes[along];

  // Axes that interleave with the line, such as channels, loop inside a piece while it is cached.
  const auto interleaves = [&](const Axis& axis) {
    if (axis.dst < line.dst) return true;
    return layout.item <= kRunBytes && axis.src != 0 && std::abs(axis.src) < std::abs(line.src);
  };
  Axes loops;
  for (int i = first_axis; i < layout.axes.rank(); ++i) {
    if (i != along && interleaves(layout.axes[i])) loops.push(layout.axes[i]);
  }
  const int piece_loop = loops.rank();
  const int64_t piece_bytes = piece_loop > 0 ? kCachedBytes : kStreamedBytes;
  const int64_t stride = std::max(line.dst, std::abs(line.src));
  const int64_t multiple = layout.item < 64 ? 64 : 1;  // Pieces of small items fill whole vectors.
  const int64_t steps = std::min(line.size, divide_up(piece_bytes, stride * multiple) * multiple);
  loops.push({divide_up(line.size, steps), steps * line.dst, steps * line.src});
  for (int i = first_axis; i < layout.axes.rank(); ++i) {
    if (i != along && !interleaves(layout.axes[i])) loops.push(layout.axes[i]);
  }

  share(loops.count(), threads, [&](int64_t first, int64_t last, int) {
    for (Cursor at(loops, first); first < last; ++first, at.advance()) {
      const int64_t left = line.size - at.index[piece_loop] * steps;
      copy_piece(layout.dst + at.dst, layout.src + at.src, std::min(steps, left));
    }
  });
}

}  // namespace dlhub::repacking
