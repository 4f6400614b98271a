// Finds what the scans need of each chunk, with a block for each chunk of each value head.
//
// A product with T = (I + A)⁻¹ is a back substitution, which goes square by square on the tensor
// cores. It needs more bits than they take, so each of its factors is the sum of two bfloat16s.
#include "kernels/delta_rule/chunk.cuh"

namespace fused_ops::cuda::delta {

using Strip = Array<SquareSums, kTokenSquares>;  // 16 rows, with a column for each token.

// A third block needs a Hopper's shared memory, and with float16 more registers than there are.
template <class T>
constexpr int kResidentBlocks = kIsHopperCode && std::is_same_v<T, BFloat16> ? 3 : 2;

struct PrepareShared {
  ChunkInputs inputs;
  // In two parts: -A in the squares below the diagonal, and on it the inverses of those of I + A.
  alignas(128) char system[2][kPairsBytes];
  alignas(16) float diagonal[kTokenSquares][kSquareSide][kSquareSide + 4];
};

// A square of D ∘ Q Kᵀ, or of A. What lies above the diagonal is zero.
template <class T>
__device__ __forceinline__ SquareSums pairs_in(const DeltaRule& rule, ChunkInputs& inputs, int kind,
                                               int row, int column) {
  SquareSums pairs = inputs.products<T>(kind, row, column);
  SquareSums::for_each([&](int e) {
    const int i = row * kSquareSide + pairs.row(e), j = column * kSquareSide + pairs.column(e);
    const float of_row =
        inputs.factor(rule, kind, i) * (kind == inputs.kQueries ? 1 : inputs.beta[i]);
    const float value =
        pairs[e] * of_row * inputs.factor(rule, inputs.kKeyRows, j) * inputs.decay(j, i);
    pairs[e] = j <= i ? value : 0;
  });
  return pairs;
}

// Each lane finds one row of the inverse of a diagonal square of I + A. Two lanes share its store.
__device__ __forceinline__ void invert_diagonal(PrepareShared& shared, int square,
                                                const SquareSums& a) {
  auto& rows = shared.diagonal[square];
  SquareSums::for_each([&](int e) { rows[a.row(e)][a.column(e)] = a[e]; });
  __syncwarp();
  const int row = threadIdx.x % kSquareSide, half = threadIdx.x / kSquareSide % 2;
  float y[kSquareSide];
  unrolled<kSquareSide>([&](int i) { y[i] = i == row; });
#pragma unroll
  for (int i = kSquareSide - 1; i > 0; --i) {
#pragma unroll
    for (int first = 0; first < i; first += 4) {
      const Pack<float, 4> own = load_pack<4>(&rows[i][first]);
      unrolled<4>([&](int k) { y[first + k] -= first + k < i ? own.get(k) * y[i] : 0; });
    }
  }
  Terms<BFloat16> parts[2];
  const auto own = [&](int k) { return half ? y[kPackTerms + k] : y[k]; };
  parts[0].fill(own), parts[1].fill([&](int k) { return own(k) - parts[0].get(k); });
  unrolled<2>([&](int part) {
    char* const to = Blocked<kTokens>{shared.system[part]}.at(
        square * kSquareSide + row, square * kSquareSide + half * kPackTerms);
    store_pack(reinterpret_cast<BFloat16*>(to), parts[part]);
  });
}

template <class T>
__device__ __forceinline__ void store_system(const DeltaRule& rule, PrepareShared& shared,
                                             int row) {
  FUSED_OPS_NO_UNROLL
  for (int column = row; column >= 0; --column) {
    SquareSums a = pairs_in<T>(rule, shared.inputs, ChunkInputs::kKeyRows, row, column);
    if (column == row) {
      invert_diagonal(shared, row, a);
      continue;
    }
    SquareSums::for_each([&](int e) { a[e] = -a[e]; });
    const auto parts = a.in_two_parts<BFloat16>();
    unrolled<2>(
        [&](int part) { Blocked<kTokens>{shared.system[part]}.store(row, column, parts[part]); });
  }
}

// Q' and K'. They have the layout of the stored rows.
template <class T>
__device__ __forceinline__ void store_decayed(const DeltaRule& rule, ChunkInputs& inputs,
                                              Prepared& prepared) {
  constexpr int kPacksInRow = kKeys / kPackTerms,
                kPacksInThread = kTokens * kPacksInRow / kChunkThreads;
  const int token = threadIdx.x % 8 + threadIdx.x / kWarpSize * 8, first = threadIdx.x / 8 % 4;
  unrolled<2>([&](int kind) {
    const float factor = inputs.factor(rule, kind, token) * inputs.decay_from_start(token) *
                         (kind == inputs.kQueries ? 1 : -inputs.beta[token]);
    const Blocked<kKeys> to{kind == inputs.kQueries ? prepared.queries : prepared.keys};
    unrolled<kPacksInThread>([&](int i) {
      const int column = (first + 4 * i) * kPackTerms;
      const auto row =
          load_pack<kPackTerms>(reinterpret_cast<T*>(inputs.matrix(kind).at(token, column)));
      store_pack<kPackTerms>(reinterpret_cast<T*>(to.at(token, column)),
                             [&](int k) { return row.get(k) * factor; });
    });
  });
}

// Multiplies a strip by T. Its squares after number `last` are zero, and stay so.
__device__ __forceinline__ void solve(PrepareShared& shared, Strip& strip, int last) {
  const auto add = [&](SquareSums& sums, const Array<Square, 2>& left, int row, int column) {
    const Square high = Blocked<kTokens>{shared.system[0]}.right_transposed(row, column);
    const Square low = Blocked<kTokens>{shared.system[1]}.right_transposed(row, column);
    sums.add_product<BFloat16>(left[1], high), sums.add_product<BFloat16>(left[0], low);
    sums.add_product<BFloat16>(left[0], high);
  };
#pragma unroll
  for (int i = kTokenSquares - 1; i >= 0; --i) {
    if (i > last) continue;
    const auto unsolved = strip[i].in_two_parts<BFloat16>();
    add(strip[i] = {}, unsolved, i, i);
    const auto solved = strip[i].in_two_parts<BFloat16>();
#pragma unroll
    for (int j = i - 1; j >= 0; --j) add(strip[j], solved, i, j);
  }
}

// Four warps make N, and four make the system and then, for the backward, T. Each makes 16 rows of
// Wᵀ.
template <class T>
__global__ void __launch_bounds__(kChunkThreads, kResidentBlocks<T>)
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
    if (threadIdx.x < kTokens) prepared.scalars.beta[threadIdx.x] = inputs.beta[threadIdx.x];
    if (threadIdx.x == 0) prepared.scalars.decay = inputs.decay_from_start(kTokens - 1);
    const int warp = warp_index(), row = row_of_pairs();
    const bool makes_n = warp < kTokenSquares;
    Strip strip{};
    if (!makes_n) store_system<T>(rule, shared, row);
    unrolled<kTokenSquares>([&](int column) {
      if (makes_n && column <= row)
        strip[column] = pairs_in<T>(rule, inputs, inputs.kQueries, row, column);
      SquareSums::for_each([&](int e) {
        if (!makes_n && column == row)
          strip[column][e] = SquareSums::row(e) == SquareSums::column(e);
      });
    });
    store_decayed<T>(rule, inputs, prepared);
    __syncthreads();

    if (makes_n || workspace.inverses) solve(shared, strip, row);
    unrolled<kTokenSquares>([&](int column) {
      if (column > row) return;
      const auto parts = strip[column].in_two_parts<T>();
      if (makes_n) return Blocked<kTokens>{prepared.n}.store(row, column, parts[0]);
      unrolled<2>([&](int part) {
        if (!workspace.inverses) return;
        Blocked<kTokens>{workspace.inverses[blockIdx.x].parts[part]}.store(row, column,
                                                                           parts[part]);
      });
    });

    unrolled<kTokenSquares>([&](int column) {
      const Square keys = inputs.matrix(inputs.kKeyRows).left_transposed(column, warp);
      SquareSums::for_each([&](int e) {
        const int token = column * kSquareSide + SquareSums::column(e);
        const float weight =
            inputs.factor(rule, inputs.kKeyRows, token) * inputs.decay_to_end(token);
        strip[column][e] = element_of<T>(keys, e) * weight;
      });
    });
    solve(shared, strip, kTokenSquares - 1);
    unrolled<kTokenSquares>([&](int column) {
      Blocked<kTokens>{prepared.w_transposed}.store(warp, column, strip[column].rounded<T>());
    });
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
