// The options that the gated and the linear operators share.
#pragma once

#include "math/activations.h"
#include "ops/common/checks.h"

namespace fused_ops {

// Which part of a packed dimension is the gate.
enum class GatePart { kSecond, kFirst, kEven };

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

}  // namespace fused_ops
