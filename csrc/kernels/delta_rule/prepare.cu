// Finds what the scans need of each chunk, with a block for each chunk of each value head.
#include "kernels/delta_rule/chunk.cuh"

namespace fused_ops::cuda::delta {

constexpr int kPaddedRow = kTokens + 4;  // It spreads a square's rows over the banks.

struct PrepareShared {
  ChunkInputs inputs;
  // A, and the transpose of D ∘ Q Kᵀ. Squares above the former's diagonal are never written.
  alignas(16) float a[kTokens][kPaddedRow], scores[kTokens][kPaddedRow];
  float key_weights[kTokens];  // What turns a stored key into a row of e K.
};

// Four warps make the scores, and four make A.
template <class T>
__device__ __forceinline__ void find_pairs(const DeltaRule& rule, PrepareShared& shared) {
  ChunkInputs& inputs = shared.inputs;
  const int warp = threadIdx.x / kWarpSize, kind = warp / kTokenSquares;
  // The two warps that share a tensor core have five squares together.
  const int row = kind == 0 ? warp : 2 * kTokenSquares - 1 - warp;
  FUSED_OPS_NO_UNROLL
  for (int column = 0; column <= row; ++column) {
    const SquareSums products = inputs.products<T>(kind, row, column);
    SquareSums::for_each([&](int e) {
      const int i = row * kSquareSide + products.row(e),
                j = column * kSquareSide + products.column(e);
      const float value = products[e] * inputs.factor(rule, kind, i) *
                          inputs.factor(rule, inputs.kKeyRows, j) * inputs.decay(j, i);
      if (kind == inputs.kQueries) shared.scores[j][i] = value;
      if (kind == inputs.kKeyRows) shared.a[i][j] = value * inputs.beta[i];
    });
  }
}

// Q' and K'. They have the layout of the stored rows.
template <class T>
__device__ __forceinline__ void store_decayed(const DeltaRule& rule, ChunkInputs& inputs,
                                              Prepared& prepared) {
  constexpr int kPacks = kKeysBytes / kPackBytes;
#pragma unroll 2
  for (int i = threadIdx.x; i < 2 * kPacks; i += kChunkThreads) {
    const int kind = i / kPacks, pack = i % kPacks,
              token = pack / kKeys * 8 + ((pack ^ pack / 8) & 7);
    const float factor = inputs.factor(rule, kind, token) * inputs.decay_from_start(token) *
                         (kind == inputs.kQueries ? 1 : -inputs.beta[token]);
    const auto row =
        load_pack<kPackTerms>(reinterpret_cast<T*>(inputs.rows[kind]) + pack * kPackTerms);
    T* const to = reinterpret_cast<T*>(kind == inputs.kQueries ? prepared.queries : prepared.keys);
    store_pack<kPackTerms>(to + pack * kPackTerms, [&](int k) { return row.get(k) * factor; });
  }
}

// Multiplies a row vector by T, which is a back substitution with A.
__device__ __forceinline__ void solve(const PrepareShared& shared, float (&y)[kTokens]) {
#pragma unroll
  for (int i = kTokens - 1; i > 0; --i) {
#pragma unroll
    for (int first = 0; first < i; first += 4) {
      const Pack<float, 4> a = load_pack<4>(&shared.a[i][first]);
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        if (first + k < i) y[first + k] -= a.get(k) * y[i];
      }
    }
  }
}

// A thread makes one row of Wᵀ, of N or, for the backward, of T.
template <class T>
__device__ __forceinline__ void solve_rows(PrepareShared& shared, Prepared& prepared,
                                           Inverse* inverse) {
  const bool is_of_w = threadIdx.x < kKeys, is_of_t = threadIdx.x >= kKeys + kTokens;
  const int row = is_of_w ? threadIdx.x : threadIdx.x % kTokens;
  if (is_of_t && !inverse) return;
  float y[kTokens];
  if (is_of_w) {
    const Blocked<kKeys> keys = shared.inputs.matrix(ChunkInputs::kKeyRows);
    unrolled<kTokens>([&](int i) {
      const auto own = reinterpret_cast<T*>(keys.at(i % 8, row) + i / 8 * 8 * keys.kRowBytes);
      y[i] = load_pack<1>(own).get(0) * shared.key_weights[i];
    });
  } else {
    unrolled<kTokens>([&](int i) {
      y[i] = i > row ? 0 : is_of_t ? i == row : shared.scores[i][row];
    });
  }
  solve(shared, y);
  const Blocked<kTokens> to{is_of_w   ? prepared.w_transposed
                            : is_of_t ? inverse->parts[0]
                                      : prepared.n};
  unrolled<kTokens / kPackTerms>([&](int pack) {
    char* const own = to.at(row, pack * kPackTerms);
    Terms<T> rounded;
    rounded.fill([&](int k) { return y[pack * kPackTerms + k]; });
    store_pack(reinterpret_cast<T*>(own), rounded);
    if (!is_of_t) return;
    store_pack<kPackTerms>(reinterpret_cast<T*>(own + kPairsBytes),
                           [&](int k) { return y[pack * kPackTerms + k] - rounded.get(k); });
  });
}

template <class T>
__global__ void __launch_bounds__(kChunkThreads, 2)
    prepare_kernel(const __grid_constant__ DeltaRule rule, const Workspace workspace) {
  if constexpr (kIsAmpereCode) {
    auto& shared = dynamic_shared<PrepareShared>();
    ChunkInputs& inputs = shared.inputs;
    await_earlier_kernels();
    const int head = blockIdx.x % rule.value_heads;
    const Chunk chunk = rule.sequences.chunk_in(blockIdx.x / rule.value_heads, kTokens);
    if (chunk.size == 0) return;
    inputs.start_copies(rule, chunk, head);
    inputs.load_gates(rule, chunk, head);
    await_copies<0>();
    inputs.normalize<T>(rule);
    __syncthreads();

    Prepared& prepared = workspace.prepared[blockIdx.x];
    if (const int token = threadIdx.x; token < kTokens) {
      shared.key_weights[token] =
          inputs.factor(rule, inputs.kKeyRows, token) * inputs.decay_to_end(token);
      prepared.scalars.beta[token] = inputs.beta[token];
      if (token == 0) prepared.scalars.decay = inputs.decay_from_start(kTokens - 1);
    }
    find_pairs<T>(rule, shared);
    store_decayed<T>(rule, inputs, prepared);
    __syncthreads();
    solve_rows<T>(shared, prepared, workspace.inverses ? workspace.inverses + blockIdx.x : nullptr);
  }
}

void prepare_chunks(Gpu gpu, const DeltaRule& rule, const Workspace& workspace) {
  const uint32_t blocks = rule.sequences.slots(kTokens) * rule.value_heads;
  visit_dtype(Types<Half, BFloat16>{}, rule.q.buffer.dtype, [&]<class T>() {
    const Grid grid{blocks, kChunkThreads, sizeof(PrepareShared)};
    launch_with_much_memory(gpu, prepare_kernel<T>, grid, rule, workspace);
  });
}

}  // namespace fused_ops::cuda::delta
