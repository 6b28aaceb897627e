// Vectors of doubles, as wide as the instruction set that a file is compiled for.
#pragma once

#include "../simd.h"

namespace {

constexpr int kWidth = kLanes / 2;
using Doubles = double __attribute__((vector_size(8 * kWidth), may_alias));

inline Doubles& at(double* place) { return *reinterpret_cast<Doubles*>(place); }

}  // namespace
