// The delta rule on the CPU. A task carries some lines of one state through one sequence, as many
// as fill a few vector registers.
#include "api/delta_rule.h"

#include <vector>

#include "cpu/common/rows.h"
#include "math/delta_rule.h"

namespace fused_ops {
namespace cpu {
namespace {

// One value for each of a task's lines.
template <class R>
struct alignas(32) LineValues {
  typedef R Vector __attribute__((vector_size(32)));
  static constexpr int kParts = 4, kCount = kParts * sizeof(Vector) / sizeof(R);
  Vector parts[kParts];

  R* data() { return reinterpret_cast<R*>(parts); }

  // change(part, i) gets each part of a copy.
  template <class Change>
  LineValues changed(Change change) const {
    LineValues result;
    for (int i = 0; i < kParts; ++i) change(result.parts[i] = parts[i], i);
    return result;
  }

  LineValues operator+(const LineValues& b) const {
    return changed([&](auto& a, int i) { a += b.parts[i]; });
  }
  LineValues operator-(const LineValues& b) const {
    return changed([&](auto& a, int i) { a -= b.parts[i]; });
  }
  LineValues operator*(const LineValues& b) const {
    return changed([&](auto& a, int i) { a *= b.parts[i]; });
  }
  LineValues operator*(R b) const {
    return changed([&](auto& a, int) { a *= b; });
  }
};

// math/delta_rule.h says what its members do.
template <class R>
class Lines {
 public:
  using Values = LineValues<R>;

  explicit Lines(const math::DeltaScan& scan)
      : scan_(scan),
        size_(scan.line_size()),
        elements_(size_),
        vectors_(scan.vector_count * size_) {}

  template <class Scan>
  void run(const Scan& scan, int64_t index, int value_head, int first_line) {
    const Sequences& sequences = scan.rule.sequences;
    sequence_ = sequences.at(index), value_head_ = value_head, first_line_ = first_line;
    count_ = std::min(scan.lines() - first_line, Values::kCount);
    for (int i = 0; i < size_; ++i) elements_[i] = element_of(scan.first_state, index, i);
    for (int64_t done = 0; done < sequence_.length; ++done) {
      const int64_t place = scan.is_reversed ? sequence_.length - 1 - done : done;
      time_ = sequence_.start + place;
      read_token();
      const auto token =
          scan.token(value_of(scan.rule.g), value_of(scan.rule.beta),
                     sequences.first_slot(index, kDeltaChunk), place, sequence_.length);
      vectorised([&] { scan.step(*this, token); });
    }
    if (scan.last_state) store(scan.last_state, index);
  }

  Values dot(int vector) const {
    const R* const terms = &vectors_[vector * size_];
    Values even{}, odd{};  // Two chains of additions keep the processor busy.
    int i = 0;
    for (; i + 1 < size_; i += 2) {
      even = even + elements_[i] * terms[i], odd = odd + elements_[i + 1] * terms[i + 1];
    }
    return i < size_ ? even + odd + elements_[i] * terms[i] : even + odd;
  }

  void update(R decay, const Values factors, int vector) {
    const R* const terms = &vectors_[vector * size_];
    Values* const elements = elements_.data();
    for (int i = 0, size = size_; i < size; ++i) {
      const R term = terms[i];
      for (int p = 0; p < Values::kParts; ++p) {
        elements[i].parts[p] = elements[i].parts[p] * decay + factors.parts[p] * term;
      }
    }
  }

  const Values& scalar(int i) const { return scalars_[i]; }

  void write(const Tokens& to, Values values) const {
    const int64_t start = to.offset(sequence_.batch, time_, value_head_, first_line_);
    scatter(values.data(), count_, to.buffer, start, to.feature_stride);
  }

  void store(char* states, int64_t index) {
    for (int i = 0; i < size_; ++i) {
      for (int line = 0; line < count_; ++line)
        *at(states, index, line, i) = elements_[i].data()[line];
    }
  }

  Values dot_with(char* states, int64_t index) const {
    Values sums{};
    for (int i = 0; i < size_; ++i) sums = sums + elements_[i] * element_of(states, index, i);
    return sums;
  }

  Values carried{};

 private:
  R* at(char* states, int64_t index, int line, int i) const {
    return reinterpret_cast<R*>(states) + scan_.rule.state_offset(index, value_head_) +
           scan_.element_offset(first_line_ + line, i);
  }

  Values element_of(char* states, int64_t index, int i) const {
    Values values{};
    for (int line = 0; states && line < count_; ++line)
      values.data()[line] = *at(states, index, line, i);
    return values;
  }

  void read(const Tokens& from, int head, int first, int count, R* to) const {
    gather(from.buffer, from.offset(sequence_.batch, time_, head, first), from.feature_stride,
           count, to);
  }

  R value_of(const Tokens& from) const {
    R value;
    read(from, value_head_, 0, 1, &value);
    return value;
  }

  void read_token() {
    for (int i = 0; i < scan_.vector_count; ++i) {
      const math::DeltaVector& vector = scan_.vectors[i];
      R* const terms = &vectors_[i * size_];
      read(vector.tokens, scan_.vector_head(value_head_), 0, size_, terms);
      vectorised([&, size = int64_t{size_}] {
        const auto square = [=](int64_t k) { return Array<R, 1>{terms[k] * terms[k]}; };
        R factor = vector.scale;
        if (vector.is_normalized)
          factor /= std::sqrt(sum_along_row(size, square)[0] + R(kNormalizingEps));
        for (int64_t k = 0; factor != 1 && k < size; ++k) terms[k] *= factor;
      });
    }
    for (int i = 0; i < scan_.scalar_count; ++i) {
      read(scan_.scalars[i], scan_.scalar_head(i, value_head_), first_line_, count_,
           scalars_[i].data());
    }
  }

  const math::DeltaScan& scan_;
  int size_, value_head_ = 0, first_line_ = 0, count_ = 0;
  Sequence sequence_{};
  int64_t time_ = 0;
  std::vector<Values> elements_;
  std::vector<R> vectors_;
  Values scalars_[math::DeltaScan::kMostScalars] = {};
};

template <class Scan>
void run_scan(const Scan& scan) {
  const DeltaRule& rule = scan.rule;
  visit_arithmetic(rule.v.buffer.dtype, [&]<class R>() {
    constexpr int kCount = LineValues<R>::kCount;
    const int64_t parts = ceil_div(scan.lines(), kCount);
    const int64_t work = (rule.sequences.times + 1) * kCount * scan.line_size();
    parallel_for(rule.sequences.count * rule.value_heads * parts, ceil_div(kGrain, work),
                 [&](int64_t begin, int64_t end) {
                   Lines<R> lines(scan);
                   for (int64_t task = begin; task < end; ++task) {
                     const int64_t state = task / parts;
                     lines.run(scan, state / rule.value_heads, state % rule.value_heads,
                               task % parts * kCount);
                   }
                 });
  });
}

}  // namespace
}  // namespace cpu

void scan_tokens(Cpu, const DeltaRule& rule, const DeltaResults& results) {
  cpu::run_scan(math::ColumnScan(rule, results));
}

void scan_tokens_backward(Cpu, const DeltaRule& rule, const DeltaGradients& grads,
                          const DeltaScratch& scratch) {
  math::for_each_backward_scan(rule, grads, scratch, [](const auto& scan) { cpu::run_scan(scan); });
}

}  // namespace fused_ops
