#include "cpu/common/sum.h"

#include <memory>
#include <vector>

namespace fused_ops::cpu {
namespace {

constexpr int64_t kMostSums = 8192;  // For one task, so that they stay in cache.
// This limits a chain of additions, so that float64 keeps 12 digits.
constexpr int64_t kLongestChain = 8192;
constexpr int64_t kLongestFloatChain = 32;
constexpr int64_t kEnoughTasks = 64;
constexpr int64_t kFewTerms = 1024, kFewTiles = 16;

// A part of the loop with sums of its own.
struct Tile {
  Loop terms;   // Its result is a dense array.
  Loop finish;  // From that array to the real result.
  int64_t sums = 1;
};

Tile make_tile(const Loop& loop, int result) {
  Tile tile{loop, {{Buffer{nullptr, DType::kFloat64, sizeof(double)}, loop.operands[result]}, {}}};
  for (Axis& axis : tile.terms.axes) {
    if (axis.strides[result] == 0) continue;
    tile.finish.axes.push_back({axis.size, {tile.sums, axis.strides[result]}});
    axis.strides[result] = tile.sums;
    tile.sums *= axis.size;
  }
  if (tile.finish.axes.empty()) tile.finish.axes.push_back({1, {}});
  return tile;
}

// `loop` is one of about `pieces` equal parts of the whole.
void cut_into_tiles(const Loop& loop, int result, int64_t pieces, std::vector<Tile>& tiles) {
  int64_t sums = 1;
  size_t outermost_kept = 0;
  for (size_t d = 0; d < loop.axes.size(); ++d) {
    if (loop.axes[d].strides[result] == 0) continue;
    sums *= loop.axes[d].size;
    outermost_kept = d;
  }
  const int64_t elements = element_count(loop.axes), size = loop.axes[outermost_kept].size;
  // Cutting rows short slows reading down, so sums of many rows are split by rows instead. A small
  // input is in cache, and needs the tiles to occupy its threads.
  const bool is_small = pieces < kFewTiles && elements * pieces <= 2 * kFewTiles * kGrain;
  const int64_t shortest_row = is_small ? 256 : 1024, grain = is_small ? kGrain : 2 * kGrain;
  const bool cuts_well =
      outermost_kept > 0 || (size >= 2 * shortest_row && elements <= sums * kFewTerms);
  if (sums > kMostSums || (sums > 1 && elements > grain && cuts_well)) {
    const int64_t half = size > 4 * kLanes ? size / (2 * kLanes) * kLanes : size / 2;
    cut_into_tiles(slice(loop, outermost_kept, 0, half), result, 2 * pieces, tiles);
    cut_into_tiles(slice(loop, outermost_kept, half, size), result, 2 * pieces, tiles);
  } else {
    tiles.push_back(make_tile(loop, result));
  }
}

// Starts on a cache line, so that no vector access straddles two.
class Accumulators {
 public:
  static constexpr int kPerLine = 8;

  explicit Accumulators(int64_t count) : lines_(new Line[ceil_div(count, kPerLine)]) {}

  double* data() const { return reinterpret_cast<double*>(lines_.get()); }

 private:
  struct alignas(64) Line {
    double sums[kPerLine];
  };

  std::unique_ptr<Line[]> lines_;
};

// Adds a range of a tile's terms to `sums`. Where whole rows of float32 terms are added, a few rows
// at a time go into float32 first, which spares most of the conversions.
void add_range(const Tile& tile, int result, bool float_terms, int64_t begin, int64_t end,
               const AddTerms& add_terms, double* sums) {
  Loop part = tile.terms;
  const bool by_rows = part.axes.size() == 2 && part.axes[0].strides[result] == 1 &&
                       part.axes[1].strides[result] == 0 && tile.sums >= 4 * kLanes;
  if (!float_terms || !by_rows) {
    part.operands[result] = {reinterpret_cast<char*>(sums), DType::kFloat64, sizeof(double)};
    return add_terms(part, begin, end);
  }
  alignas(64) float recent[kMostSums];
  part.operands[result] = {reinterpret_cast<char*>(recent), DType::kFloat32, sizeof(float)};
  for (const int64_t count = tile.sums; begin < end; begin += kLongestFloatChain * count) {
    std::fill_n(recent, count, 0.f);
    add_terms(part, begin, std::min(begin + kLongestFloatChain * count, end));
    vectorised([&] {
      for (int64_t i = 0; i < count; ++i) sums[i] += recent[i];
    });
  }
}

// Adds `rows` arrays of `count` sums into the first.
void add_pairwise(double* sums, int64_t count, int64_t rows, int64_t pitch) {
  vectorised([=] {
    for (int64_t gap = 1; gap < rows; gap *= 2) {
      for (int64_t row = 0; row + gap < rows; row += 2 * gap) {
        double* const into = sums + row * pitch;
        for (int64_t i = 0; i < count; ++i) into[i] += into[gap * pitch + i];
      }
    }
  });
}

struct Scale {
  using R = double;
  double factor;

  Array<double, 1> operator()(double sum) const { return {sum * factor}; }
};

}  // namespace

void sum_in_tasks(const Loop& loop, int result, double scale, const AddTerms& add_terms) {
  std::vector<Tile> tiles;
  cut_into_tiles(loop, result, 1, tiles);
  const int64_t count = tiles.size(), elements = element_count(tiles[0].terms.axes);
  const int64_t splits = std::max(ceil_div(elements / tiles[0].sums, kLongestChain),
                                  std::min(kEnoughTasks / count, elements / (2 * kGrain)));

  const auto add_split = [&](const Tile& tile, int64_t split, double* sums) {
    std::fill_n(sums, tile.sums, 0.0);
    const int64_t total = element_count(tile.terms.axes);
    const int64_t length = round_up(ceil_div(total, splits), kLanes);
    add_range(tile, result, loop.operands[0].dtype != DType::kFloat64,
              std::min(split * length, total), std::min((split + 1) * length, total), add_terms,
              sums);
  };
  const auto finish = [&](Tile& tile, double* sums) {
    tile.finish.operands[0].data = reinterpret_cast<char*>(sums);
    map<1, 1>(tile.finish, Scale{scale});
  };

  // Whole cache lines, so that threads share none.
  const int64_t most_sums = std::ranges::max_element(tiles, {}, &Tile::sums)->sums;
  const int64_t pitch = round_up(most_sums, Accumulators::kPerLine);

  if (splits == 1) {
    return parallel_for(count, 1, [&](int64_t begin, int64_t end) {
      const Accumulators sums(pitch);
      for (Tile& tile : std::span(tiles).subspan(begin, end - begin)) {
        add_split(tile, 0, sums.data());
        finish(tile, sums.data());
      }
    });
  }

  const Accumulators accumulators(count * splits * pitch);
  double* const partials = accumulators.data();
  parallel_for(count * splits, ceil_div(kGrain * splits, elements),
               [&](int64_t begin, int64_t end) {
                 for (int64_t task = begin; task < end; ++task) {
                   add_split(tiles[task / splits], task % splits, &partials[task * pitch]);
                 }
               });
  parallel_for(count, ceil_div(kGrain, splits * pitch), [&](int64_t begin, int64_t end) {
    for (int64_t t = begin; t < end; ++t) {
      double* const sums = &partials[t * splits * pitch];
      add_pairwise(sums, tiles[t].sums, splits, pitch);
      finish(tiles[t], sums);
    }
  });
}

}  // namespace fused_ops::cpu
