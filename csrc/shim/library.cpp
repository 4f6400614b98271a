#include "shim/library.h"

#include <cstring>

#include "shim/c_interface.h"

namespace fused_ops {

// The handles are never deleted, since that would take the operators away again.
void define_operators(Family family, std::initializer_list<const char*> dispatch_keys) {
  TorchLibraryHandle library;
  check(aoti_torch_library_init_fragment("fused_ops", __FILE__, __LINE__, &library));
  for (const Binding& op : family) check(aoti_torch_library_def(library, op.schema));
  for (const char* key : dispatch_keys) {
    check(aoti_torch_library_init_impl("fused_ops", key, __FILE__, __LINE__, &library));
    for (const Binding& op : family) {
      const std::string name(op.schema, std::strchr(op.schema, '('));
      check(torch_library_impl(library, name.c_str(), op.kernel, TORCH_ABI_VERSION));
    }
  }
}

}  // namespace fused_ops
