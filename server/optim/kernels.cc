#include "server/optim/kernels.h"

#include <cmath>

// Highway compiles the rest of this file once for each target, by including it again.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "server/optim/kernels.cc"
#include <hwy/foreach_target.h>  // Must come before highway.h.

#include <hwy/cache_control.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace shardstep::kernels::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

/// The hardware's prefetcher stops at every page and follows few streams. Asking this far ahead
/// keeps enough loads in flight for one core to fill its share of the memory bus.
constexpr size_t kPrefetchElements = 256;
/// A smaller tensor's state may well stay in the cache until the next step.
constexpr size_t kStreamElements = size_t{1} << 16U;

template <class D>
HWY_INLINE hn::Vec<D> load(D d, const float* from) {
  hwy::Prefetch(from + kPrefetchElements);
  return hn::LoadU(d, from);
}

/// The optimizer's state at one place in a tensor.
struct State {
  const Parameters& parameters;
  size_t i;
  /// The place in `new_state`.
  size_t new_i;

  template <class D>
  HWY_INLINE hn::Vec<D> get(D d, size_t array) const {
    return load(d, parameters.state[array] + i);
  }
  template <class D>
  HWY_INLINE void set(D d, size_t array, hn::Vec<D> value) const {
    hn::StoreU(value, d, parameters.new_state[array] + new_i);
  }
};

/// a * b + c with one rounding, even on targets where MulAdd has two.
template <class D, class V>
HWY_INLINE V fused(D d, V a, V b, V c) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET <= HWY_AVX3 || \
    (HWY_ARCH_ARM_A64 && HWY_TARGET < HWY_EMU128)
  static_cast<void>(d);
  return hn::MulAdd(a, b, c);
#else
  std::array<std::array<float, hn::MaxLanes(D())>, 3> lanes;
  hn::StoreU(a, d, lanes[0].data());
  hn::StoreU(b, d, lanes[1].data());
  hn::StoreU(c, d, lanes[2].data());
  for (size_t i = 0; i < hn::Lanes(d); ++i) {
    lanes[0][i] = std::fma(lanes[0][i], lanes[1][i], lanes[2][i]);
  }
  return hn::LoadU(d, lanes[0].data());
#endif
}

// The operations below are grouped and rounded as torch's CPU kernels do it, because differences
// in the last bit add up over many steps.

/// base + alpha * other
template <class D, class V>
HWY_INLINE V add_scaled(D d, V base, V other, float alpha) {
  return fused(d, other, hn::Set(d, alpha), base);
}

template <class D, class V>
HWY_INLINE V lerp(D d, V from, V to, float weight) {
  const V difference = hn::Sub(to, from);
  return std::abs(weight) < 0.5F ? add_scaled(d, from, difference, weight)
                                 : add_scaled(d, to, difference, weight - 1);
}

/// Updates the running mean of squared gradients in `array`, and returns it.
template <class D, class V>
HWY_INLINE V update_square(D d, const UpdateRule& rule, V gradient, const State& state,
                           size_t array) {
  const V decayed = hn::Mul(state.get(d, array), hn::Set(d, rule.square_decay));
  const V updated = fused(d, hn::Mul(gradient, hn::Set(d, rule.square_rate)), gradient, decayed);
  state.set(d, array, updated);
  return updated;
}

/// weight + step_size * direction / denominator
template <class D, class V>
HWY_INLINE V descend(D d, const UpdateRule& rule, V weight, V direction, V denominator) {
  return hn::Add(weight, hn::Div(hn::Mul(direction, hn::Set(d, rule.step_size)), denominator));
}

struct Sgd {
  template <class D, class V>
  static HWY_INLINE V apply(D d, const UpdateRule& rule, V weight, V gradient, const State& state) {
    if (has_array(rule.arrays, 0)) {
      const V decayed = hn::Mul(state.get(d, 0), hn::Set(d, rule.momentum));
      const V velocity = add_scaled(d, decayed, gradient, rule.mean_rate);
      state.set(d, 0, velocity);
      gradient = rule.nesterov ? add_scaled(d, gradient, velocity, rule.momentum) : velocity;
    }
    return add_scaled(d, weight, gradient, rule.step_size);
  }
};

struct Adam {
  template <class D, class V>
  static HWY_INLINE V apply(D d, const UpdateRule& rule, V weight, V gradient, const State& state) {
    const V mean = lerp(d, state.get(d, 0), gradient, rule.mean_rate);
    state.set(d, 0, mean);
    V square = update_square(d, rule, gradient, state, 1);
    if (has_array(rule.arrays, 2)) {
      square = hn::Max(square, state.get(d, 2));
      state.set(d, 2, square);
    }
    const V root = hn::Div(hn::Sqrt(square), hn::Set(d, rule.root_correction));
    return descend(d, rule, hn::Mul(weight, hn::Set(d, rule.shrink)), mean,
                   hn::Add(root, hn::Set(d, rule.eps)));
  }
};

