#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace shardstep {

/// Adds non-negative doubles without rounding, so the order of the terms cannot matter. It is a
/// fixed-point number wide enough for any double, in base 2^32.
class ExactSum {
 public:
  ExactSum() = default;
  /// From another sum's digits(). Throws ProtocolError.
  explicit ExactSum(std::span<const uint64_t> digits);

  /// `term` must be finite and not negative.
  void add(double term);
  void add(const ExactSum& other);

  double value() const;
  std::vector<uint64_t> digits() const { return {digits_.begin(), digits_.end()}; }

 private:
  void add_at(size_t place, uint64_t amount);

  /// Digit i is worth 2^(32 i - 1074).
  std::array<uint32_t, 68> digits_{};
};

}  // namespace shardstep
