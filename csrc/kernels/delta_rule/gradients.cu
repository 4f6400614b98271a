// The tokens' gradients from what the scans left, with a block for each chunk of each value head.
//
// With dO the result's gradient, X that of Z, and S and dS' the chunk's first state and the next
// one's gradient, the scores' gradient is F = D ∘ dO Uᵀ and that of K Kᵀ is E = -beta D ∘ X Uᵀ,
// the former on and below the diagonal and the latter below it. Then
//   dV = beta X       dQ = c dO Sᵀ + F K       dK = e U dS'ᵀ - beta c X Sᵀ + Fᵀ Q + (E + Eᵀ) K
// The gradient of a token's g is the sum of all terms whose decay passes that token.
#include "kernels/common/row.cuh"
#include "kernels/delta_rule/chunk.cuh"

namespace fused_ops::cuda::delta {

constexpr int kOwnKeySquares = kKeySquares / 2;

struct ValueStep {
  Scanned scanned;
  char grad[2 * kTokens * kValueStep];
};

// Sums for each token, from each half of the warps. "Paired" terms are those of F ∘ Q Kᵀ from the
// first half and of E ∘ K Kᵀ from the second, without the diagonal.
struct TokenSums {
  float queried[2][kTokens];      // Q · c dO Sᵀ
  float read[2][kTokens];         // K · -c X Sᵀ
  float written[2][kTokens];      // K · e U dS'ᵀ
  float valued[2][kTokens];       // V · X
  float paired_rows[2][kTokens];  // Those of E lack their factor beta.
  float paired_columns[kChunkWarps][kTokens];
  float diagonal[kTokens];    // Of F ∘ Q Kᵀ.
  float passed[kChunkWarps];  // S · dS'
  // Each row of Q and K, times its gradient, and the gradient of each token's log_decays.
  float radial[2][kTokens], log_decay_grads[kTokens];
};

struct GradientsShared {
  ChunkInputs inputs;
  union {
    alignas(128) ValueStep steps[2];
    struct {
      char pairs[2][kPairsBytes];  // F and E, times the factors of the stored rows on both sides.
      TokenSums sums;
    } after;
  };
};

// A warp has 16 tokens. The first half of the warps has the first half of the key features and F,
// and the second half has the other features and E.
template <class T>
class ChunkGradients {
 public:
  __device__ __forceinline__ ChunkGradients(const DeltaRule& rule, const DeltaGradients& grads,
                                            const Chunk& chunk)
      : rule_(rule),
        grads_(grads),
        chunk_(chunk),
        shared_(dynamic_shared<GradientsShared>()),
        inputs_(shared_.inputs),
        sums_(shared_.after.sums),
        head_(blockIdx.x % rule.value_heads),
        warp_(warp_index()),
        half_(warp_ / kTokenSquares),
        row_(row_of_pairs()) {}

  __device__ __forceinline__ void run(const Scanned* scanned) {
    const int steps = (rule_.value_size + kValueStep - 1) / kValueStep;
    const auto start = [&](int step) {
      if (step < steps) {
        ValueStep& to = shared_.steps[step % 2];
        start_copies<kChunkThreads, sizeof(Scanned)>(to.scanned.state, scanned[step].state);
        start_token_copies<kChunkThreads>(Blocked<kValueStep>{to.grad}, grads_.result, chunk_,
                                          head_, step * kValueStep, rule_.value_size);
      }
      end_copy_group();
    };
    inputs_.start_copies(rule_, chunk_, head_);
    start(0), start(1);
    Square next_values = load_values(half_ * kSquareSide);
    inputs_.load_gates(rule_, chunk_, head_);
    prefetch_later_steps(scanned, steps);
    await_copies<2>();
    inputs_.template normalize<T>(rule_);
    FUSED_OPS_NO_UNROLL
    for (int step = 0; step < steps; ++step) {
      const int first = step * kValueStep + half_ * kSquareSide;
      const Square values = next_values;
      next_values = load_values(first + kValueStep);
      await_copies<1>();
      add_step(shared_.steps[step % 2]);
      finish_values(shared_.steps[step % 2], values, first);
      __syncthreads();
      start(step + 2);
    }
    finish_state_terms();
    finish_pairs();
    __syncthreads();
    if (threadIdx.x < kTokens) sum_for_token(threadIdx.x);
    add_pair_terms();
    __syncthreads();
    if (threadIdx.x < chunk_.size) store_g_grad(threadIdx.x);
    store_rows(ChunkInputs::kQueries, grads_.q, queried_);
    store_rows(ChunkInputs::kKeyRows, grads_.k, written_);
  }

