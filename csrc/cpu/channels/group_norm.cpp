#include <vector>

#include "api/channels.h"
#include "cpu/channels/lines.h"

namespace fused_ops {
namespace cpu {
namespace {

// Sums over planes, which the patches find in parts.
template <int kCount>
class PlaneSums {
 public:
  PlaneSums(const PlaneSizes& sizes, int64_t parts)
      : channels_(sizes.channels), parts_(parts), sums_(sizes.samples * channels_ * parts) {}

  // terms_of(place) gives a function from an element of that line to its terms.
  template <class R, bool kOfChannels, class TermsOf>
  void add(const Patch<R, kOfChannels>& patch, TermsOf terms_of) {
    auto* const first =
        &sums_[(patch.sample * channels_ + patch.first_channel) * parts_ + patch.part];
    if constexpr (kOfChannels) {
      Line<double> lines[kCount] = {};
      patch.for_each_line([&](const auto& place) {
        for_each_column(place.size, [terms = terms_of(place), lines = &lines[0]](int64_t i) {
          const auto each = terms(i);
          for (int k = 0; k < kCount; ++k) lines[k].data()[i] += each[k];
        });
      });
      for (int i = 0; i < patch.channels * kCount; ++i) {
        first[i / kCount * parts_][i % kCount] = lines[i % kCount][i / kCount];
      }
    } else {
      patch.for_each_line([&](const auto& place) {
        vectorised([&, terms = terms_of(place)] {
          const auto sums = sum_along_row(place.size, terms);
          for (int k = 0; k < kCount; ++k) (*first)[k] += sums[k];
        });
      });
    }
  }

  Array<double, kCount> of(int64_t sample, int64_t channel) const {
    Array<double, kCount> total{};
    for (int64_t part = 0; part < parts_; ++part) {
      const auto& sums = sums_[(sample * channels_ + channel) * parts_ + part];
      for (int k = 0; k < kCount; ++k) total[k] += sums[k];
    }
    return total;
  }

 private:
  int64_t channels_, parts_;
  std::vector<Array<double, kCount>> sums_;
};

// Calls visit(sample, group, first channel, end of the channels).
template <class Visit>
void for_each_group(const GroupNorm& norm, Visit visit) {
  const int64_t count = norm.group_channels();
  parallel_for(norm.sizes.samples * norm.groups, ceil_div(kLine, count), [&](auto begin, auto end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t group = i % norm.groups;
      visit(i / norm.groups, group, group * count, (group + 1) * count);
    }
  });
}

// Calls use(at), where at(i) gives the math::ChannelTerms of element i of a line. `slopes` is null,
// or by sample and group.
template <class R, bool kOfChannels, class Use>
void with_terms(const GroupNorm& norm, const Patch<R, kOfChannels>& patch,
                const math::GroupSlopes* slopes, Use use) {
  const auto of = [&, count = uint32_t(norm.group_channels())](uint32_t channel) {
    const int64_t group = channel / count;
    const auto own = slopes ? slopes[patch.sample * norm.groups + group] : math::GroupSlopes{};
    const auto t = norm.channel<R>(patch.sample, group, channel, read_value).terms(own);
    return Array<R, 5>{t.centre, t.factor, t.shift, t.tilt, t.level};
  };
  patch.template with_channel_values<R, 5>(of, [&](auto values_at) {
    use([values_at](int64_t i) {
      const Array<R, 5> v = values_at(i);
      return math::ChannelTerms<R>{v[0], v[1], v[2], v[3], v[4]};
    });
  });
}

template <class R, bool kOfChannels>
void forward(const GroupNorm& norm, const Planes& result) {
  const Patches<R, kOfChannels> patches(norm.sizes);
  PlaneSums<2> sums(norm.sizes, patches.parts());
  patches.share([&, count = uint32_t(norm.group_channels())](const auto& patch) {
    const auto offset_of = [&](uint32_t channel) {
      const double pivot = norm.pivot(patch.sample, channel / count, read_value);
      return Array<double, 1>{norm.addend(patch.sample, channel, read_value) - pivot};
    };
    patch.template with_channel_values<double, 1>(offset_of, [&](auto offset_at) {
      Line<R> scratch;
      sums.add(patch, [&](const auto& place) {
        return [offset_at, x = place.read(norm.x, scratch)](int64_t i) {
          const double distance = x[i] + offset_at(i)[0];
          return Array<double, 2>{distance, distance * distance};
        };
      });
    });
  });
  for_each_group(norm, [&](int64_t sample, int64_t group, int64_t first, int64_t end) {
    double sum = 0, squares = 0;
    for (int64_t channel = first; channel < end; ++channel) {
      const auto own = sums.of(sample, channel);
      sum += own[0], squares += own[1];
    }
    norm.moments[sample * norm.groups + group] =
        math::GroupMoments::of(norm.pivot(sample, group, read_value), sum, squares,
                               double(end - first) * norm.sizes.positions, norm.eps);
  });
  patches.share([&](const auto& patch) {
    with_terms(norm, patch, nullptr, [&](auto terms_at) {
      patch.for_each_line([&](const auto& place) {
        Line<R> scratch;
        const R* const x = place.read(norm.x, scratch);
        math::visit_optional_activation(norm.activation, [&]<class Activation>(Activation) {
          place.write(result, [terms_at, x](int64_t i) {
            return terms_at(i).template result<Activation, kPrecisionOf<R>>(x[i]);
          });
        });
      });
    });
  });
}

// A line of x, and one of the gradients before the activation.
template <class R>
struct BackwardLines {
  Line<R> x_scratch, grad_scratch;

