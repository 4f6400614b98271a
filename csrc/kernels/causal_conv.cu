// A thread takes a few channels through one chunk of tokens, and keeps the latest in registers.
#include "api/causal_conv.h"
#include "kernels/common/floats.cuh"
#include "kernels/common/launch.cuh"
#include "math/activations.h"

namespace fused_ops {
namespace cuda {

constexpr int kConvolutionThreads = 128, kUsualTaps = 4;

// With one channel, T is the type of the arithmetic, and tensors have any dtype and strides.
// Without kIsFull, the convolution may be narrower, and then uses the last of the kTaps.
template <class T, int kChannels, int kTaps, bool kIsFull = false>
class Strip {
 public:
  using R = RealOf<T>;
  using Values = Array<R, kChannels>;
  using Window = Array<Values, kTaps>;  // The latest token is last.
  using Held = Pack<T, kChannels>;
  static constexpr int kWidth = kChannels, kWindow = kTaps;
  static constexpr int kAtOnce = kChannels == 1 ? 1 : 16 / sizeof(T);  // Tokens loaded together.
  static constexpr Precision kPrecision = kPrecisionOf<T>;

  __device__ __forceinline__ explicit Strip(const CausalConvolution& convolution)
      : unused_taps(kIsFull ? 0 : kTaps - convolution.width), convolution_(convolution) {
    constexpr int kBlockChannels = kConvolutionThreads * kChannels;
    const uint32_t across = (convolution.channels + kBlockChannels - 1) / kBlockChannels;
    slot = blockIdx.x / across;
    channel = int64_t(blockIdx.x % across) * kBlockChannels + threadIdx.x * kChannels;
    chunk = convolution.sequences.chunk_in(slot, kConvolutionChunk);
  }

  // One element at a time, from a tensor of any dtype. An absent one gives zeros.
  __device__ __forceinline__ Values read(const Tokens& from, int64_t batch, int64_t time) const {
    Values values{};
    if (!from) return values;
    Floats<R>(from.buffer.data, from.buffer.dtype).visit([&](auto* elements) {
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        values[c] = load_pack<1>(elements + from.offset(batch, time, 0, channel + c)).get(0);
      }
    });
    return values;
  }

  __device__ __forceinline__ void write(const Tokens& to, int64_t batch, int64_t time,
                                        const Values& values) const {
    if (!to) return;
    Floats<R>(to.buffer.data, to.buffer.dtype).visit([&](auto* elements) {
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        store_pack<1>(elements + to.offset(batch, time, 0, channel + c),
                      [&](int) { return values[c]; });
      }
    });
  }

  // These two count tokens from the chunk's first.
  __device__ __forceinline__ Held load(const Tokens& from, int64_t token) const {
    if constexpr (kChannels == 1) {
      return {read(from, chunk.sequence.batch, chunk.time() + token)[0]};
    } else {
      return load_pack<kChannels>(first_of(from) + token * from.time_stride);
    }
  }

  __device__ __forceinline__ void store(const Tokens& to, int token, const Values& values) const {
    if constexpr (kChannels == 1) {
      write(to, chunk.sequence.batch, chunk.time() + token, values);
    } else if (to) {
      store_pack<kChannels>(first_of(to) + token * to.time_stride,
                            [&](int c) { return values[c]; });
    }
  }

  // The input at a place in the sequence. Those before its start are the initial state's.
  __device__ __forceinline__ Values input(int64_t place) const {
    if (place >= 0) return widened<R>(load(convolution_.x, place - chunk.first));
    return read(convolution_.state, chunk.sequence.index, place + convolution_.width - 1);
  }

