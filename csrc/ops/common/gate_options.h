// The options that operators with a gate share.
#pragma once

#include "core/matrix.h"
#include "math/gated.h"
#include "ops/common/checks.h"

namespace fused_ops {

inline GatePart gate_part(const Checks& checks, std::string_view gate) {
  constexpr const char* kNames[] = {"second", "first", "even"};
  return static_cast<GatePart>(checks.choice("gate", gate, kNames));
}

// The activation's position in math::Activations.
inline int activation_index(const Checks& checks, std::string_view activation) {
  const auto names = []<class... Activation>(Types<Activation...>) {
    return std::array{Activation::kName...};
  };
  return checks.choice("activation", activation, names(math::Activations{}));
}

using OptionalText = std::optional<std::string_view>;

inline int optional_activation_index(const Checks& checks, OptionalText activation) {
  return activation ? activation_index(checks, *activation) : math::kNoActivation;
}

using Limit = std::optional<double>;

inline math::GateOptions gate_options(const Checks& checks, std::string_view activation,
                                      Limit limit, double offset) {
  math::GateOptions options{activation_index(checks, activation)};
  if (limit && !(*limit > 0)) checks.fail("limit must be positive or None, but got ", *limit);
  if (!std::isfinite(offset)) checks.fail("offset must be finite, but got ", offset);
  options.limit = limit.value_or(options.limit);
  options.offset = offset;
  return options;
}

}  // namespace fused_ops
