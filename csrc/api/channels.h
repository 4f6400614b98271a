// The kernels for images. Each tensor has a layout of its own, so a change of layout costs nothing.
//
// The large tensors have one dtype. Those with a value for each channel may have any that the
// arithmetic can read. Either all tensors are float64 or none is.
#pragma once

#include "core/backend.h"
#include "core/planes.h"
#include "math/group_norm.h"

namespace fused_ops {

// activation(group_norm(x + addends[0] + addends[1])). The last four planes may be absent.
struct GroupNorm {
  PlaneSizes sizes;
  int64_t groups;
  double eps;
  int activation;               // A position in math::Activations, or math::kNoActivation.
  math::GroupMoments* moments;  // By sample and group. The forward writes them.
  Planes x, weight, bias, addends[2];

  FUSED_OPS_INLINE int64_t group_channels() const { return sizes.channels / groups; }

  // In these methods, read(planes, offset) gives a value as a double.
  FUSED_OPS_CALLS_EITHER_SIDE
  template <class Read>
  FUSED_OPS_INLINE double addend(int64_t sample, int64_t channel, Read read) const {
    double sum = 0;
    for (const Planes& each : addends) sum += each ? read(each, each.offset(sample, channel)) : 0;
    return sum;
  }

  // A group's first value. Sums of the distances from it do not cancel, however large the mean.
  FUSED_OPS_CALLS_EITHER_SIDE
  template <class Read>
  FUSED_OPS_INLINE double pivot(int64_t sample, int64_t group, Read read) const {
    const int64_t first = group * group_channels();
    return read(x, x.offset(sample, first)) + addend(sample, first, read);
  }

  FUSED_OPS_CALLS_EITHER_SIDE
  template <class R, class Read>
  FUSED_OPS_INLINE math::Channel<R> channel(int64_t sample, int64_t group, int64_t index,
                                            Read read) const {
    return {moments[sample * groups + group], weight ? read(weight, weight.offset(0, index)) : 1,
            bias ? read(bias, bias.offset(0, index)) : 0, addend(sample, index, read)};
  }
};

void group_norm_forward(Cpu, const GroupNorm& norm, const Planes& result);
void group_norm_forward(Gpu, const GroupNorm& norm, const Planes& result);

// `x_grad` may be absent. `terms` gets each plane's part of the gradients of the weight, the bias
// and an addend. It is [3, samples, channels], dense, in the type of the arithmetic.
void group_norm_backward(Cpu, const GroupNorm& norm, const Planes& grad, const Planes& x_grad,
                         Buffer terms);
void group_norm_backward(Gpu, const GroupNorm& norm, const Planes& grad, const Planes& x_grad,
                         Buffer terms);

// activation((normalized + residual + biases[0] + biases[1]) * factor), where `normalized` is x
// after a batch norm with fixed statistics. All but x may be absent, that norm's parts too.
struct PlaneSum {
  PlaneSizes sizes;
  double factor;
  Planes x, residual, biases[2], result;
  Planes mean, variance, weight;
  double eps = 0;
  int activation = math::kNoActivation;

  // A channel's centre, scale and shift: x becomes (x - centre) * scale + shift.
  FUSED_OPS_CALLS_EITHER_SIDE
  template <class R, class Read>
  FUSED_OPS_INLINE Array<R, 3> terms(int64_t channel, Read read) const {
    const auto value = [&](const Planes& of, R absent) {
      return of ? R(read(of, of.offset(0, channel))) : absent;
    };
    const R scale = variance ? math::inverse_sqrt(value(variance, 1) + R(eps)) : 1;
    return {value(mean, 0), scale * value(weight, 1), value(biases[0], 0) + value(biases[1], 0)};
  }
};

void add_planes(Cpu, const PlaneSum& sum);
void add_planes(Gpu, const PlaneSum& sum);

// A norm across the channels of each position, for inference. It computes
// activation((x - mean) / max(sqrt(variance + eps), floor) * factor * weight + bias).
struct ChannelNorm {
  PlaneSizes sizes;
  bool is_centred;  // If false, the mean counts as 0.
  double eps, floor, factor;
  int activation;
  Planes x, weight, bias, result;

  template <class R>
  FUSED_OPS_INLINE R scale(R sum_of_squares) const {
    const R spread = ::sqrt(sum_of_squares / R(sizes.channels) + R(eps));
    return R(factor) / (spread < R(floor) ? R(floor) : spread);  // This order keeps a NaN.
  }

  // A channel's weight and bias.
  FUSED_OPS_CALLS_EITHER_SIDE
  template <class R, class Read>
  FUSED_OPS_INLINE Array<R, 2> parameters(int64_t channel, Read read) const {
    return {weight ? R(read(weight, weight.offset(0, channel))) : 1,
            bias ? R(read(bias, bias.offset(0, channel))) : 0};
  }
};

void normalize_channels(Cpu, const ChannelNorm& norm);
void normalize_channels(Gpu, const ChannelNorm& norm);

}  // namespace fused_ops
