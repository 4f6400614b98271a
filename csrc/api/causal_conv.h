// The causal depthwise convolution. Either all tensors are float64 or none is.
#pragma once

#include "core/backend.h"
#include "core/sequences.h"

namespace fused_ops {

constexpr int kMostTaps = 16;

// The backward leaves a row of partial sums for each slot of this many tokens.
constexpr int kConvolutionChunk = 64;

// A state's batch is its sequence, and its times are the width - 1 inputs before that.
struct CausalConvolution {
  Sequences sequences;
  int64_t channels;
  int width, activation;          // The latter is a position in math::Activations, or none.
  Tokens x, weight, bias, state;  // The weight's times are its taps. The last two may be absent.
};

// `result` has the dtype of x.
void convolve(Cpu, const CausalConvolution& convolution, const Tokens& result,
              const Tokens& final_state);
void convolve(Gpu, const CausalConvolution& convolution, const Tokens& result,
              const Tokens& final_state);

// `result` and `x` have the dtype of x. Only `result` is sure to be present.
struct ConvolutionGradients {
  Tokens result, final_state, x, state;
  // By slot, then by tap with the bias last, then by channel, in the type of the arithmetic.
  char* partials;
};

void differentiate(Cpu, const CausalConvolution& convolution, const ConvolutionGradients& grads);
void differentiate(Gpu, const CausalConvolution& convolution, const ConvolutionGradients& grads);

}  // namespace fused_ops
