// Prints the error that the library gives on a machine where it cannot run.
#include <iostream>

#include "api/runtime.h"

int main() {
  try {
    fused_ops::cuda::device_info(fused_ops::cuda::current_device());
  } catch (const std::exception& error) {
    std::cout << error.what();
  }
}
