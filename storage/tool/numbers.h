#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "storage/tool/arrays.h"

// Arithmetic on arrays of any dtype. A complex element counts as its two parts.

namespace shardstep::ckpt {

/// It holds every value of every dtype exactly, those of int64 too.
using Number = long double;

bool is_integer(DType dtype);

/// At most `count`.
std::vector<Number> first_numbers(const Array& array, size_t count);

/// All but `non_finite` are of the finite values.
struct Statistics {
  uint64_t finite = 0;
  uint64_t non_finite = 0;
  Number norm = 0;
  Number mean = 0;
  Number min = 0;
  Number max = 0;
};

Statistics statistics_of(const Array& array);

/// How many finite values lie in each of `bins` equal parts of [min, max].
std::vector<uint64_t> histogram_of(const Array& array, const Statistics& statistics, size_t bins);

struct Deviation {
  /// The values that are beyond the tolerance, and the place of the first.
  uint64_t count = 0;
  std::optional<uint64_t> first;
  /// Of all values. It is infinite if only one of a pair is finite or a number.
  Number largest = 0;
};

/// Two values are the same within `atol + rtol * |b|`, or if both are NaN. Two arrays of integers
/// have no tolerance.
Deviation deviation_of(const Array& a, const Array& b, double atol, double rtol);

}  // namespace shardstep::ckpt
