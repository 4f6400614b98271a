#include "api/channels.h"
#include "cpu/channels/lines.h"

namespace fused_ops {
namespace cpu {
namespace {

template <class R, bool kOfChannels>
void add(const PlaneSum& sum) {
  static constexpr Line<R> kZeros{};
  const auto terms_of = [&](int64_t channel) { return sum.terms<R>(channel, read_value); };
  Patches<R, kOfChannels>(sum.sizes).share([&](const auto& patch) {
    patch.template with_channel_values<R, 3>(terms_of, [&](auto terms_at) {
      patch.for_each_line([&](const auto& place) {
        Line<R> scratch[2];
        const R* const x = place.read(sum.x, scratch[0]);
        const R* const residual =
            sum.residual ? place.read(sum.residual, scratch[1]) : kZeros.data();
        place.write_activated(sum.result, sum.activation, [=, factor = R(sum.factor)](int64_t i) {
          const Array<R, 3> own = terms_at(i);
          return ((x[i] - own[0]) * own[1] + own[2] + residual[i]) * factor;
        });
      });
    });
  });
}

}  // namespace
}  // namespace cpu

void add_planes(Cpu, const PlaneSum& sum) {
  cpu::visit_lines(sum.x, [&]<class R, bool kOfChannels>() { cpu::add<R, kOfChannels>(sum); });
}

}  // namespace fused_ops