struct Adagrad {
  template <class D, class V>
  static HWY_INLINE V apply(D d, const UpdateRule& rule, V weight, V gradient, const State& state) {
    const V root = hn::Sqrt(update_square(d, rule, gradient, state, 0));
    return descend(d, rule, weight, gradient, hn::Add(root, hn::Set(d, rule.eps)));
  }
};

struct RmsProp {
  template <class D, class V>
  static HWY_INLINE V apply(D d, const UpdateRule& rule, V weight, V gradient, const State& state) {
    V variance = update_square(d, rule, gradient, state, 0);
    if (has_array(rule.arrays, 2)) {
      const V mean = lerp(d, state.get(d, 2), gradient, rule.mean_rate);
      state.set(d, 2, mean);
      variance = fused(d, hn::Neg(mean), mean, variance);
    }
    const V denominator = hn::Add(hn::Sqrt(variance), hn::Set(d, rule.eps));
    if (!has_array(rule.arrays, 1)) return descend(d, rule, weight, gradient, denominator);
    const V decayed = hn::Mul(state.get(d, 1), hn::Set(d, rule.momentum));
    const V velocity = hn::Add(decayed, hn::Div(gradient, denominator));
    state.set(d, 1, velocity);
    return add_scaled(d, weight, velocity, rule.step_size);
  }
};

template <class D>
HWY_INLINE hn::Vec<D> sum_at(D d, const GradientSum& gradient, size_t i) {
  const auto scale = hn::Set(d, gradient.slot_scale);
  const bool continues = gradient.folded != nullptr;
  auto total =
      continues ? load(d, gradient.folded + i) : hn::Mul(load(d, gradient.slots[0] + i), scale);
  for (const float* slot : gradient.slots.subspan(continues ? 0 : 1)) {
    total = hn::Add(total, hn::Mul(load(d, slot + i), scale));
  }
  return hn::Mul(total, hn::Set(d, gradient.sum_scale));
}

template <class D>
HWY_INLINE void move_ema(D d, const Parameters& parameters, hn::Vec<D> weight, size_t i) {
  hn::StoreU(lerp(d, load(d, parameters.ema + i), weight, parameters.ema_rate), d,
             parameters.new_ema + i);
}

// The structs come by value, so that the compiler knows that no store changes them. `new_state`
// begins at element `origin`.
template <class Optimizer, class D>
HWY_NOINLINE bool step_range(D d, const UpdateRule rule, const GradientSum sum,
                             const Parameters parameters, size_t origin, size_t begin, size_t end) {
  for (size_t i = begin; i < end; i += hn::Lanes(d)) {
    auto gradient = sum_at(d, sum, i);
    if (HWY_UNLIKELY(!hn::AllTrue(d, hn::IsFinite(gradient)))) return false;
    const auto weight = load(d, parameters.weights + i);
    if (rule.maximize) gradient = hn::Neg(gradient);
    if (rule.l2 != 0) gradient = add_scaled(d, gradient, weight, rule.l2);
    const auto next = Optimizer::apply(d, rule, weight, gradient, State{parameters, i, i - origin});
    hn::StoreU(next, d, parameters.new_weights + i);
    if (parameters.ema != nullptr) move_ema(d, parameters, next, i);
  }
  return true;
}

using Full = hn::ScalableTag<float>;
using Single = hn::CappedTag<float, 1>;

constexpr size_t kBurstElements = 256;

/// Writes the state past the cache, which saves reading the old contents of blocks that nobody
/// looks at before the next step. It goes in bursts, one array after another: taking turns between
/// arrays at every vector is three times slower on AMD's cores.
template <class Optimizer>
bool step_streaming(const UpdateRule& rule, const GradientSum& sum, const Parameters& parameters,
                    size_t count) {
  HWY_ALIGN_MAX std::array<std::array<float, kBurstElements>, kStateArrays> burst;
  Parameters staged = parameters;
  for (size_t array = 0; array < kStateArrays; ++array)
    staged.new_state[array] = burst[array].data();
  for (size_t first = 0; first < count; first += kBurstElements) {
    if (!step_range<Optimizer>(Full(), rule, sum, staged, first, first, first + kBurstElements))
      return false;
    for (size_t array = 0; array < kStateArrays; ++array) {
      if (!has_array(rule.arrays, array)) continue;
      float* to = parameters.new_state[array] + first;
      for (size_t i = 0; i < kBurstElements; i += hn::Lanes(Full()))
        hn::Stream(hn::Load(Full(), burst[array].data() + i), Full(), to + i);
    }
  }
  hwy::FlushStream();
  return true;
}

