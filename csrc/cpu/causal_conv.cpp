// A task takes a line of channels through one chunk of tokens.
#include "api/causal_conv.h"

#include <vector>

#include "cpu/common/rows.h"
#include "math/activations.h"

namespace fused_ops {
namespace cpu {
namespace {

constexpr int kLine = 256;

// It counts tokens from the chunk's first, so those before it are negative.
template <class R>
class Strip {
 public:
  explicit Strip(const CausalConvolution& convolution)
      : convolution_(convolution), kept_(convolution.width - 1) {}

  // Calls visit(strip, slot) on several threads.
  template <class Visit>
  static void share(const CausalConvolution& convolution, Visit visit) {
    const int64_t across = ceil_div(convolution.channels, kLine);
    const int64_t tokens = std::clamp<int64_t>(convolution.sequences.times, 1, kConvolutionChunk);
    const int64_t tasks = across * convolution.sequences.slots(kConvolutionChunk);
    parallel_for(tasks, ceil_div(kGrain, kLine * tokens), [&](int64_t begin, int64_t end) {
      Strip strip(convolution);
      for (int64_t task = begin; task < end; ++task) {
        strip.chunk = convolution.sequences.chunk_in(task / across, kConvolutionChunk);
        strip.channel = task % across * kLine;
        strip.size = std::min<int64_t>(convolution.channels - strip.channel, kLine);
        visit(strip, task / across);
      }
    });
  }

  // An absent tensor gives zeros.
  void read(const Tokens& from, int64_t batch, int64_t time, R* line) const {
    if (!from) return (void)std::fill_n(line, size, 0);
    gather(from.buffer, from.offset(batch, time, 0, channel), from.feature_stride, size, line);
  }

  void write(const R* line, const Tokens& to, int64_t batch, int64_t time) const {
    if (to) scatter(line, size, to.buffer, to.offset(batch, time, 0, channel), to.feature_stride);
  }

  // Those before the sequence's start are the initial state's.
  void read_input(int64_t token, R* line) const {
    const int64_t place = chunk.first + token;
    if (place >= 0) return read(convolution_.x, chunk.sequence.batch, chunk.time() + token, line);
    read(convolution_.state, chunk.sequence.index, place + kept_, line);
  }

  // Loads the parameters, and the inputs for so many results.
  void start(int tokens) {
    lines_.resize((2 * kept_ + 2 + tokens) * kLine);
    for (int tap = 0; tap <= kept_; ++tap) read(convolution_.weight, 0, tap, weight(tap));
    read(convolution_.bias, 0, 0, weight(kept_ + 1));
    for (int token = -kept_; token < tokens; ++token) read_input(token, input(token));
  }

  R* weight(int tap) { return &lines_[tap * kLine]; }
  R* input(int token) { return weight(2 * kept_ + 2 + token); }

  void add_product(const R* a, const R* b, R* sums) const {
    for_each_column(size, [=](int64_t c) { sums[c] += a[c] * b[c]; });
  }

  // A token's result before the activation.
  void convolve(int token, R* sums) {
    std::copy_n(weight(kept_ + 1), size, sums);
    for (int tap = 0; tap <= kept_; ++tap)
      add_product(weight(tap), input(token + tap - kept_), sums);
  }

  Chunk chunk;
  int64_t channel;
  int size;

 private:
  const CausalConvolution& convolution_;
  int kept_;
  std::vector<R> lines_;
};

template <class R>
void forward(const CausalConvolution& convolution, const Tokens& result,
             const Tokens& final_state) {
  Strip<R>::share(convolution, [&](Strip<R>& strip, int64_t) {
    const Chunk& chunk = strip.chunk;
    if (!chunk.exists()) return;
    R line[kLine], *const sums = line;
    strip.start(chunk.size);
    for (int token = 0; token < chunk.size; ++token) {
      strip.convolve(token, sums);
      math::visit_optional_activation(convolution.activation, [&]<class Activation>(Activation) {
        for_each_column(strip.size, [=](int64_t c) {
          sums[c] = Activation::template value<kPrecisionOf<R>>(sums[c]);
        });
      });
      strip.write(sums, result, chunk.sequence.batch, chunk.time() + token);
    }
    for (int i = 0; chunk.first == 0 && i + 1 < convolution.width; ++i) {
      strip.read_input(chunk.sequence.length + i + 1 - convolution.width, line);
      strip.write(line, final_state, chunk.sequence.index, i);
    }
  });
}

template <class R>
void backward(const CausalConvolution& convolution, const ConvolutionGradients& grads) {
  const int kept = convolution.width - 1;
  Strip<R>::share(convolution, [&](Strip<R>& strip, int64_t slot) {
    const Chunk& chunk = strip.chunk;
    const auto partials = [&](int row) {
      const int64_t at = (slot * (kept + 2) + row) * convolution.channels + strip.channel;
      return reinterpret_cast<R*>(grads.partials) + at;
    };
    for (int row = 0; grads.partials && row < kept + 2; ++row) {
      std::fill_n(partials(row), strip.size, 0);
    }
    if (!chunk.exists()) return;

    // An input's gradient needs those of the results after it, also beyond the chunk.
    const int64_t left = chunk.sequence.length - chunk.first;
    const int tokens = std::min<int64_t>(left, chunk.size + kept);
    const std::unique_ptr<R[]> inner_grads(new R[tokens * kLine]);
    R line[kLine], *const sums = line;
    strip.start(tokens);
    for (int token = 0; token < tokens; ++token) {
      R* const inner = &inner_grads[token * kLine];
      strip.convolve(token, sums);
      strip.read(grads.result, chunk.sequence.batch, chunk.time() + token, inner);
      math::visit_optional_activation(convolution.activation, [&]<class Activation>(Activation) {
        for_each_column(strip.size, [=](int64_t c) {
          inner[c] *= Activation::template evaluate<kPrecisionOf<R>>(sums[c]).slope;
        });
      });
      if (!grads.partials || token >= chunk.size) continue;
      for (int tap = 0; tap <= kept; ++tap) {
        strip.add_product(inner, strip.input(token + tap - kept), partials(tap));
      }
      for_each_column(strip.size,
                      [=, bias = partials(kept + 1)](int64_t c) { bias[c] += inner[c]; });
    }
    for (int token = chunk.first == 0 ? -kept : 0; token < chunk.size; ++token) {
      const int64_t in_final_state = token - (left - kept);
      strip.read(in_final_state >= 0 ? grads.final_state : Tokens{}, chunk.sequence.index,
                 in_final_state, sums);
      for (int later = std::max(token, 0); later < std::min(token + kept + 1, tokens); ++later) {
        strip.add_product(strip.weight(token + kept - later), &inner_grads[later * kLine], sums);
      }
      if (token < 0) strip.write(sums, grads.state, chunk.sequence.index, token + kept);
      if (token >= 0) strip.write(sums, grads.x, chunk.sequence.batch, chunk.time() + token);
    }
  });
}

}  // namespace
}  // namespace cpu

void convolve(Cpu, const CausalConvolution& convolution, const Tokens& result,
              const Tokens& final_state) {
  visit_arithmetic(convolution.x.buffer.dtype,
                   [&]<class R>() { cpu::forward<R>(convolution, result, final_state); });
}

void differentiate(Cpu, const CausalConvolution& convolution, const ConvolutionGradients& grads) {
  visit_arithmetic(convolution.x.buffer.dtype,
                   [&]<class R>() { cpu::backward<R>(convolution, grads); });
}

}  // namespace fused_ops
