#include "server/embedding/row_kernels.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numbers>

#include "common/job/rows.h"

// Highway compiles the rest of this file once for each target, by including it again. The compiler
// vectorises the loops for each, and may neither reorder nor fuse their operations.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "server/embedding/row_kernels.cc"
#include <hwy/foreach_target.h>  // Must come before highway.h.

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace shardstep::row_kernels::HWY_NAMESPACE {
namespace {

// The updates are grouped and rounded as torch does it for sparse gradients.

void sgd(const RowRule rule, const float* HWY_RESTRICT gradient, float* HWY_RESTRICT weights,
         size_t dim) {
  for (size_t i = 0; i < dim; ++i) {
    weights[i] = std::fma(rule.sign * gradient[i], rule.step_size, weights[i]);
  }
}

void adagrad(const RowRule rule, const float* HWY_RESTRICT gradient, float* HWY_RESTRICT weights,
             float* HWY_RESTRICT sum, size_t dim) {
  for (size_t i = 0; i < dim; ++i) {
    sum[i] += gradient[i] * gradient[i];
    const float direction = rule.sign * gradient[i] / (std::sqrt(sum[i]) + rule.eps);
    weights[i] = std::fma(direction, rule.step_size, weights[i]);
  }
}

/// Column i goes to accumulator i % 8 whatever the vector width.
float mean_square(const float* values, size_t dim) {
  constexpr size_t kAccumulators = 8;
  std::array<double, kAccumulators> partial{};
  const auto square = [](double value) { return value * value; };
  size_t i = 0;
  for (; i + kAccumulators <= dim; i += kAccumulators) {
    for (size_t lane = 0; lane < kAccumulators; ++lane) partial[lane] += square(values[i + lane]);
  }
  for (; i < dim; ++i) partial[i % kAccumulators] += square(values[i]);
  double total = 0;
  for (const double value : partial) total += value;
  return static_cast<float>(total / static_cast<double>(dim));
}

void rowwise_adagrad(RowRule rule, const float* gradient, float* weights, float& sum, size_t dim) {
  sum += mean_square(gradient, dim);
  rule.step_size /= std::sqrt(sum) + rule.eps;
  sgd(rule, gradient, weights, dim);
}

void sparse_adam(const RowRule rule, const float* HWY_RESTRICT gradient,
                 float* HWY_RESTRICT weights, float* HWY_RESTRICT mean, float* HWY_RESTRICT square,
                 size_t dim) {
  for (size_t i = 0; i < dim; ++i) {
    mean[i] += (rule.sign * gradient[i] - mean[i]) * rule.mean_rate;
    square[i] += (gradient[i] * gradient[i] - square[i]) * rule.square_rate;
    weights[i] += rule.step_size * (mean[i] / (std::sqrt(square[i]) + rule.eps));
  }
}

// The Box-Muller transform. Its logarithm, sine and cosine are series, because those of libm and of
// Highway differ in the last bit from one host to the next.

/// For a normal, positive `value`.
HWY_INLINE float logarithm(float value) {
  // value = mantissa * 2^exponent, with the mantissa between sqrt(1/2) and sqrt(2).
  constexpr auto kLowest = std::bit_cast<int32_t>(std::numbers::sqrt2_v<float> / 2);
  const auto bits = std::bit_cast<int32_t>(value);
  const int32_t exponent = (bits - kLowest) >> 23;
  const auto mantissa = std::bit_cast<float>(bits - exponent * (1 << 23));
  const float s = (mantissa - 1) / (mantissa + 1);
  const float q = s * s;
  const float atanh = s * (1 + q * (1.0F / 3 + q * (1.0F / 5 + q * (1.0F / 7 + q * (1.0F / 9)))));
  return static_cast<float>(exponent) * std::numbers::ln2_v<float> + 2 * atanh;
}

/// With q = x * x and |x| up to pi/2: cos(x) if kFirst is 1, and sin(x) / x if it is 2.
template <int kFirst>
HWY_INLINE float taylor(float q) {
  if constexpr (kFirst > 12) {
    return 1;
  } else {
    return 1 - q * (1.0F / (kFirst * (kFirst + 1))) * taylor<kFirst + 2>(q);
  }
}

}  // namespace

void step(const RowRule& rule, const float* gradient, float* row, size_t dim) {
  switch (rule.optimizer) {
    case OptimizerKind::Adagrad:
      return adagrad(rule, gradient, row, row + dim, dim);
    case OptimizerKind::RowwiseAdagrad:
      return rowwise_adagrad(rule, gradient, row, row[dim], dim);
    case OptimizerKind::SparseAdam:
      return sparse_adam(rule, gradient, row, row + dim, row + 2 * dim, dim);
    default:
      return sgd(rule, gradient, row, dim);
  }
}

void noise(uint64_t seed, int64_t id, float deviation, float* out, size_t dim) {
  constexpr size_t kPairs = 16;
  constexpr uint64_t kStride = 0x9e3779b97f4a7c15U;  // SplitMix64's.
  uint64_t state = mix_bits(mix_bits(seed + kStride) ^ mix_bits(static_cast<uint64_t>(id)));
  for (size_t column = 0; column < dim; column += 2 * kPairs) {
    std::array<int32_t, kPairs> radii;
    std::array<int32_t, kPairs> angles;
    for (size_t i = 0; i < kPairs; ++i) {
      const uint64_t bits = mix_bits(state += kStride);
      radii[i] = static_cast<int32_t>(bits >> 33U);
      angles[i] = static_cast<int32_t>(bits);
    }
    std::array<float, 2 * kPairs> values;
    for (size_t i = 0; i < kPairs; ++i) {
      const float uniform = (static_cast<float>(radii[i]) + 0.5F) * 0x1p-31F;
      // The angle covers half of the circle, and its lowest bit picks the half.
      const auto side = static_cast<float>(1 - 2 * (angles[i] & 1));
      const float radius = std::sqrt(-2 * logarithm(uniform)) * side;
      const float x = static_cast<float>(angles[i] >> 1) * (std::numbers::pi_v<float> * 0x1p-31F);
      values[2 * i] = radius * taylor<1>(x * x) * deviation;
      values[2 * i + 1] = radius * (x * taylor<2>(x * x)) * deviation;
    }
    std::copy_n(values.begin(), std::min(values.size(), dim - column), out + column);
  }
}

}  // namespace shardstep::row_kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardstep::row_kernels {

HWY_EXPORT(step);
HWY_EXPORT(noise);

void step(const RowRule& rule, const float* gradient, float* row, size_t dim) {
  HWY_DYNAMIC_DISPATCH(step)(rule, gradient, row, dim);
}

void noise(uint64_t seed, int64_t id, float deviation, float* out, size_t dim) {
  HWY_DYNAMIC_DISPATCH(noise)(seed, id, deviation, out, dim);
}

}  // namespace shardstep::row_kernels
#endif
