// 2^(y - shift) as a GemmProblem, where y is a logit in base 2: a softmax before its division.
//
// bfloat16 has the range of float32, so the shift need not be the row's peak, which no tile knows.
// It is 0, unless the tile's own peak is far from that.
#pragma once

#include "api/losses.h"
#include "kernels/hopper/gemm.cuh"
#include "kernels/hopper/parts.cuh"

namespace fused_ops::hopper {

// Leaves room for a row's sum above, and for its small terms and its scale below.
constexpr float kFarthestPeak = 60;

// A row's part of one tile. The sum lacks the target's term, beside which it might vanish.
struct alignas(8) TileSum {
  float shift, others;
};

// What the epilogue leaves for each row.
struct TileSums {
  TileSum* sums;   // By row and tile.
  float* moments;  // Likewise, for an entropy: the sums of `others`' terms times their exponents.
  float* target_exponents;
  const int64_t* targets;
  int rows, classes, tiles;

  __device__ __forceinline__ TileSum* of(int row) const { return sums + int64_t{row} * tiles; }
  __device__ __forceinline__ float* moments_of(int row) const {
    return moments + int64_t{row} * tiles;
  }
};

template <class Tiling_, bool kHasMoments>
struct Numerators {
  using T = BFloat16;
  using Tiling = Tiling_;
  static constexpr int kTileWidth = Tiling::kBoxes * kBoxColumns;
  static constexpr bool kDepthIsRows = false;
  static constexpr int kBuffers = 2;

  DenseRows input;
  CUtensorMap weight, numerators;
  const uint16_t* bias;
  TileSums out;
  bool keeps_numerators;
  float base;  // With moments: turns a logit into base 2, and divides it by the temperature.

  static Numerators of(const FusedSoftmax& s, const TileSums& out, float base) {
    return {DenseRows::of(s.x, Tiling::kRows),
            make_tensor_map(s.weight, kBoxColumns),
            make_tensor_map(s.numerators, kFragmentRows),
            s.bias.data<uint16_t>(),
            out,
            bool(s.numerators),
            base};
  }

  __device__ void prefetch_maps() const { prefetch_map(input.map), prefetch_map(weight); }

  __device__ Box weight_box(int box, Corner corner, int depth) const {
    return {weight, corner.column + box * kBoxColumns, depth};
  }

  class Epilogue {
    using Accumulators = typename Tiling::Accumulators;
    using Boxes = Array<Fragment, Tiling::kBoxes>;  // Of 16 rows, two of which a thread has.
    static constexpr int kElements = 2 * kFragmentWords;

   public:
    static constexpr int kBytes = Outbox<T, kBuffers>::kBytes;

    __device__ Epilogue(const Numerators& problem, SharedAddress buffers, Barrier)
        : problem_(problem), outbox_(buffers) {}

    __device__ __forceinline__ void prepare(Corner corner) {
      const TileSums& out = problem_.out;
      const auto bias = [&](int column) -> uint32_t {
        constexpr uint32_t kMinusInfinity = 0xff80;  // What lies beyond the edge is no class.
        return column >= out.classes ? kMinusInfinity : problem_.bias ? problem_.bias[column] : 0;
      };
#pragma unroll
      for (int box = 0; box < Tiling::kBoxes; ++box) {
        bias_.fetch_each(box, corner.column + box * kBoxColumns, bias);
      }
      // The low word will do, since a row whose target is no class gets NaN or 0 in the end.
      targets_.fetch(corner.row,
                     [&](int row) { return row < out.rows ? int(out.targets[row]) : -1; });
    }

    __device__ __forceinline__ void finish(Corner corner, Accumulators& accumulators) {
      const float base = kHasMoments ? problem_.base : float(math::kLog2E);
      bias_.apply(accumulators,
                  [&](float sum, float bias) { return fmaf(sum, base, bias * base); });
      const bool has_targets = __any_sync(~0u, uint32_t(targets_.own - corner.column) < kTileWidth);
#pragma unroll
      for (int block = 0; block < Tiling::kRowBlocks; ++block) {
        const Corner own{corner.row + block * kMmaRows, corner.column};
        Array<TileSum, 2> sums{{{shift(accumulators[block], 0)}, {shift(accumulators[block], 1)}}};
        if (has_targets) take_targets(own, block, accumulators[block]);
        exponentiate(own, accumulators[block], sums);
      }
    }

   private:
    // A whole number, so that changing it later rounds nothing.
    static __device__ __forceinline__ float shift(const Boxes& exponents, int half) {
      float peak = math::kLowestPeak<float>;
#pragma unroll
      for (int i = 0; i < Tiling::kBoxes * kElements; ++i) {
        if (half_of(i) == half) peak = fmaxf(peak, exponents[i / kElements][i % kElements]);
      }
      peak = across_row(peak, [](float a, float b) { return fmaxf(a, b); });
      return fabsf(peak) <= kFarthestPeak ? 0 : ceilf(peak);
    }

    __device__ __forceinline__ void take_targets(Corner corner, int block, Boxes& exponents) const {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int offset = targets_.at(block, half) - corner.column - 2 * (lane() % 4);
        float taken = 0;
#pragma unroll
        for (int i = 0; i < Tiling::kBoxes * kElements; ++i) {
          float& exponent = exponents[i / kElements][i % kElements];
          const bool is_target = half_of(i) == half && offset == i / 4 * 8 + i % 2;
          taken = is_target ? exponent : taken;
          exponent = is_target ? -INFINITY : exponent;
        }
        if (uint32_t(offset) < kTileWidth && offset % 8 < 2) {
          problem_.out.target_exponents[corner.row + row_of(half)] = taken;
        }
      }
    }

    __device__ __forceinline__ void exponentiate(Corner corner, Boxes& values,
                                                 Array<TileSum, 2>& sums) {
      Array<float, 2> moments{};
#pragma unroll
      for (int box = 0; box < Tiling::kBoxes; ++box) {
#pragma unroll
        for (int i = 0; i < kElements; ++i) {
          TileSum& sum = sums[half_of(i)];
          const float exponent = values[box][i] - sum.shift;
          sum.others += values[box][i] = math::exp2_nonpositive(exponent);
          if constexpr (kHasMoments) {  // An exponent of -inf must add 0.
            moments[half_of(i)] += values[box][i] * fmaxf(exponent, math::kLowestPeak<float>);
          }
        }
        if (problem_.keeps_numerators) {
          outbox_.send({problem_.numerators, corner.row, corner.column + box * kBoxColumns},
                       [&](int i) { return values[box][i]; });
        }
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        TileSum& sum = sums[half];
        sum.others = row_sum(sum.others);
        if constexpr (kHasMoments) moments[half] = row_sum(moments[half]);
        const TileSums& out = problem_.out;
        const int row = corner.row + row_of(half), tile = corner.column / kTileWidth;
        if (lane() % 4 == 0 && row < out.rows) {
          out.of(row)[tile] = sum;
          if constexpr (kHasMoments) out.moments_of(row)[tile] = moments[half];
        }
      }
    }

    const Numerators& problem_;
    Outbox<T, kBuffers> outbox_;
    ColumnVector<T, Tiling> bias_;
    RowVector<int, Tiling> targets_;
  };
};

}  // namespace fused_ops::hopper
