// The CPU walks planes in *lines* along the innermost dimension of x: its positions, or its
// channels.
#pragma once

#include "core/planes.h"
#include "cpu/common/convert.h"
#include "cpu/common/rows.h"
#include "math/activations.h"

namespace fused_ops::cpu {

constexpr int kLine = 512;

template <class R>
struct alignas(64) Line : std::array<R, kLine> {};

inline constexpr auto read_value = [](const Planes& planes, int64_t offset) {
  double value = 0;
  visit_float(planes.buffer.dtype, [&]<class T>() {
    value = widen(reinterpret_cast<const T*>(planes.buffer.data)[offset]);
  });
  return value;
};

// One line's place in any tensor. It is used where it lies if it is a plain array of R.
template <class R, bool kOfChannels>
struct Place {
  int64_t sample, channel, position;
  int size;

  const R* read(const Planes& from, Line<R>& scratch) const {
    if (R* const own = in_place(from)) return own;
    gather(from.buffer, from.offset(sample, channel, position), stride(from), size, scratch.data());
    return scratch.data();
  }

  // Sets element i to make(i).
  template <class Make>
  void write(const Planes& to, Make make) const {
    Line<R> scratch;
    R* const own = in_place(to);
    for_each_column(size,
                    [make, line = own ? own : scratch.data()](int64_t i) { line[i] = make(i); });
    if (!own)
      scatter(scratch.data(), size, to.buffer, to.offset(sample, channel, position), stride(to));
  }

  // Sets element i to the activation of make(i). That is a position in math::Activations, or none.
  template <class Make>
  void write_activated(const Planes& to, int activation, Make make) const {
    math::visit_optional_activation(activation, [&]<class Activation>(Activation) {
      write(to, [make](int64_t i) { return Activation::template value<kPrecisionOf<R>>(make(i)); });
    });
  }

 private:
  static int64_t stride(const Planes& of) {
    return kOfChannels ? of.channel_stride : of.position_stride;
  }

  R* in_place(const Planes& planes) const {
    if (planes.buffer.dtype != kDTypeOf<R> || stride(planes) != 1) return nullptr;
    return reinterpret_cast<R*>(planes.buffer.data) + planes.offset(sample, channel, position);
  }
};

// One task: a range of positions, in one channel or in a line of them.
template <class R, bool kOfChannels>
struct Patch {
  int64_t sample, part, first_channel, channels, first_position, positions;

  template <class Use>
  void for_each_line(Use use) const {
    for (int64_t done = 0; done < positions; done += kOfChannels ? 1 : kLine) {
      const int size = kOfChannels ? channels : std::min<int64_t>(positions - done, kLine);
      use(Place<R, kOfChannels>{sample, first_channel, first_position + done, size});
    }
  }

  // of(channel) gives kCount values. Calls use(at), where at(i) gives those for element i of a
  // line.
  template <class T, int kCount, class Of, class Use>
  void with_channel_values(Of of, Use use) const {
    if constexpr (kOfChannels) {
      Line<T> lines[kCount];
      for (int i = 0; i < channels; ++i) {
        const Array<T, kCount> values = of(first_channel + i);
        for (int k = 0; k < kCount; ++k) lines[k][i] = values[k];
      }
      use([lines = &lines[0]](int64_t i) {
        Array<T, kCount> values;
        for (int k = 0; k < kCount; ++k) values[k] = lines[k].data()[i];
        return values;
      });
    } else {
      use([all = of(first_channel)](int64_t) {
        Array<T, kCount> values;  // GCC would not vectorise a loop that copied it whole.
        for (int k = 0; k < kCount; ++k) values[k] = all[k];
        return values;
      });
    }
  }
};

// The cut depends on the shape and the layout alone, so sums do not depend on the threads.
template <class R, bool kOfChannels>
class Patches {
 public:
  explicit Patches(const PlaneSizes& sizes)
      : sizes_(sizes),
        channels_(kOfChannels ? std::min<int64_t>(sizes.channels, kLine) : 1),
        positions_(kOfChannels ? std::max<int64_t>(kGrain / channels_, kLine / 2) : kGrain) {}

  int64_t parts() const { return ceil_div(sizes_.positions, positions_); }  // Of a plane.

  template <class Visit>
  void share(Visit visit) const {
    const int64_t across = ceil_div(sizes_.channels, channels_), parts = this->parts();
    const int64_t grain = ceil_div(kGrain, channels_ * std::min(positions_, sizes_.positions));
    parallel_for(sizes_.samples * across * parts, grain, [&](int64_t begin, int64_t end) {
      int64_t part = begin % parts, channel = begin / parts % across * channels_;
      for (int64_t sample = begin / parts / across; begin < end; ++begin) {
        visit(Patch<R, kOfChannels>{
            sample, part, channel, std::min(channels_, sizes_.channels - channel),
            part * positions_, std::min(positions_, sizes_.positions - part * positions_)});
        if (++part == parts) part = 0, channel += channels_;
        if (channel >= sizes_.channels) channel = 0, ++sample;
      }
    });
  }

 private:
  PlaneSizes sizes_;
  int64_t channels_, positions_;
};

// Calls visit<R, kOfChannels>().
template <class Visitor>
void visit_lines(const Planes& x, Visitor&& visit) {
  visit_arithmetic(x.buffer.dtype, [&]<class R>() {
    x.channel_stride == 1 ? visit.template operator()<R, true>()
                          : visit.template operator()<R, false>();
  });
}

}  // namespace fused_ops::cpu
