// The delta rule for a chunk of 64 tokens at once. docs/linear_attention.md derives these formulas.
//
// With Q, K and V the chunk's tokens as rows, c_i the decay from the chunk's start to token i, e_i
// that from token i to its end, and D_ij that from token j to token i:
//   A = the part below the diagonal of beta D ∘ K Kᵀ      T = (I + A)⁻¹
//   N = (D ∘ Q Kᵀ) T       W = Tᵀ e K       Q' = c Q       K' = -beta c K
// These need no state, so one kernel finds them for all chunks. What remains in sequence is
//   Z = beta V + K' S      result = Q' S + N Z      next S = c_64 S + Wᵀ Z
// Where keys are alike, the updates U = T Z nearly cancel each other. N and W hold those sums from
// float32, so that no rounded U enters a result.
#pragma once

#include "core/delta_rule.h"
#include "kernels/common/floats.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/common/squares.cuh"
#include "math/primitives.h"

namespace fused_ops::cuda::delta {

constexpr int kTokens = kDeltaChunk, kKeys = 128;  // Narrower keys are padded with zeros.
constexpr int kTokenSquares = kTokens / kSquareSide, kKeySquares = kKeys / kSquareSide;
constexpr int kKeysBytes = 2 * kTokens * kKeys, kPairsBytes = 2 * kTokens * kTokens;

// The widest shared memory that all cards from Ampere on give to a block.
constexpr int kMostSharedBytes = 99 * 1024;

struct alignas(16) ScanScalars {
  float beta[kTokens], decay;
};

// What the scans need of one chunk of one value head. The matrices are Blocked. In those of
// pairs of tokens, the squares above the diagonal are never written or used.
struct alignas(128) Prepared {
  char keys[kKeysBytes], queries[kKeysBytes], w_transposed[kKeysBytes], n[kPairsBytes];
  ScanScalars scalars;
};

// For the backward: T as the sum of a rounded matrix and of what that left over.
struct Inverse {
  char parts[2][kPairsBytes];
};

// What the backward's scans leave of one chunk, for kValueStep value features. Each matrix is
// Blocked, and has a row for each of those features. U has two parts, as T has.
constexpr int kValueStep = 32;
struct Scanned {
  char state[2 * kValueStep * kKeys], next_state_grad[2 * kValueStep * kKeys];
  char updates[2][2 * kValueStep * kTokens], z_grad[2 * kValueStep * kTokens];
};

// A block of a scan has this many value features.
constexpr int kScanValues = 64;

// By slot and value head. The last two are for the backward.
struct Workspace {
  Prepared* prepared;
  Inverse* inverses;
  Scanned* scanned;
  int value_steps;  // For each chunk and head, there are so many Scanned.
};

void prepare_chunks(Gpu gpu, const DeltaRule& rule, const Workspace& workspace);
void find_gradients(Gpu gpu, const DeltaRule& rule, const DeltaGradients& grads,
                    const Workspace& workspace);

// Starts to copy kColumns features of a chunk's tokens. Zeros stand for what does not exist.
template <int kThreads, int kColumns>
__device__ __forceinline__ void start_token_copies(Blocked<kColumns> to, const Tokens& from,
                                                   const Chunk& chunk, int head, int first,
                                                   int features) {
  constexpr int kAcross = kColumns / kPackTerms, kRowsAtOnce = kThreads / kAcross;
  const int row = threadIdx.x / kAcross, column = threadIdx.x % kAcross * kPackTerms;
  const char* const own =
      from.buffer.data +
      2 * (from.offset(chunk.sequence.batch, chunk.time() + row, head) + first + column);
  unrolled<kTokens / kRowsAtOnce>([&](int i) {
    const bool exists = row + i * kRowsAtOnce < chunk.size && first + column < features;
    start_copy(to.at(row, column) + i * kRowsAtOnce * to.kRowBytes,
               exists ? own + 2 * i * kRowsAtOnce * from.time_stride : from.buffer.data, exists);
  });
}

// Writes squares whose rows are a chunk's tokens, and whose columns are one head's features.
// Neighbouring lanes swap two elements, so that each has four in a row, and stores fill sectors.
class TokenWriter {
 public:
  __device__ __forceinline__ TokenWriter(const Tokens& to, const Chunk& chunk, int head,
                                         int features)
      : row_bytes_(2 * to.time_stride), rows_(chunk.size - loaded_row()) {
    const int feature = lane_in_row() / 2 * 4 + threadIdx.x % 2 * 8;
    own_ = to.buffer.data +
           2 * (to.offset(chunk.sequence.batch, chunk.time() + loaded_row(), head) + feature);
    features_ = features - feature;
  }

  __device__ __forceinline__ void store(int token, int feature, const Square& square) const {
    const bool is_odd = threadIdx.x % 2;
    unrolled<2>([&](int half) {
      const uint32_t other = __shfl_xor_sync(~0u, is_odd ? square[half] : square[half + 2], 1);
      const uint2 words{is_odd ? other : square[half], is_odd ? square[half + 2] : other};
      auto* const to =
          reinterpret_cast<uint2*>(own_ + (token + 8 * half) * row_bytes_ + 2 * feature);
      if (token + 8 * half < rows_ && feature < features_) *to = words;
    });
  }

