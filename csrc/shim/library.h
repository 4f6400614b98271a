// Makes operators known to PyTorch.
//
// Scripted and exported models name the public operators, and Inductor's cache names the private
// ones. So a schema never changes its meaning: add an operator with a new name instead.
#pragma once

#include "shim/boxing.h"

namespace fused_ops {

struct Binding {
  const char* schema;
  boxing::Kernel kernel;
};

using Family = std::span<const Binding>;

// Defines each operator in torch.ops.fused_ops, with its kernel for these dispatch keys.
void define_operators(Family family, std::initializer_list<const char*> dispatch_keys);

}  // namespace fused_ops
