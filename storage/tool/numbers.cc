#include "storage/tool/numbers.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>

#include "common/half.h"

namespace shardstep::ckpt {
namespace {

static_assert(std::numeric_limits<Number>::digits >= 64);

constexpr size_t kNumbersAtOnce = 1024;
constexpr Number kInfinity = std::numeric_limits<Number>::infinity();

/// Moves numbers from the front of `piece` to the back of `numbers`, until one is empty or full.
template <typename T, typename Widen = std::identity>
void take(Bytes& piece, std::vector<Number>& numbers, Widen widen = {}) {
  const size_t had = numbers.size();
  const size_t count = std::min(piece.size() / sizeof(T), kNumbersAtOnce - had);
  numbers.resize(had + count);
  std::transform(piece.at<T>(), piece.at<T>() + count, &numbers[had], widen);
  piece = piece.slice(count * sizeof(T), piece.size() - count * sizeof(T));
}

void take(DType dtype, Bytes& piece, std::vector<Number>& numbers) {
  switch (dtype) {
    case DType::Float32:
    case DType::Complex64:
      return take<float>(piece, numbers);
    case DType::Float64:
    case DType::Complex128:
      return take<double>(piece, numbers);
    case DType::Float16:
      return take<uint16_t>(piece, numbers, widen_float16);
    case DType::BFloat16:
      return take<uint16_t>(piece, numbers, widen_bfloat16);
    case DType::Int64:
      return take<int64_t>(piece, numbers);
    case DType::Int32:
      return take<int32_t>(piece, numbers);
    case DType::Int16:
      return take<int16_t>(piece, numbers);
    case DType::Int8:
      return take<int8_t>(piece, numbers);
    case DType::UInt8:
    case DType::Bool:
      return take<uint8_t>(piece, numbers);
  }
}

template <typename Visit>
void for_each_number(const Array& array, Visit visit) {
  NumberReader reader(array);
  for (auto numbers = reader.next(); !numbers.empty(); numbers = reader.next()) {
    for (const Number value : numbers) visit(value);
  }
}

}  // namespace

bool is_integer(DType dtype) { return dtype >= DType::Int64 && dtype <= DType::Bool; }

NumberReader::NumberReader(const Array& array) : dtype_(array.stored), stream_(array.open()) {}

std::span<const Number> NumberReader::next() {
  numbers_.clear();
  while (numbers_.size() < kNumbersAtOnce) {
    if (piece_.empty()) piece_ = stream_().value_or(Bytes());
    if (piece_.empty()) break;
    take(dtype_, piece_, numbers_);
  }
  return numbers_;
}

Statistics statistics_of(const Array& array) {
  uint64_t count = 0;
  uint64_t finite = 0;
  Number sum = 0;
  Number squares = 0;
  Number min = kInfinity;
  Number max = -kInfinity;
  for_each_number(array, [&](Number value) {
    ++count;
    if (!std::isfinite(value)) return;
    ++finite;
    sum += value;
    squares += value * value;
    if (value < min) min = value;
    if (value > max) max = value;
  });
  if (finite == 0) return {.non_finite = count};
  return {finite, count - finite, std::sqrt(squares), sum / finite, min, max};
}

std::vector<uint64_t> histogram_of(const Array& array, const Statistics& statistics, size_t bins) {
  if (statistics.finite == 0) return {};
  if (statistics.min == statistics.max) return {statistics.finite};
  std::vector<uint64_t> counts(bins);
  const Number range = statistics.max - statistics.min;
  for_each_number(array, [&](Number value) {
    if (!std::isfinite(value)) return;
    const auto place = static_cast<double>((value - statistics.min) * bins / range);
    ++counts[std::min(static_cast<size_t>(place), bins - 1)];
  });
  return counts;
}

Deviation deviation_of(const Array& a, const Array& b, double atol, double rtol) {
  if (is_integer(a.stored) && is_integer(b.stored)) atol = rtol = 0;
  Deviation deviation;
  NumberReader from_a(a);
  NumberReader from_b(b);
  for (uint64_t done = 0;; done += kNumbersAtOnce) {
    const std::span<const Number> xs = from_a.next();
    const std::span<const Number> ys = from_b.next();
    if (xs.empty()) return deviation;
    for (size_t i = 0; i < std::min(xs.size(), ys.size()); ++i) {
      const Number x = xs[i];
      const Number y = ys[i];
      if (x == y || (std::isnan(x) && std::isnan(y))) continue;
      const bool finite = std::isfinite(x) && std::isfinite(y);
      const Number distance = finite ? std::abs(x - y) : kInfinity;
      deviation.largest = std::max(deviation.largest, distance);
      if (finite && distance <= atol + rtol * std::abs(y)) continue;
      if (deviation.count++ == 0) deviation.first = done + i;
    }
  }
}

}  // namespace shardstep::ckpt