  template <class Place, class TermsAt>
  std::pair<const R*, const R*> read(const GroupNorm& norm, const Planes& grad, const Place& place,
                                     TermsAt terms_at) {
    const R *const x = place.read(norm.x, x_scratch), *const grads = place.read(grad, grad_scratch);
    if (norm.activation == math::kNoActivation) return {x, grads};
    R* const inner = grad_scratch.data();
    math::visit_activation(math::Activations{}, norm.activation, [&]<class Activation>(Activation) {
      for_each_column(place.size, [=](int64_t i) {
        inner[i] =
            terms_at(i).template before_activation<Activation, kPrecisionOf<R>>(x[i], grads[i]);
      });
    });
    return {x, inner};
  }
};

template <class R, bool kOfChannels>
void backward(const GroupNorm& norm, const Planes& grad, const Planes& x_grad, R* plane_terms) {
  const Patches<R, kOfChannels> patches(norm.sizes);
  PlaneSums<3> sums(norm.sizes, patches.parts());
  patches.share([&](const auto& patch) {
    with_terms(norm, patch, nullptr, [&](auto terms_at) {
      BackwardLines<R> lines;
      sums.add(patch, [&](const auto& place) {
        return [terms_at, both = lines.read(norm, grad, place, terms_at)](int64_t i) {
          const R centred = both.first[i] - terms_at(i).centre, inner = both.second[i];
          return Array<R, 3>{inner, inner * centred, centred};
        };
      });
    });
  });

  std::vector<math::GroupSlopes> slopes(norm.sizes.samples * norm.groups);
  for_each_group(norm, [&](int64_t sample, int64_t group, int64_t first, int64_t end) {
    math::GroupSlopes& means = slopes[sample * norm.groups + group];
    const double share = 1 / (double(end - first) * norm.sizes.positions);
    for (int64_t channel = first; channel < end; ++channel) {
      const auto own = norm.channel<R>(sample, group, channel, read_value);
      const math::GradientSums its = sums.of(sample, channel);
      means[0] += share * own.weight * its[0],
          means[1] += share * own.weight * own.weight_grad(its);
    }
    for (int64_t channel = first; channel < end; ++channel) {
      const auto own = norm.channel<R>(sample, group, channel, read_value);
      const math::GradientSums its = sums.of(sample, channel);
      const int64_t planes = norm.sizes.samples * norm.sizes.channels;
      R* const to = plane_terms + sample * norm.sizes.channels + channel;
      to[0] = own.weight_grad(its), to[planes] = its[0];
      to[2 * planes] = own.addend_grad(its, means, norm.sizes.positions);
    }
  });
  if (!x_grad) return;
  patches.share([&](const auto& patch) {
    with_terms(norm, patch, slopes.data(), [&](auto terms_at) {
      BackwardLines<R> lines;
      patch.for_each_line([&](const auto& place) {
        place.write(x_grad, [terms_at, both = lines.read(norm, grad, place, terms_at)](int64_t i) {
          return terms_at(i).template x_grad<math::Unchanged, kPrecisionOf<R>>(both.first[i],
                                                                               both.second[i]);
        });
      });
    });
  });
}

}  // namespace
}  // namespace cpu

void group_norm_forward(Cpu, const GroupNorm& norm, const Planes& result) {
  cpu::visit_lines(
      norm.x, [&]<class R, bool kOfChannels>() { cpu::forward<R, kOfChannels>(norm, result); });
}

void group_norm_backward(Cpu, const GroupNorm& norm, const Planes& grad, const Planes& x_grad,
                         Buffer terms) {
  cpu::visit_lines(norm.x, [&]<class R, bool kOfChannels>() {
    cpu::backward<R, kOfChannels>(norm, grad, x_grad, reinterpret_cast<R*>(terms.data));
  });
}

}  // namespace fused_ops