  // Loads the parameters, and the inputs before the chunk. A load inside a branch would have to
  // arrive before the next one starts, so the usual case has few branches.
  __device__ __forceinline__ void start() {
    Array<Held, kTaps> before{};
#pragma unroll
    for (int tap = 1; tap < kTaps; ++tap) {
      if (chunk.first > 0) before[tap] = load(convolution_.x, tap - kTaps);
    }
    const Tokens& weight = convolution_.weight;
    Floats<R>(weight.buffer.data, weight.buffer.dtype).visit([&](auto* elements) {
#pragma unroll
      for (int i = 0; i < kTaps * kChannels; ++i) {
        const int tap = i / kChannels, c = i % kChannels;
        const int64_t at = weight.offset(0, max(tap - unused_taps, 0), 0, channel + c);
        weights[tap][c] = load_pack<1>(elements + at).get(0);
      }
    });
    bias_ = read(convolution_.bias, 0, 0);
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) window[tap] = widened<R>(before[tap]);
    if (chunk.first > 0 || !convolution_.state) return;
    FUSED_OPS_NO_UNROLL
    for (int place = 1 - convolution_.width; place < 0; ++place) push(window, input(place));
  }

  static __device__ __forceinline__ void push(Window& window, const Values& latest) {
#pragma unroll
    for (int tap = 0; tap + 1 < kTaps; ++tap) window[tap] = window[tap + 1];
    window[kTaps - 1] = latest;
  }

  // Calls use(tap, c). An unused tap is left out, since zero times a NaN would spread that.
  template <class Use>
  __device__ __forceinline__ void for_each_weight(Use use) const {
#pragma unroll
    for (int i = 0; i < kTaps * kChannels; ++i) {
      if (i / kChannels >= unused_taps) use(i / kChannels, i % kChannels);
    }
  }

  // Moves a window on by one token, and gives that token's result before the activation.
  __device__ __forceinline__ Values convolved(Window& inputs, const Held& x) const {
    push(inputs, widened<R>(x));
    Values sums = bias_;
    for_each_weight([&](int tap, int c) { sums[c] += weights[tap][c] * inputs[tap][c]; });
    return sums;
  }

  Chunk chunk;
  int64_t slot, channel;
  const int unused_taps;
  Window window, weights;

 private:
  __device__ __forceinline__ T* first_of(const Tokens& tokens) const {
    return reinterpret_cast<T*>(tokens.buffer.data) +
           tokens.offset(chunk.sequence.batch, chunk.time()) + channel;
  }

  const CausalConvolution& convolution_;
  Values bias_;
};

template <class Strip>
__global__ void __launch_bounds__(kConvolutionThreads, sizeof(typename Strip::R) == 4 ? 4 : 2)
    convolve_kernel(const __grid_constant__ CausalConvolution convolution,
                    const __grid_constant__ Tokens result,
                    const __grid_constant__ Tokens final_state) {
  constexpr int kAtOnce = Strip::kAtOnce;
  await_earlier_kernels();
  Strip strip(convolution);
  const Chunk& chunk = strip.chunk;
  if (!chunk.exists() || strip.channel >= convolution.channels) return;
  Array<typename Strip::Held, kAtOnce> next{};
  const auto load = [&](int first) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i < chunk.size) next[i] = strip.load(convolution.x, first + i);
    }
  };
  load(0);
  strip.start();
  FUSED_OPS_NO_UNROLL
  for (int first = 0; first < chunk.size; first += kAtOnce) {
    const auto x = next;
    load(first + kAtOnce);
    Array<typename Strip::Values, kAtOnce> sums;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) sums[i] = strip.convolved(strip.window, x[i]);
    math::visit_optional_activation(convolution.activation, [&]<class Activation>(Activation) {
#pragma unroll
      for (int i = 0; i < kAtOnce * Strip::kWidth; ++i) {
        auto& sum = sums[i / Strip::kWidth][i % Strip::kWidth];
        sum = Activation::template value<Strip::kPrecision>(sum);
      }
    });
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i < chunk.size) strip.store(result, first + i, sums[i]);
    }
  }
  FUSED_OPS_NO_UNROLL
  for (int i = 0; chunk.first == 0 && i + 1 < convolution.width; ++i) {
    const int64_t place = chunk.sequence.length + i + 1 - convolution.width;
    strip.write(final_state, chunk.sequence.index, i, strip.input(place));
  }
}

