#include <vector>

#include "api/channels.h"
#include "cpu/channels/lines.h"

namespace fused_ops {
namespace cpu {
namespace {

// For contiguous images. A task has a line of positions, and goes through the channels.
template <class R>
void normalize_lines(const ChannelNorm& norm, const R* weights, const R* biases) {
  const auto [samples, channels, positions] = norm.sizes;
  const int64_t lines = ceil_div(positions, kLine);
  parallel_for(samples * lines, ceil_div(kGrain, channels * kLine), [&](auto begin, auto end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = task % lines * kLine;
      const int size = std::min<int64_t>(positions - first, kLine);
      Line<R> scratch, mean_line{}, scale_line;
      R *const means = mean_line.data(), *const scales = scale_line.data();
      const auto for_each_channel = [&](auto use) {
        for (int64_t channel = 0; channel < channels; ++channel) {
          const Place<R, false> place{task / lines, channel, first, size};
          use(place, place.read(norm.x, scratch));
        }
      };
      const auto sum_of = [&](auto term) {
        Line<double> line{};
        for_each_channel([&, sums = line.data()](const auto&, const R* x) {
          for_each_column(size, [=](int64_t i) { sums[i] += term(x[i] - means[i]); });
        });
        return line;
      };
      if (norm.is_centred) {
        const Line<double> sums = sum_of([](R x) { return x; });
        for (int i = 0; i < size; ++i) means[i] = sums[i] / norm.sizes.channels;
      }
      const Line<double> squares = sum_of([](R x) { return x * x; });
      for (int i = 0; i < size; ++i) scales[i] = norm.scale(squares[i]);
      for_each_channel([&](const auto& place, const R* x) {
        const R weight = weights[place.channel], bias = biases[place.channel];
        place.write_activated(norm.result, norm.activation, [=](int64_t i) {
          return (x[i] - means[i]) * scales[i] * weight + bias;
        });
      });
    }
  });
}

// For channels-last images, in which each position's channels are a row.
template <class R>
void normalize_rows(const ChannelNorm& norm, const R* weights, const R* biases) {
  const auto [samples, channels, positions] = norm.sizes;
  parallel_for(samples * positions, ceil_div(kGrain, channels), [&](auto begin, auto end) {
    std::vector<R> row(channels);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t sample = task / positions, position = task % positions;
      gather(norm.x.buffer, norm.x.offset(sample, 0, position), 1, channels, row.data());
      const R* const x = row.data();
      R mean = 0, scale;
      vectorised([&] {
        const auto sum_of = [&](auto term) {
          return sum_along_row(row.size(), [=](int64_t i) { return Array<R, 1>{term(x[i])}; })[0];
        };
        if (norm.is_centred) mean = sum_of([](R x) { return x; }) / row.size();
        scale = norm.scale(sum_of([mean](R x) { return (x - mean) * (x - mean); }));
      });
      for (int64_t first = 0; first < channels; first += kLine) {
        const int size = std::min<int64_t>(channels - first, kLine);
        const Place<R, true> place{sample, first, position, size};
        place.write_activated(norm.result, norm.activation, [=](int64_t i) {
          return (x[first + i] - mean) * scale * weights[first + i] + biases[first + i];
        });
      }
    }
  });
}

}  // namespace
}  // namespace cpu

void normalize_channels(Cpu, const ChannelNorm& norm) {
  cpu::visit_lines(norm.x, [&]<class R, bool kOfChannels>() {
    std::vector<R> weights, biases;
    for (int64_t channel = 0; channel < norm.sizes.channels; ++channel) {
      const Array<R, 2> own = norm.parameters<R>(channel, cpu::read_value);
      weights.push_back(own[0]), biases.push_back(own[1]);
    }
    const auto run = kOfChannels ? cpu::normalize_rows<R> : cpu::normalize_lines<R>;
    run(norm, weights.data(), biases.data());
  });
}

}  // namespace fused_ops