 private:
  using KeySums = Array<SquareSums, kOwnKeySquares>;
  using RowPair = Array<float, 2>;  // For the lane's two rows.

  __device__ __forceinline__ int token(int e) const {
    return row_ * kSquareSide + SquareSums::row(e);
  }
  __device__ __forceinline__ int key_square(int k) const { return half_ * kOwnKeySquares + k; }

  __device__ __forceinline__ void store_row_sums(RowPair own, float (&to)[kTokens]) const {
    own = combine_lanes(own, 1, kLanesInRow, Add{});
    if (lane_in_row() == 0) to[token(0)] = own[0], to[token(2)] = own[1];
  }

  __device__ __forceinline__ void set(const Tokens& to, int token, float value) const {
    Floats<float>(to.buffer.data, to.buffer.dtype).visit([&](auto* elements) {
      store_pack<1>(elements + to.offset(chunk_.sequence.batch, chunk_.time() + token, head_),
                    [&](int) { return value; });
    });
  }

  // A multiprocessor has only one block, so nothing else hides the time that loads take.
  __device__ __forceinline__ void prefetch_later_steps(const Scanned* scanned, int steps) const {
    constexpr int kLine = 128;
    for (int at = 2 * sizeof(Scanned) + threadIdx.x * kLine; at < steps * sizeof(Scanned);
         at += kChunkThreads * kLine) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(scanned->state + at));
    }
  }

  // Shared memory has no room for V, of which each warp needs only one square in a step.
  __device__ __forceinline__ Square load_values(int first) const {
    Square square{};
    unrolled<4>([&](int w) {
      const int feature = first + SquareSums::column(2 * w);
      if (token(2 * w) >= chunk_.size || feature >= rule_.value_size) return;
      const int64_t at = rule_.v.offset(chunk_.sequence.batch, chunk_.time() + token(2 * w), head_);
      square[w] = *reinterpret_cast<uint32_t*>(rule_.v.buffer.data + 2 * (at + feature));
    });
    return square;
  }

  __device__ __forceinline__ void add_step(ValueStep& step) {
    const Blocked<kKeys> state{step.scanned.state}, state_grad{step.scanned.next_state_grad};
    unrolled<kValueStep / kSquareSide>([&](int v) {
      const Square grad = Blocked<kValueStep>{step.grad}.left(row_, v);
      const Square x = Blocked<kTokens>{step.scanned.z_grad}.left_transposed(v, row_);
      const Square u = Blocked<kTokens>{step.scanned.updates[0]}.left_transposed(v, row_);
      unrolled<kOwnKeySquares>([&](int k) {
        const Square own = state.right_transposed(v, key_square(k));
        queried_[k].template add_product<T>(grad, own), read_[k].template add_product<T>(x, own);
        written_[k].template add_product<T>(u, state_grad.right_transposed(v, key_square(k)));
      });
      Square paired;
      unrolled<4>([&](int w) { paired[w] = half_ == 0 ? grad[w] : x[w]; });
      unrolled<2 * kTokenSquares>([&](int i) {
        const Blocked<kTokens> part{step.scanned.updates[i / kTokenSquares]};
        const int column = i % kTokenSquares;
        // Those above the diagonal are not needed, but a branch would cost more than they do.
        pairs_[column].template add_product<T>(paired, part.right_transposed(v, column));
      });
    });
    unrolled<sizeof(Scanned::state) / kPackBytes / kChunkThreads>([&](int i) {
      const int at = (i * kChunkThreads + threadIdx.x) * kPackTerms;
      const auto a = load_pack<kPackTerms>(reinterpret_cast<T*>(state.data) + at);
      const auto b = load_pack<kPackTerms>(reinterpret_cast<T*>(state_grad.data) + at);
      unrolled<kPackTerms>([&](int k) { passed_ += a.get(k) * b.get(k); });
    });
  }

  __device__ __forceinline__ void finish_values(ValueStep& step, const Square& values, int first) {
    const Square x = Blocked<kTokens>{step.scanned.z_grad}.left_transposed(half_, row_);
    SquareSums v_grad;
    SquareSums::for_each([&](int e) {
      valued_[e / 2 % 2] += element_of<T>(x, e) * element_of<T>(values, e);
      v_grad[e] = element_of<T>(x, e) * inputs_.beta[token(e)];
    });
    TokenWriter(grads_.v, chunk_, head_, rule_.value_size)
        .store(row_ * kSquareSide, first, v_grad.rounded<T>());
  }

  // Makes queried_ and written_ the parts of the stored rows' gradients that come from the states.
  __device__ __forceinline__ void finish_state_terms() {
    RowPair to_query, to_read, to_write, beta, queried{}, read{}, written{};
    unrolled<2>([&](int r) {
      const int i = token(2 * r);
      const float key_factor = inputs_.factor(rule_, inputs_.kKeyRows, i);
      to_query[r] = inputs_.decay_from_start(i) * inputs_.factor(rule_, inputs_.kQueries, i);
      to_read[r] = -inputs_.decay_from_start(i) * key_factor;
      to_write[r] = inputs_.decay_to_end(i) * key_factor, beta[r] = inputs_.beta[i];
    });
    unrolled<kOwnKeySquares>([&](int k) {
      const Square q = inputs_.matrix(inputs_.kQueries).left(row_, key_square(k));
      const Square key = inputs_.matrix(inputs_.kKeyRows).left(row_, key_square(k));
      SquareSums::for_each([&](int e) {
        const int r = e / 2 % 2;
        queried_[k][e] *= to_query[r], read_[k][e] *= to_read[r], written_[k][e] *= to_write[r];
        queried[r] += queried_[k][e] * element_of<T>(q, e);
        read[r] += read_[k][e] * element_of<T>(key, e);
        written[r] += written_[k][e] * element_of<T>(key, e);
        written_[k][e] += beta[r] * read_[k][e];
      });
    });
    store_row_sums(queried, sums_.queried[half_]), store_row_sums(read, sums_.read[half_]);
    store_row_sums(written, sums_.written[half_]), store_row_sums(valued_, sums_.valued[half_]);
    const float passed = combine_lanes(Array<float, 1>{passed_}, 1, kWarpSize, Add{})[0];
    if (threadIdx.x % kWarpSize == 0) sums_.passed[warp_] = passed;
  }

  // Stores F or E, and the sums of their products with the scores or with K Kᵀ.
  __device__ __forceinline__ void finish_pairs() {
    RowPair rows{}, diagonal{};
    unrolled<kTokenSquares>([&](int column) {
      Array<float, 4> columns{};
      if (column <= row_) {
        const SquareSums products = inputs_.template products<T>(half_, row_, column);
        SquareSums scaled;
        SquareSums::for_each([&](int e) {
          const int i = token(e), j = column * kSquareSide + SquareSums::column(e);
          const float factors =
              inputs_.factor(rule_, half_, i) * inputs_.factor(rule_, inputs_.kKeyRows, j);
          const float own =
              pairs_[column][e] * inputs_.decay(j, i) * (half_ == 0 ? factors : -factors);
          const float beta = half_ == 0 ? 1 : inputs_.beta[i], term = j < i ? own * products[e] : 0;
          scaled[e] = j + half_ <= i ? own * beta : 0;
          rows[e / 2 % 2] += term, columns[e % 2 + e / 4 * 2] += term * beta;
          if (i == j) diagonal[e / 2 % 2] = own * products[e];
        });
        Blocked<kTokens>{shared_.after.pairs[half_]}.store(row_, column, scaled.rounded<T>());
        columns = combine_lanes(columns, kLanesInRow, kWarpSize, Add{});
      }
      if (loaded_row() > 0) return;
      unrolled<4>([&](int c) {
        const int j = column * kSquareSide + SquareSums::column(c % 2 + c / 2 * 4);
        sums_.paired_columns[warp_][j] = columns[c];
      });
    });
    store_row_sums(rows, sums_.paired_rows[half_]);
    if (half_ == 0) store_row_sums(diagonal, sums_.diagonal);
  }

  __device__ __forceinline__ void sum_for_token(int i) const {
    const auto both = [&](const float (&halves)[2][kTokens]) {
      return halves[0][i] + halves[1][i];
    };
    float columns = 0;
    unrolled<kChunkWarps>([&](int warp) { columns += sums_.paired_columns[warp][i]; });
    const float of_query = both(sums_.queried) + sums_.paired_rows[0][i];
    const float per_beta = both(sums_.read) + sums_.paired_rows[1][i];
    const float of_key = inputs_.beta[i] * per_beta;
    sums_.log_decay_grads[i] = of_query + of_key - columns;
    sums_.radial[inputs_.kQueries][i] = of_query + sums_.diagonal[i];
    sums_.radial[inputs_.kKeyRows][i] = of_key + columns + sums_.diagonal[i] + both(sums_.written);
    if (i < chunk_.size) set(grads_.beta, i, both(sums_.valued) + per_beta);
  }

  __device__ __forceinline__ void store_g_grad(int token) const {
    float total = 0;
    unrolled<kChunkWarps>([&](int warp) { total += sums_.passed[warp]; });
    total *= inputs_.decay_from_start(kTokens - 1);
#pragma unroll 8
    for (int i = 0; i < kTokens; ++i) {
      total += i < token ? sums_.written[0][i] + sums_.written[1][i] : sums_.log_decay_grads[i];
    }
    set(grads_.g, token, total);
  }

  __device__ __forceinline__ void add_pair_terms() {
    const Blocked<kTokens> f{shared_.after.pairs[0]}, e{shared_.after.pairs[1]};
    const auto add = [&](KeySums& sums, const Square& left, int kind, int other) {
      unrolled<kOwnKeySquares>([&](int k) {
        sums[k].template add_product<T>(
            left, inputs_.matrix(kind).right_transposed(other, key_square(k)));
      });
    };
    FUSED_OPS_NO_UNROLL
    for (int other = 0; other < kTokenSquares; ++other) {
      if (other <= row_) {
        add(queried_, f.left(row_, other), inputs_.kKeyRows, other);
        add(written_, e.left(row_, other), inputs_.kKeyRows, other);
      }
      if (other >= row_) {
        add(written_, f.left_transposed(other, row_), inputs_.kQueries, other);
        add(written_, e.left_transposed(other, row_), inputs_.kKeyRows, other);
      }
    }
  }

  // A normalized row does not change along itself, so that part of its gradient goes.
  __device__ __forceinline__ void store_rows(int kind, const Tokens& to, KeySums& sums) const {
    const TokenWriter writer(to, chunk_, head_, rule_.key_size);
    RowPair along, power;
    unrolled<2>([&](int r) {
      const float remainder = inputs_.remainders[kind][token(2 * r)];
      along[r] = rule_.normalizes ? sums_.radial[kind][token(2 * r)] * remainder * remainder : 0;
      power[r] = inputs_.powers[kind][token(2 * r)];
    });
    unrolled<kOwnKeySquares>([&](int k) {
      const Square own = inputs_.matrix(kind).left(row_, key_square(k));
      const int first = key_square(k) * kSquareSide;
      SquareSums::for_each([&](int e) {
        sums[k][e] = (sums[k][e] - along[e / 2 % 2] * element_of<T>(own, e)) * power[e / 2 % 2];
      });
      if (to.buffer.dtype != DType::kFloat32) {
        return writer.store(row_ * kSquareSide, first, sums[k].template rounded<T>());
      }
      unrolled<4>([&](int w) {
        const int feature = first + SquareSums::column(2 * w);
        if (token(2 * w) >= chunk_.size || feature >= rule_.key_size) return;
        const int64_t at = to.offset(chunk_.sequence.batch, chunk_.time() + token(2 * w), head_);
        store_pack<2>(reinterpret_cast<float*>(to.buffer.data) + at + feature,
                      [&](int i) { return sums[k][2 * w + i]; });
      });
    });
  }

  const DeltaRule& rule_;
  const DeltaGradients& grads_;
  const Chunk& chunk_;
  GradientsShared& shared_;
  ChunkInputs& inputs_;
  TokenSums& sums_;
  int head_, warp_, half_, row_;
  KeySums queried_, read_, written_;  // dO Sᵀ, X Sᵀ and U dS'ᵀ
  Array<SquareSums, kTokenSquares> pairs_;
  RowPair valued_{};
  float passed_ = 0;
};

template <class T>
__global__ void __launch_bounds__(kChunkThreads, 1)
    gradients_kernel(const __grid_constant__ DeltaRule rule,
                     const __grid_constant__ DeltaGradients grads, const Workspace workspace) {
  if constexpr (kIsAmpereCode) {
    await_earlier_kernels();
    const Chunk chunk = rule.sequences.chunk_in(blockIdx.x / rule.value_heads, kTokens);
    if (chunk.size == 0) return;
    ChunkGradients<T>(rule, grads, chunk)
        .run(workspace.scanned + int64_t{blockIdx.x} * workspace.value_steps);
  }
}

void find_gradients(Gpu gpu, const DeltaRule& rule, const DeltaGradients& grads,
                    const Workspace& workspace) {
  const uint32_t blocks = rule.sequences.slots(kTokens) * rule.value_heads;
  visit_dtype(Types<Half, BFloat16>{}, rule.q.buffer.dtype, [&]<class T>() {
    const Grid grid{blocks, kChunkThreads, sizeof(GradientsShared)};
    launch_with_much_memory(gpu, gradients_kernel<T>, grid, rule, grads, workspace);
  });
}

}  // namespace fused_ops::cuda::delta
