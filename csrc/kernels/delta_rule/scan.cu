// Takes states through their sequences, a chunk at a time. A warp holds 16 columns of a state, as
// rows of its transpose, and needs nothing from other warps.
//
// The backward runs the forward again for the states and the updates U = T Z. Then, from the end:
//   dZ = Nᵀ d result + W d next S       dS = c_64 d next S + Q'ᵀ d result + K'ᵀ dZ
#include "api/delta_rule.h"
#include "kernels/delta_rule/chunk.cuh"

namespace fused_ops {
namespace cuda::delta {

constexpr int kScanThreads = kScanValues / kSquareSide * kWarpSize;

enum class Pass { kResults, kStates, kStateGradients };

struct Scan {
  DeltaRule rule;
  Workspace workspace;
  Tokens values, result;  // In the last pass, the former is the result's gradient.
  char *first_state, *last_state;
};

// A chunk comes through shared memory in two halves, and three halves fit there.
struct FirstHalf {
  char reader[kKeysBytes];  // What the state is multiplied by first: K', or Wᵀ in the last pass.
  char n[kPairsBytes], values[kPairsBytes];
  ScanScalars scalars;
};

struct SecondHalf {
  char queries[kKeysBytes];  // T's two parts in their place, where no result is wanted.
  char writer[kKeysBytes];   // The other one of K' and Wᵀ.
};

constexpr int kSlots = 3;
union alignas(128) Slot {
  FirstHalf first;
  SecondHalf second;
};

using State = Array<SquareSums, kKeySquares>;
using TokenSquares = Array<Square, kTokenSquares>;

template <class T, Pass kPass>
class Scanner {
 public:
  __device__ __forceinline__ explicit Scanner(const Scan& scan)
      : scan_(scan), slots_(dynamic_shared<Slot[kSlots]>()), warp_(threadIdx.x / kWarpSize) {
    const DeltaRule& rule = scan.rule;
    const uint32_t parts = scan.workspace.value_steps * kValueStep / kScanValues;
    const uint32_t state = blockIdx.x / parts;
    first_value_ = blockIdx.x % parts * kScanValues, head_ = state % rule.value_heads;
    sequence_ = rule.sequences.at(state / rule.value_heads);
    first_slot_ = rule.sequences.first_slot(sequence_.index, kTokens);
    chunks_ = (sequence_.length + kTokens - 1) / kTokens;
  }

  __device__ __forceinline__ void run() {
    start_first_half(0, slots_[0].first), start_second_half(0, slots_[1].second);
    for_each_stored(scan_.first_state, [](float& own, float* stored) { own = *stored; });
    int slot = 0;
    const auto slot_after = [&](int count) -> Slot& { return slots_[(slot + count) % kSlots]; };
    FUSED_OPS_NO_UNROLL
    for (int step = 0; step < chunks_; ++step, slot = (slot + 2) % kSlots) {
      // Each wait also shows that all warps have left the slot which is filled next.
      await_copies<1>();
      start_first_half(step + 1, slot_after(2).first);
      run_chunk(step, slot_after(0).first, slot_after(1).second, [&] {
        await_copies<1>();
        start_second_half(step + 1, slot_after(0).second);
      });
    }
    for_each_stored(scan_.last_state, [](float& own, float* stored) { *stored = own; });
  }

 private:
  static constexpr bool kIsReversed = kPass == Pass::kStateGradients;

  __device__ __forceinline__ int number_of(int step) const {
    return kIsReversed ? chunks_ - 1 - step : step;
  }

  __device__ __forceinline__ int64_t index_of(int step) const {
    return (first_slot_ + number_of(step)) * scan_.rule.value_heads + head_;
  }

  __device__ __forceinline__ Chunk chunk_of(int step) const {
    const int64_t first = int64_t{number_of(step)} * kTokens;
    return {sequence_, first, int(min(sequence_.length - first, int64_t{kTokens}))};
  }

  __device__ __forceinline__ void start_first_half(int step, FirstHalf& to) const {
    if (step < chunks_) {
      const Prepared& from = scan_.workspace.prepared[index_of(step)];
      start_copies<kScanThreads, kKeysBytes>(to.reader,
                                             kIsReversed ? from.w_transposed : from.keys);
      if (kPass != Pass::kStates) start_copies<kScanThreads, kPairsBytes>(to.n, from.n);
      start_copies<kScanThreads, sizeof(ScanScalars)>(reinterpret_cast<char*>(&to.scalars),
                                                      reinterpret_cast<const char*>(&from.scalars));
      start_token_copies<kScanThreads>(Blocked<kScanValues>{to.values}, scan_.values,
                                       chunk_of(step), head_, first_value_, scan_.rule.value_size);
    }
    end_copy_group();
  }

