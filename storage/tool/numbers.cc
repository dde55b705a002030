#include "storage/tool/numbers.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <span>

#include "common/base/half.h"

// `Real` is double, which is several times faster, unless needs_long() asks for Number.

namespace shardstep::ckpt {
namespace {

static_assert(std::numeric_limits<Number>::digits >= 64);

constexpr size_t kNumbersAtOnce = 1024;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// A double would round its values, or overflow on their squares.
bool needs_long(const Array& array) {
  return array.stored == DType::Int64 || array.stored == DType::Float64 ||
         array.stored == DType::Complex128;
}

template <typename Real>
class NumberReader {
 public:
  explicit NumberReader(const Array& array) : dtype_(array.stored), stream_(array.open()) {}

  /// All calls but the last give kNumbersAtOnce, and those after it give none.
  std::span<const Real> next() {
    numbers_.clear();
    while (numbers_.size() < kNumbersAtOnce) {
      if (piece_.empty()) piece_ = stream_().value_or(Bytes());
      if (piece_.empty()) break;
      take_some();
    }
    return numbers_;
  }

 private:
  template <typename T, typename Widen = std::identity>
  void take(Widen widen = {}) {
    const size_t had = numbers_.size();
    const size_t count = std::min(piece_.size() / sizeof(T), kNumbersAtOnce - had);
    numbers_.resize(had + count);
    std::transform(piece_.at<T>(), piece_.at<T>() + count, &numbers_[had], widen);
    piece_ = piece_.slice(count * sizeof(T), piece_.size() - count * sizeof(T));
  }

  void take_some() {
    switch (dtype_) {
      case DType::Float32:
      case DType::Complex64:
        return take<float>();
      case DType::Float64:
      case DType::Complex128:
        return take<double>();
      case DType::Float16:
        return take<uint16_t>(widen_float16);
      case DType::BFloat16:
        return take<uint16_t>(widen_bfloat16);
      case DType::Int64:
        return take<int64_t>();
      case DType::Int32:
        return take<int32_t>();
      case DType::Int16:
        return take<int16_t>();
      case DType::Int8:
        return take<int8_t>();
      case DType::UInt8:
      case DType::Bool:
        return take<uint8_t>();
    }
  }

  DType dtype_;
  Stream<Bytes> stream_;
  Bytes piece_;
  std::vector<Real> numbers_;
};

template <typename Real>
Statistics statistics_in(const Array& array) {
  Statistics all{.min = kInfinity, .max = -kInfinity};
  NumberReader<Real> reader(array);
  for (auto numbers = reader.next(); !numbers.empty(); numbers = reader.next()) {
    uint64_t finite = 0;
    Real sum = 0;
    Real squares = 0;
    Real min = kInfinity;
    Real max = -kInfinity;
    for (const Real value : numbers) {
      if (!std::isfinite(value)) continue;
      ++finite;
      sum += value;
      squares += value * value;
      min = std::min(min, value);
      max = std::max(max, value);
    }
    all.finite += finite;
    all.non_finite += numbers.size() - finite;
    all.mean += sum;
    all.norm += squares;
    all.min = std::min<Number>(all.min, min);
    all.max = std::max<Number>(all.max, max);
  }
  if (all.finite == 0) return {.non_finite = all.non_finite};
  all.mean /= all.finite;
  all.norm = std::sqrt(all.norm);
  return all;
}

template <typename Real>
std::vector<uint64_t> histogram_in(const Array& array, Real min, Real max, size_t bins) {
  std::vector<uint64_t> counts(bins);
  NumberReader<Real> reader(array);
  for (auto numbers = reader.next(); !numbers.empty(); numbers = reader.next()) {
    for (const Real value : numbers) {
      if (!std::isfinite(value)) continue;
      ++counts[std::min(static_cast<size_t>((value - min) * bins / (max - min)), bins - 1)];
    }
  }
  return counts;
}

template <typename Real>
Deviation deviation_in(const Array& a, const Array& b, double atol, double rtol) {
  Deviation deviation;
  Real largest = 0;
  NumberReader<Real> from_a(a);
  NumberReader<Real> from_b(b);
  for (uint64_t done = 0;; done += kNumbersAtOnce) {
    const std::span<const Real> xs = from_a.next();
    const std::span<const Real> ys = from_b.next();
    if (xs.empty()) break;
    for (size_t i = 0; i < std::min(xs.size(), ys.size()); ++i) {
      const Real x = xs[i];
      const Real y = ys[i];
      if (x == y || (std::isnan(x) && std::isnan(y))) continue;
      const bool finite = std::isfinite(x) && std::isfinite(y);
      const Real distance = finite ? std::abs(x - y) : kInfinity;
      largest = std::max(largest, distance);
      if (finite && distance <= atol + rtol * std::abs(y)) continue;
      if (deviation.count++ == 0) deviation.first = done + i;
    }
  }
  deviation.largest = largest;
  return deviation;
}

}  // namespace

bool is_integer(DType dtype) { return dtype >= DType::Int64 && dtype <= DType::Bool; }

std::vector<Number> first_numbers(const Array& array, size_t count) {
  std::vector<Number> first;
  NumberReader<Number> reader(array);
  while (first.size() < count) {
    const std::span<const Number> numbers = reader.next();
    if (numbers.empty()) return first;
    first.insert(first.end(), numbers.begin(), numbers.end());
  }
  first.resize(count);
  return first;
}

Statistics statistics_of(const Array& array) {
  return needs_long(array) ? statistics_in<Number>(array) : statistics_in<double>(array);
}

std::vector<uint64_t> histogram_of(const Array& array, const Statistics& statistics, size_t bins) {
  if (statistics.finite == 0) return {};
  if (statistics.min == statistics.max) return {statistics.finite};
  return needs_long(array) ? histogram_in<Number>(array, statistics.min, statistics.max, bins)
                           : histogram_in<double>(array, statistics.min, statistics.max, bins);
}

Deviation deviation_of(const Array& a, const Array& b, double atol, double rtol) {
  if (is_integer(a.stored) && is_integer(b.stored)) atol = rtol = 0;
  return needs_long(a) || needs_long(b) ? deviation_in<Number>(a, b, atol, rtol)
                                        : deviation_in<double>(a, b, atol, rtol);
}

}  // namespace shardstep::ckpt
