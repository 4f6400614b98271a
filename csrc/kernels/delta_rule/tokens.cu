// The delta rule token by token: for decoding, and for all that the tensor cores do not take.
// Each lane has one line of a state, and each warp a part of those lines' elements.
#include "api/delta_rule.h"
#include "kernels/common/launch.cuh"
#include "kernels/common/row.cuh"
#include "math/delta_rule.h"

namespace fused_ops {
namespace cuda {

constexpr int kMostScanWarps = 8;

// Tokens come through shared memory in batches, which spreads the wait for their loads.
template <class R>
struct StagedTokens {
  static constexpr int kMost = 64 / sizeof(R), kElements = 24 * 1024 / sizeof(R);

  alignas(16) R vectors[kElements];
  R factors[kMost][math::DeltaScan::kMostVectors];
  R scalars[math::DeltaScan::kMostScalars][kMost][kWarpSize];
  R g[kMost], beta[kMost];
  R partial_sums[2][kMostScanWarps][kWarpSize];
};

// math/delta_rule.h says what its members do. Elements beyond a line's end stay zero.
template <class R, int kHeldElements>
class Lines {
 public:
  __device__ __forceinline__ Lines(const math::DeltaScan& scan, StagedTokens<R>& staged)
      : scan_(scan), staged_(staged), padded_(blockDim.y * kHeldElements) {
    const uint32_t parts = (scan.lines() + kWarpSize - 1) / kWarpSize, state = blockIdx.x / parts;
    first_line_ = blockIdx.x % parts * kWarpSize, value_head_ = state % scan.rule.value_heads;
    sequence_ = scan.rule.sequences.at(state / scan.rule.value_heads);
  }

  template <class Scan>
  __device__ __forceinline__ void run(const Scan& scan) {
    const int64_t first_slot = scan.rule.sequences.first_slot(sequence_.index, kDeltaChunk);
    const int most = min(StagedTokens<R>::kMost, StagedTokens<R>::kElements / (3 * padded_));
    for_each_stored(scan.first_state, sequence_.index, [&](int i, R* own) { elements_[i] = *own; });
    FUSED_OPS_NO_UNROLL
    for (int64_t done = 0; done < sequence_.length; done += most) {
      const int count = min(sequence_.length - done, int64_t{most});
      const int64_t first = scan.is_reversed ? sequence_.length - done - count : done;
      stage(sequence_.start + first, count);
      FUSED_OPS_NO_UNROLL
      for (int i = 0; i < count; ++i) {
        token_ = scan.is_reversed ? count - 1 - i : i;
        time_ = sequence_.start + first + token_;
        scan.step(*this, scan.token(staged_.g[token_], staged_.beta[token_], first_slot,
                                    first + token_, sequence_.length));
      }
    }
    store(scan.last_state, sequence_.index);
  }

  __device__ __forceinline__ R dot(int vector) {
    R sums[4] = {};
    for_each_term(vector, [&](int i, R term) { sums[i % 4] += elements_[i] * term; });
    return over_warps((sums[0] + sums[1]) + (sums[2] + sums[3])) * staged_.factors[token_][vector];
  }

  __device__ __forceinline__ void update(R decay, R factor, int vector) {
    factor *= staged_.factors[token_][vector];
    for_each_term(vector,
                  [&](int i, R term) { elements_[i] = elements_[i] * decay + factor * term; });
  }

  __device__ __forceinline__ R scalar(int i) const {
    return staged_.scalars[i][token_][threadIdx.x];
  }

  __device__ __forceinline__ void write(const Tokens& to, R value) const {
    if (threadIdx.y > 0 || line() >= scan_.lines()) return;
    Floats<R>(to.buffer.data, to.buffer.dtype).visit([&](auto* elements) {
      store_pack<1>(elements + to.offset(sequence_.batch, time_, value_head_, line()),
                    [&](int) { return value; });
    });
  }

  __device__ __forceinline__ void store(char* states, int64_t index) const {
    for_each_stored(states, index, [&](int i, R* own) { *own = elements_[i]; });
  }

  __device__ __forceinline__ R dot_with(char* states, int64_t index) {
    R sum = 0;
    for_each_stored(states, index, [&](int i, R* own) { sum += elements_[i] * *own; });
    return over_warps(sum);
  }

  R carried = 0;

 private:
  __device__ __forceinline__ int line() const { return first_line_ + threadIdx.x; }

  template <class Use>
  __device__ __forceinline__ void for_each_stored(char* states, int64_t index, Use use) const {
    if (!states || line() >= scan_.lines()) return;
    int first = threadIdx.y * kHeldElements, stride = scan_.element_offset(0, 1);
    // Else the compiler keeps all the offsets in registers for the whole scan, and spills.
    asm volatile("" : "+r"(first), "+r"(stride));
    const int count = scan_.line_size() - first;
    R* own = reinterpret_cast<R*>(states) + scan_.rule.state_offset(index, value_head_) +
             scan_.element_offset(line(), first);
#pragma unroll
    for (int i = 0; i < kHeldElements; ++i, own += stride) {
      if (i < count) use(i, own);
    }
  }

  __device__ __forceinline__ R* vector_of(int token, int vector) const {
    return staged_.vectors + (token * scan_.vector_count + vector) * padded_;
  }