  __device__ __forceinline__ void start_second_half(int step, SecondHalf& to) const {
    if (step < chunks_) {
      const Prepared& from = scan_.workspace.prepared[index_of(step)];
      start_copies<kScanThreads, kKeysBytes>(
          to.queries, kPass == Pass::kStates ? scan_.workspace.inverses[index_of(step)].parts[0]
                                             : from.queries);
      start_copies<kScanThreads, kKeysBytes>(to.writer,
                                             kIsReversed ? from.keys : from.w_transposed);
    }
    end_copy_group();
  }

  template <class Use>
  __device__ __forceinline__ void for_each_stored(char* states, Use use) {
    if (!states) return;
    const DeltaRule& rule = scan_.rule;
    float* own = reinterpret_cast<float*>(states) + rule.state_offset(sequence_.index, head_);
    const int first_key = SquareSums::column(0),
              first_value = first_value_ + warp_ * kSquareSide + loaded_row();
    own += first_key * rule.value_size + first_value;
    // Both sizes are multiples of 8, so each block of 8 by 8 exists either whole or not at all.
    unrolled<2 * kKeySquares>([&](int block) {
      if (8 * block >= rule.key_size) return;
      unrolled<4>([&](int e) {
        float* const stored = own + (8 * block + e % 2) * rule.value_size + e / 2 * 8;
        if (first_value + e / 2 * 8 < rule.value_size)
          use(state_[block / 2][block % 2 * 4 + e], stored);
      });
    });
  }

  // Calls use(row, column) for the squares of a lower triangular matrix of pairs of tokens.
  template <class Use>
  static __device__ __forceinline__ void for_each_lower(Use use) {
    unrolled<kTokenSquares>([&](int column) {
      unrolled<kTokenSquares>([&](int row) {
        if (column <= row) use(row, column);
      });
    });
  }

  // Calls use(token square, key square). Neighbouring calls differ in the first, or in the second.
  template <bool kTokensChangeFirst, class Use>
  static __device__ __forceinline__ void for_each_pair(Use use) {
    unrolled<kTokenSquares * kKeySquares>([&](int i) {
      kTokensChangeFirst ? use(i % kTokenSquares, i / kTokenSquares)
                         : use(i / kKeySquares, i % kKeySquares);
    });
  }

  // `await_second` must come between the uses of the two halves.
  template <class Await>
  __device__ __forceinline__ void run_chunk(int step, FirstHalf& first, SecondHalf& second,
                                            Await await_second) {
    constexpr int kRowsOfStep = kValueStep / kSquareSide;
    Scanned* const scanned = scan_.workspace.scanned +
                             index_of(step) * scan_.workspace.value_steps +
                             first_value_ / kValueStep + warp_ / kRowsOfStep;
    const int row = warp_ % kRowsOfStep;
    Array<Square, kKeySquares> state;
    const float decay = first.scalars.decay;
    unrolled<kKeySquares>([&](int k) {
      state[k] = state_[k].template rounded<T>();
      SquareSums::for_each([&](int e) { state_[k][e] *= decay; });
      if (kPass == Pass::kResults) return;
      Blocked<kKeys>{kIsReversed ? scanned->next_state_grad : scanned->state}.store(row, k,
                                                                                    state[k]);
    });

    // The transpose of Z, or of its gradient.
    TokenSquares values, z;
    Array<SquareSums, kTokenSquares> sums{};
    const Blocked<kTokens> n{first.n};
    unrolled<kTokenSquares>([&](int t) {
      values[t] = Blocked<kScanValues>{first.values}.left_transposed(t, warp_);
      if (kIsReversed) return;
      SquareSums::for_each([&](int e) {
        sums[t][e] = element_of<T>(values[t], e) *
                     first.scalars.beta[t * kSquareSide + SquareSums::column(e)];
      });
    });
    if constexpr (kIsReversed) {
      for_each_lower([&](int i, int j) {
        sums[j].template add_product<T>(values[i], n.right_transposed(i, j));
      });
    }
    for_each_pair<true>([&](int t, int k) {
      sums[t].template add_product<T>(
          state[k], kIsReversed ? Blocked<kTokens>{first.reader}.right_transposed(k, t)
                                : Blocked<kKeys>{first.reader}.right(t, k));
    });
    unrolled<kTokenSquares>([&](int t) { z[t] = sums[t].template rounded<T>(), sums[t] = {}; });
    if constexpr (kPass == Pass::kResults) {
      for_each_lower([&](int i, int j) { sums[i].template add_product<T>(z[j], n.right(i, j)); });
    }

    await_second();
    const Blocked<kKeys> queries{second.queries};
    if constexpr (kPass == Pass::kResults) {
      for_each_pair<true>(
          [&](int t, int k) { sums[t].template add_product<T>(state[k], queries.right(t, k)); });
    } else if constexpr (kPass == Pass::kStates) {
      unrolled<2>([&](int part) {
        const Blocked<kTokens> inverse{second.queries + part * kPairsBytes};
        for_each_lower(
            [&](int i, int j) { sums[i].template add_product<T>(z[j], inverse.right(i, j)); });
      });
    } else {
      for_each_pair<false>([&](int t, int k) {
        state_[k].template add_product<T>(values[t], queries.right_transposed(t, k));
      });
    }
    for_each_pair<false>([&](int t, int k) {
      state_[k].template add_product<T>(
          z[t], kIsReversed ? Blocked<kKeys>{second.writer}.right_transposed(t, k)
                            : Blocked<kTokens>{second.writer}.right(k, t));
    });

    const TokenWriter writer(scan_.result, chunk_of(step), head_, scan_.rule.value_size);
    unrolled<kTokenSquares>([&](int t) {
      if constexpr (kPass == Pass::kResults) {
        writer.store(t * kSquareSide, first_value_ + warp_ * kSquareSide,
                     transposed(sums[t].template rounded<T>()));
      } else if constexpr (kPass == Pass::kStates) {
        const auto parts = sums[t].template in_two_parts<T>();
        unrolled<2>(
            [&](int part) { Blocked<kTokens>{scanned->updates[part]}.store(row, t, parts[part]); });
      } else {
        Blocked<kTokens>{scanned->z_grad}.store(row, t, z[t]);
      }
    });
  }