 private:
  char* own_;
  int64_t row_bytes_;
  int rows_, features_;
};

constexpr int kChunkThreads = 256, kChunkWarps = kChunkThreads / kWarpSize;

// In a block of kChunkThreads, two warps have each row of squares of the pairs of tokens. Rows have
// one to four squares on or below the diagonal, and the warps that share a tensor core have five.
__device__ __forceinline__ int row_of_pairs() {
  const int warp = warp_index();
  return warp < kTokenSquares ? warp : kChunkWarps - 1 - warp;
}

// A chunk's queries and keys in shared memory, for a block of kChunkThreads.
//
// The tensor cores get their exact values, since rounding them after the normalization would cost
// accuracy. Each row is only scaled by a power of two, to about its normalized size, which keeps
// products within float16's range.
struct ChunkInputs {
  enum Kind { kQueries, kKeyRows };
  alignas(128) char rows[2][kKeysBytes];
  float powers[2][kTokens];      // What each row was multiplied by.
  float remainders[2][kTokens];  // What remains of its normalization.
  float log_decays[kTokens];     // From the chunk's start, to base 2.
  float beta[kTokens];

  __device__ __forceinline__ Blocked<kKeys> matrix(int kind) { return {rows[kind]}; }

  __device__ __forceinline__ void start_copies(const DeltaRule& rule, const Chunk& chunk,
                                               int head) {
    const int key_head = rule.key_head(head);
    start_token_copies<kChunkThreads>(matrix(kQueries), rule.q, chunk, key_head, 0, rule.key_size);
    start_token_copies<kChunkThreads>(matrix(kKeyRows), rule.k, chunk, key_head, 0, rule.key_size);
    end_copy_group();
  }

  // One warp loads g, and another beta.
  __device__ __forceinline__ void load_gates(const DeltaRule& rule, const Chunk& chunk, int head) {
    if (threadIdx.x >= 2 * kWarpSize) return;
    const bool is_beta = threadIdx.x >= kWarpSize;
    const Tokens& from = is_beta ? rule.beta : rule.g;
    const int token = threadIdx.x % kWarpSize * 2;
    float gates[2];
    Floats<float>(from.buffer.data, from.buffer.dtype).visit([&](auto* elements) {
      elements += from.offset(chunk.sequence.batch, chunk.time(), head);
      unrolled<2>([&](int i) {
        gates[i] =
            load_pack<1>(elements + min(token + i, chunk.size - 1) * from.time_stride).get(0);
      });
    });
    unrolled<2>([&](int i) { gates[i] = token + i < chunk.size ? gates[i] : 0; });
    if (is_beta) return (void)(beta[token] = gates[0], beta[token + 1] = gates[1]);

    // No float32 can tell a stronger decay from this one, and a difference of infinities is NaN.
    constexpr float kLeast = -100;
    const float first = math::at_least(gates[0], kLeast) * float(math::kLog2E);
    const float second = math::at_least(gates[1], kLeast) * float(math::kLog2E);
    float total = first + second;
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const float earlier = __shfl_up_sync(~0u, total, distance);
      if (threadIdx.x >= distance) total += earlier;
    }
    const float before = __shfl_up_sync(~0u, total, 1);
    log_decays[token] = threadIdx.x > 0 ? before + first : first, log_decays[token + 1] = total;
  }

  // Once the rows have arrived. Two threads share each.
  template <class T>
  __device__ __forceinline__ void normalize(const DeltaRule& rule) {
    const int kind = threadIdx.x / (2 * kTokens), row = threadIdx.x % 8 + threadIdx.x / 16 % 8 * 8;
    const int first = threadIdx.x / 8 % 2 * (kKeys / 2);
    const auto pack_at = [&](int i) {
      return reinterpret_cast<T*>(matrix(kind).at(row, first + i * kPackTerms));
    };
    float power = 1, remainder = 1;
    if (rule.normalizes) {
      Terms<T> packs[kKeys / 2 / kPackTerms];
      float squares = 0;
      unrolled<kKeys / 2 / kPackTerms>([&](int i) {
        packs[i] = load_pack<kPackTerms>(pack_at(i));
        unrolled<kPackTerms>([&](int k) { squares += packs[i].get(k) * packs[i].get(k); });
      });
      squares += __shfl_xor_sync(~0u, squares, 8);
      remainder = math::inverse_sqrt(squares + float(kNormalizingEps));
      if constexpr (std::is_same_v<T, Half>) {
        power = __uint_as_float(__float_as_uint(remainder) & 0x7f800000), remainder /= power;
        unrolled<kKeys / 2 / kPackTerms>([&](int i) {
          store_pack<kPackTerms>(pack_at(i), [&](int k) { return packs[i].get(k) * power; });
        });
      }
    }
    if (first == 0) powers[kind][row] = power, remainders[kind][row] = remainder;
  }

  // What turns a stored row into a row of Q or K.
  __device__ __forceinline__ float factor(const DeltaRule& rule, int kind, int token) const {
    return remainders[kind][token] * (kind == kQueries ? float(rule.query_scale) : 1);
  }

  __device__ __forceinline__ float decay(int from, int to) const {
    return math::exp2_nonpositive(log_decays[to] - log_decays[from]);
  }
  __device__ __forceinline__ float decay_from_start(int to) const {
    return math::exp2_nonpositive(log_decays[to]);
  }
  __device__ __forceinline__ float decay_to_end(int from) const { return decay(from, kTokens - 1); }

  // One square of the products of stored queries, or keys, with stored keys.
  template <class T>
  __device__ __forceinline__ SquareSums products(int kind, int row, int column) {
    SquareSums sums;
    unrolled<kKeySquares>([&](int k) {
      sums.add_product<T>(matrix(kind).left(row, k), matrix(kKeyRows).right(column, k));
    });
    return sums;
  }
};

template <class Shared>
__device__ __forceinline__ Shared& dynamic_shared() {
  static_assert(sizeof(Shared) <= kMostSharedBytes);
  extern __shared__ __align__(128) char shared_bytes[];
  return *reinterpret_cast<Shared*>(shared_bytes);
}

}  // namespace fused_ops::cuda::delta