template <class Optimizer>
bool step_with(const UpdateRule& rule, const GradientSum& sum, const Parameters& parameters,
               size_t count) {
  bool stream = count >= kStreamElements;
  for (size_t array = 0; array < kStateArrays; ++array) {
    const float* to = parameters.new_state[array];
    if (!has_array(rule.arrays, array)) continue;
    stream = stream && to != parameters.state[array] &&
             reinterpret_cast<uintptr_t>(to) % (hn::Lanes(Full()) * sizeof(float)) == 0;
  }
  const size_t streamed = stream ? count - count % kBurstElements : 0;
  const size_t whole = count - count % hn::Lanes(Full());
  return (!stream || step_streaming<Optimizer>(rule, sum, parameters, streamed)) &&
         step_range<Optimizer>(Full(), rule, sum, parameters, 0, streamed, whole) &&
         step_range<Optimizer>(Single(), rule, sum, parameters, 0, whole, count);
}

}  // namespace

bool step(const UpdateRule& rule, const GradientSum& gradient, const Parameters& parameters,
          size_t count) {
  switch (rule.optimizer) {
    case OptimizerKind::SGD:
      return step_with<Sgd>(rule, gradient, parameters, count);
    case OptimizerKind::Adam:
    case OptimizerKind::AdamW:
      return step_with<Adam>(rule, gradient, parameters, count);
    case OptimizerKind::Adagrad:
      return step_with<Adagrad>(rule, gradient, parameters, count);
    case OptimizerKind::RMSprop:
      return step_with<RmsProp>(rule, gradient, parameters, count);
    case OptimizerKind::SparseAdam:
    case OptimizerKind::RowwiseAdagrad:
    case OptimizerKind::OnWorkers:
    case OptimizerKind::None:
      break;  // Servers take no dense step for these.
  }
  return false;
}

void update_ema(const Parameters& parameters, size_t count) {
  if (parameters.ema == nullptr) return;
  const size_t lanes = hn::Lanes(Full());
  size_t i = 0;
  for (; i + lanes <= count; i += lanes)
    move_ema(Full(), parameters, load(Full(), parameters.new_weights + i), i);
  for (; i < count; ++i)
    move_ema(Single(), parameters, load(Single(), parameters.new_weights + i), i);
}

void sum(const GradientSum& gradient, float* out, size_t count) {
  const size_t lanes = hn::Lanes(Full());
  size_t i = 0;
  for (; i + lanes <= count; i += lanes) hn::StoreU(sum_at(Full(), gradient, i), Full(), out + i);
  for (; i < count; ++i) hn::StoreU(sum_at(Single(), gradient, i), Single(), out + i);
}

// Element i goes to accumulator i % 16 whatever the vector width. The compiler vectorises this
// for each target, and may not reorder it.
double sum_of_squares(const float* values, size_t count) {
  constexpr size_t kAccumulators = 16;
  std::array<double, kAccumulators> partial{};
  const auto square = [](double value) { return value * value; };
  size_t i = 0;
  for (; i + kAccumulators <= count; i += kAccumulators) {
    for (size_t lane = 0; lane < kAccumulators; ++lane) partial[lane] += square(values[i + lane]);
  }
  for (; i < count; ++i) partial[i % kAccumulators] += square(values[i]);
  double total = 0;
  for (const double value : partial) total += value;
  return total;
}

}  // namespace shardstep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardstep::kernels {

HWY_EXPORT(step);
HWY_EXPORT(update_ema);
HWY_EXPORT(sum);
HWY_EXPORT(sum_of_squares);

bool step(const UpdateRule& rule, const GradientSum& gradient, const Parameters& parameters,
          size_t count) {
  return HWY_DYNAMIC_DISPATCH(step)(rule, gradient, parameters, count);
}

void update_ema(const Parameters& parameters, size_t count) {
  HWY_DYNAMIC_DISPATCH(update_ema)(parameters, count);
}

void sum(const GradientSum& gradient, float* out, size_t count) {
  HWY_DYNAMIC_DISPATCH(sum)(gradient, out, count);
}

double sum_of_squares(const float* values, size_t count) {
  return HWY_DYNAMIC_DISPATCH(sum_of_squares)(values, count);
}

}  // namespace shardstep::kernels
#endif