  const Scan& scan_;
  Slot (&slots_)[kSlots];
  int warp_, first_value_, head_, chunks_;
  Sequence sequence_;
  int64_t first_slot_;
  State state_;
};

template <class T, Pass kPass>
__global__ void __launch_bounds__(kScanThreads, 1) scan_kernel(const __grid_constant__ Scan scan) {
  if constexpr (kIsAmpereCode) {
    await_earlier_kernels();
    Scanner<T, kPass>(scan).run();
  }
}

template <Pass kPass>
void run_scan(Gpu gpu, const Scan& scan) {
  const DeltaRule& rule = scan.rule;
  const uint32_t blocks =
      rule.sequences.count * rule.value_heads * ceil_div(rule.value_size, kScanValues);
  visit_dtype(Types<Half, BFloat16>{}, rule.q.buffer.dtype, [&]<class T>() {
    const Grid grid{blocks, kScanThreads, sizeof(Slot[kSlots]), /*cluster=*/1,
                    /*starts_early=*/false};
    launch_with_much_memory(gpu, scan_kernel<T, kPass>, grid, scan);
  });
}

// Calls run(workspace) once the chunks are prepared.
template <class Run>
void with_prepared_chunks(Gpu gpu, const DeltaRule& rule, bool is_backward, Run run) {
  const int64_t count = rule.sequences.slots(kTokens) * rule.value_heads;
  const int steps = round_up(rule.value_size, kScanValues) / kValueStep;
  const size_t more = is_backward ? sizeof(Inverse) + steps * sizeof(Scanned) : 0;
  const auto memory = gpu.allocate(gpu.device, count * (sizeof(Prepared) + more));
  Workspace workspace{.prepared = reinterpret_cast<Prepared*>(memory.get()), .value_steps = steps};
  if (is_backward) {
    workspace.inverses = reinterpret_cast<Inverse*>(workspace.prepared + count);
    workspace.scanned = reinterpret_cast<Scanned*>(workspace.inverses + count);
  }
  prepare_chunks(gpu, rule, workspace);
  run(workspace);
}

}  // namespace cuda::delta

void scan_chunks(Gpu gpu, const DeltaRule& rule, const DeltaResults& results) {
  using namespace cuda::delta;
  with_prepared_chunks(gpu, rule, /*is_backward=*/false, [&](const Workspace& workspace) {
    run_scan<Pass::kResults>(
        gpu, {rule, workspace, rule.v, results.result, rule.initial_state, results.final_state});
  });
}

void scan_chunks_backward(Gpu gpu, const DeltaRule& rule, const DeltaGradients& grads) {
  using namespace cuda::delta;
  with_prepared_chunks(gpu, rule, /*is_backward=*/true, [&](const Workspace& workspace) {
    run_scan<Pass::kStates>(gpu, {rule, workspace, rule.v, {}, rule.initial_state, nullptr});
    run_scan<Pass::kStateGradients>(
        gpu, {rule, workspace, grads.result, {}, grads.final_state, grads.initial_state});
    find_gradients(gpu, rule, grads, workspace);
  });
}

}  // namespace fused_ops
