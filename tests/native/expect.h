#pragma once

#include <cstdio>
#include <cstdlib>

#define EXPECT(condition)                                        \
  if (!(condition)) {                                            \
    std::fprintf(stderr, "line %d: " #condition "\n", __LINE__); \
    std::exit(1);                                                \
  }
