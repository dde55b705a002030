#pragma once

#include <cstdint>
#include <locale>
#include <set>
#include <sstream>
#include <string>
#include <utility>

#include "shardstep/distributed_optimizer.h"

namespace shardstep {

/// Loss scaling for float16 training, with the calls and defaults of Python's torch.amp.GradScaler.
/// An overflow on any rank skips the step and lowers the scale on all of them.
class GradScaler {
 public:
  explicit GradScaler(double init_scale = 65536, double growth_factor = 2,
                      double backoff_factor = 0.5, int64_t growth_interval = 2000)
      : scale_(init_scale),
        growth_factor_(growth_factor),
        backoff_factor_(backoff_factor),
        growth_interval_(growth_interval) {}

  double get_scale() const { return scale_; }
  at::Tensor scale(const at::Tensor& loss) const { return loss.mul(scale_); }

  /// The servers unscale, so grad() changes only if it holds the result of average_gradients().
  void unscale_(DistributedOptimizer& optimizer) {
    if (unscaled_.insert(&optimizer).second) optimizer.unscale(scale_);
  }

  void step(DistributedOptimizer& optimizer) {
    unscale_(optimizer);
    optimizer.step();
    overflowed_ = overflowed_ || optimizer.job().skipped();
  }

  /// Once per iteration, after every optimizer has stepped.
  void update() {
    advance(std::exchange(overflowed_, false));
    unscaled_.clear();
  }

  /// In an elastic job: register the scaler, and call this from SlotHooks::advance. In a fixed one
  /// update() has done it.
  void advance(bool overflowed) {
    clean_steps_ = overflowed ? 0 : clean_steps_ + 1;
    if (overflowed) scale_ *= backoff_factor_;
    if (clean_steps_ == growth_interval_) {
      scale_ *= growth_factor_;
      clean_steps_ = 0;
    }
  }

  /// For Job::register_state().
  std::string state_dict() const {
    std::ostringstream text;
    text.imbue(std::locale::classic());
    text.precision(17);
    text << scale_ << ' ' << clean_steps_;
    return text.str();
  }
  void load_state_dict(const std::string& state) {
    std::istringstream text(state);
    text.imbue(std::locale::classic());
    if (!(text >> scale_ >> clean_steps_)) throw DataError("the state is not a GradScaler's.");
  }

 private:
  double scale_;
  double growth_factor_;
  double backoff_factor_;
  int64_t growth_interval_;
  int64_t clean_steps_ = 0;
  bool overflowed_ = false;
  std::set<const DistributedOptimizer*> unscaled_;
};

}  // namespace shardstep