  template <class Use>
  __device__ __forceinline__ void for_each_term(int vector, Use use) const {
    constexpr int kWidth = kPackBytes / sizeof(R);
    const R* const terms = vector_of(token_, vector) + threadIdx.y * kHeldElements;
#pragma unroll
    for (int first = 0; first < kHeldElements; first += kWidth) {
      const Pack<R, kWidth> pack = load_pack<kWidth>(terms + first);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) use(first + i, pack.get(i));
    }
  }

  // Sums take the two buffers in turns, so that one barrier is enough.
  __device__ __forceinline__ R over_warps(R own) {
    auto& sums = staged_.partial_sums[turn_ ^= 1];
    sums[threadIdx.y][threadIdx.x] = own;
    __syncthreads();
    R total = 0;
#pragma unroll 4
    for (int warp = 0; warp < blockDim.y; ++warp) total += sums[warp][threadIdx.x];
    return total;
  }

  __device__ __forceinline__ void stage(int64_t time, int count) {
    // Calls put(token, value) for every `step`th token, with a feature of it or else 0.
    const auto read = [&](const Tokens& from, int head, int feature, int features, int first,
                          int step, auto put) {
      Floats<R>(from.buffer.data, from.buffer.dtype).visit([&](auto* elements) {
        elements += from.offset(sequence_.batch, time, head, feature);
#pragma unroll 4
        for (int t = first; t < count; t += step) {
          put(t, feature < features ? load_pack<1>(elements + t * from.time_stride).get(0) : R(0));
        }
      });
    };
    constexpr int kInThread = kHeldElements / kWarpSize;
    __syncthreads();
    FUSED_OPS_NO_UNROLL
    for (int part = 0; part < scan_.vector_count * kInThread; ++part) {
      const int i = part / kInThread;
      const int feature = threadIdx.y * kHeldElements + part % kInThread * kWarpSize + threadIdx.x;
      read(scan_.vectors[i].tokens, scan_.vector_head(value_head_), feature, scan_.line_size(), 0,
           1, [&](int token, R value) { vector_of(token, i)[feature] = value; });
    }
    FUSED_OPS_NO_UNROLL
    for (int i = 0; i < scan_.scalar_count; ++i) {
      read(scan_.scalars[i], scan_.scalar_head(i, value_head_), line(), scan_.lines(), threadIdx.y,
           blockDim.y, [&](int token, R value) { staged_.scalars[i][token][threadIdx.x] = value; });
    }
    if (const int token = threadIdx.x / 2; threadIdx.y + 1 == blockDim.y && token < count) {
      const Tokens& from = threadIdx.x % 2 ? scan_.rule.beta : scan_.rule.g;
      (threadIdx.x % 2 ? staged_.beta : staged_.g)[token] =
          Floats<R>(from.buffer.data, from.buffer.dtype)
              .get(from.offset(sequence_.batch, time + token, value_head_));
    }
    __syncthreads();
    FUSED_OPS_NO_UNROLL
    for (int pair = threadIdx.y; pair < count * scan_.vector_count; pair += blockDim.y) {
      const int token = pair / scan_.vector_count, i = pair % scan_.vector_count;
      R factor = scan_.vectors[i].scale;
      if (scan_.vectors[i].is_normalized) {
        Array<R, 1> squares{};
        for (int k = threadIdx.x; k < padded_; k += kWarpSize) {
          squares[0] += vector_of(token, i)[k] * vector_of(token, i)[k];
        }
        factor /= ::sqrt(combine_lanes(squares, 1, kWarpSize, Add{})[0] + R(kNormalizingEps));
      }
      if (threadIdx.x == 0) staged_.factors[token][i] = factor;
    }
    __syncthreads();
  }

  const math::DeltaScan& scan_;
  StagedTokens<R>& staged_;
  int padded_, first_line_, value_head_, token_, turn_ = 0;
  Sequence sequence_;
  int64_t time_;
  R elements_[kHeldElements] = {};
};

template <class R, class Scan>
__global__ void __launch_bounds__(kMostScanWarps* kWarpSize, 1)
    token_scan_kernel(const __grid_constant__ Scan scan) {
  __shared__ StagedTokens<R> staged;
  await_earlier_kernels();
  Lines<R, Scan::kLongestLine / kMostScanWarps>(scan, staged).run(scan);
}

template <class Scan>
void run_scan(Gpu gpu, const Scan& scan) {
  const DeltaRule& rule = scan.rule;
  const uint32_t blocks =
      rule.sequences.count * rule.value_heads * ceil_div(scan.lines(), kWarpSize);
  const Grid grid{blocks,
                  dim3(kWarpSize, ceil_div(scan.line_size(), Scan::kLongestLine / kMostScanWarps))};
  visit_arithmetic(rule.v.buffer.dtype,
                   [&]<class R>() { launch(gpu, token_scan_kernel<R, Scan>, grid, scan); });
}

}  // namespace cuda

void scan_tokens(Gpu gpu, const DeltaRule& rule, const DeltaResults& results) {
  cuda::run_scan(gpu, math::ColumnScan(rule, results));
}

void scan_tokens_backward(Gpu gpu, const DeltaRule& rule, const DeltaGradients& grads,
                          const DeltaScratch& scratch) {
  math::for_each_backward_scan(rule, grads, scratch,
                               [&](const auto& scan) { cuda::run_scan(gpu, scan); });
}

}  // namespace fused_ops