// An input's gradient needs those of the results after it, so a strip runs on beyond its chunk.
template <class Strip>
__global__ void __launch_bounds__(kConvolutionThreads, sizeof(typename Strip::R) == 4 ? 3 : 2)
    differentiate_kernel(const __grid_constant__ CausalConvolution convolution,
                         const __grid_constant__ ConvolutionGradients grads) {
  using R = typename Strip::R;
  using Values = typename Strip::Values;
  constexpr int kAtOnce = (Strip::kAtOnce + 1) / 2, kTaps = Strip::kWindow, kWidth = Strip::kWidth;
  await_earlier_kernels();
  Strip strip(convolution);
  const Chunk& chunk = strip.chunk;
  if (strip.channel >= convolution.channels) return;
  const int kept = convolution.width - 1, end = chunk.exists() ? chunk.size + kTaps - 1 : 0;
  const int left = min(chunk.sequence.length - chunk.first, int64_t{2 * kConvolutionChunk});
  const int loaded = min(left, end);
  Array<typename Strip::Held, kAtOnce> next_x{}, next_grads{};
  const auto load = [&](int first) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i >= loaded) continue;
      next_x[i] = strip.load(convolution.x, first + i);
      next_grads[i] = strip.load(grads.result, first + i);
    }
  };
  // Whether some of the chunk's gradients are a state's, or get a part from one.
  const bool has_states =
      (grads.state && chunk.first == 0) || (grads.final_state && chunk.size > left - kept);
  typename Strip::Window inner_grads{}, weight_grads{};
  Values bias_grad{};
  load(0);
  if (chunk.exists()) strip.start();
  FUSED_OPS_NO_UNROLL
  for (int first = 0; first < end; first += kAtOnce) {
    const auto x = next_x, result_grads = next_grads;
    load(first + kAtOnce);
    Array<Values, kAtOnce> slopes;
    auto ahead = strip.window;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) slopes[i] = strip.convolved(ahead, x[i]);
    math::visit_optional_activation(convolution.activation, [&]<class Activation>(Activation) {
#pragma unroll
      for (int i = 0; i < kAtOnce * kWidth; ++i) {
        R& own = slopes[i / kWidth][i % kWidth];
        own = Activation::template evaluate<Strip::kPrecision>(own).slope;
      }
    });
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      Values inner, sums{};
#pragma unroll
      for (int c = 0; c < kWidth; ++c) {
        inner[c] = first + i < loaded ? slopes[i][c] * result_grads[i].get(c) : 0;
      }
      Strip::push(inner_grads, inner), Strip::push(strip.window, widened<R>(x[i]));
      if (first + i < chunk.size) {
        strip.for_each_weight(
            [&](int tap, int c) { weight_grads[tap][c] += inner[c] * strip.window[tap][c]; });
#pragma unroll
        for (int c = 0; c < kWidth; ++c) bias_grad[c] += inner[c];
      }
      strip.for_each_weight([&](int tap, int c) {
        sums[c] += strip.weights[tap][c] * inner_grads[kTaps - 1 - tap][c];
      });
      const int token = first + i - (kTaps - 1);
      if (has_states && token < chunk.size && token >= (chunk.first == 0 ? -kept : 0)) {
        if (token >= left - kept) {
          const Values more =
              strip.read(grads.final_state, chunk.sequence.index, token - (left - kept));
#pragma unroll
          for (int c = 0; c < kWidth; ++c) sums[c] += more[c];
        }
        if (token < 0) strip.write(grads.state, chunk.sequence.index, token + kept, sums);
      }
      if (token >= 0 && token < chunk.size) strip.store(grads.x, token, sums);
    }
  }
  if (!grads.partials) return;
  const auto put = [&](int row, const Values& sums) {
    const int64_t at = (strip.slot * (kept + 2) + row) * convolution.channels + strip.channel;
    store_pack<kWidth>(reinterpret_cast<R*>(grads.partials) + at, [&](int c) { return sums[c]; });
  };
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
    if (tap >= strip.unused_taps) put(tap - strip.unused_taps, weight_grads[tap]);
  }
  put(kept + 1, bias_grad);
}

// Calls visit<Strip>(grid). `others` have the dtype of x, or are absent.
template <class Visitor>
void visit_strips(const CausalConvolution& convolution, std::initializer_list<Tokens> others,
                  Visitor&& visit) {
  constexpr int kPacked = 4;
  bool is_packed = convolution.width <= kUsualTaps && convolution.channels % kPacked == 0 &&
                   convolution.x.aligns_to(kPacked);
  for (const Tokens& each : others) is_packed &= !each || each.aligns_to(kPacked);
  const auto run = [&]<class Strip>() {
    const int64_t across = ceil_div(convolution.channels, kConvolutionThreads * Strip::kWidth);
    const uint32_t blocks = across * convolution.sequences.slots(kConvolutionChunk);
    visit.template operator()<Strip>(Grid{blocks, kConvolutionThreads});
  };
  visit_float(convolution.x.buffer.dtype, [&]<class T>() {
    if constexpr (sizeof(T) == 2) {
      const bool is_full = is_packed && convolution.width == kUsualTaps;
      if (is_full)
        return run.template operator()<Strip<T, kPacked, kUsualTaps, /*kIsFull=*/true>>();
    }
    if constexpr (sizeof(T) < 8) {
      if (is_packed) return run.template operator()<Strip<T, kPacked, kUsualTaps>>();
    }
    run.template operator()<Strip<RealOf<T>, 1, kMostTaps>>();
  });
}

}  // namespace cuda

void convolve(Gpu gpu, const CausalConvolution& convolution, const Tokens& result,
              const Tokens& final_state) {
  using namespace cuda;
  visit_strips(convolution, {result}, [&]<class Strip>(Grid grid) {
    launch(gpu, convolve_kernel<Strip>, grid, convolution, result, final_state);
  });
}

void differentiate(Gpu gpu, const CausalConvolution& convolution,
                   const ConvolutionGradients& grads) {
  using namespace cuda;
  visit_strips(convolution, {grads.result, grads.x}, [&]<class Strip>(Grid grid) {
    launch(gpu, differentiate_kernel<Strip>, grid, convolution, grads);
  });
}

}  // namespace fused_ops
