#include "worker/core/weight_guard.h"

#include <algorithm>

#include <fmt/format.h>

#include "common/text.h"

namespace shardstep {

WeightGuard::WeightGuard(const JobSpec& spec, Packer& packer, Neighbours& neighbours)
    : spec_(spec),
      packer_(packer),
      neighbours_(neighbours),
      stamps_(spec.tensors.size()),
      trained_by_another_(spec.tensors.size()) {}

void WeightGuard::accept(size_t tensor, const TensorView& value, std::optional<int64_t> step) {
  if (value && spec_.tensors[tensor].kind != TensorKind::Local)
    stamps_[tensor] = Stamp(packer_, value, step);
}

void WeightGuard::claim(std::span<const TensorView> values, const Groups& groups) {
  if (groups.of_tensor == claimed_) return;
  claimed_ = groups.of_tensor;
  std::set<const void*> trained;
  for (size_t i = 0; i < values.size(); ++i) {
    if (claimed_[i] >= 0 && values[i]) trained.insert(values[i].data);
  }
  neighbours_.set_trained(std::move(trained));
}

void WeightGuard::check(std::span<const TensorView> values, const Groups& groups,
                        Session* session) {
  claim(values, groups);
  std::vector<bool> suspect(values.size());
  const auto examine = [&](size_t i) {
    if (values[i].elements == 0 || spec_.tensors[i].kind == TensorKind::Local) return;
    suspect[i] = !stamps_[i].matches(packer_, values[i]);
    if (!suspect[i]) stamps_[i].relax();
  };
  for (size_t i = 0; i < values.size(); ++i) {
    if (groups.of_tensor[i] >= 0) examine(i);
  }
  for (const uint32_t i : groups.strays) {
    if (!trained_by_another_[i])
      trained_by_another_[i] = neighbours_.another_trains(values[i].data);
    if (!trained_by_another_[i]) examine(i);
  }
  if (std::find(suspect.begin(), suspect.end(), true) == suspect.end()) return;

  // A parameter that was only put back as it was, after evaluating with averaged weights say, is
  // fine. So the servers' copy has the last word.
  size_t edited = values.size();
  for (size_t i = values.size(); i-- > 0;) {
    if (suspect[i] && (session == nullptr || has_rows(spec_.tensors[i]))) edited = i;
  }
  const auto compare = [&](const IncomingChunk& chunk) {
    for (const Segment& segment : packer_.changed_segments(chunk)) {
      if (suspect[segment.tensor] && !packer_.matches(chunk, segment, values[segment.tensor])) {
        edited = std::min<size_t>(edited, segment.tensor);
      }
    }
  };
  if (edited == values.size()) session->fetch(-1, compare);
  if (edited < values.size() && is_open(spec_)) {
    throw UsageError(
        quote(spec_.tensors[edited].name) +
        " was edited after the optimizer was made. In an elastic or asynchronous job only "
        "the servers change weights. Load them before making the optimizer, and evaluate "
        "other weights in a copy of the model.");
  }
  if (edited < values.size()) {
    throw UsageError(
        quote(spec_.tensors[edited].name) +
        (groups.of_tensor[edited] >= 0
             ? " was edited after the optimizer was made, and the servers' weights would overwrite "
               "the edit. Load weights before making the optimizer, or call "
               "optimizer.job.push_weights() on every rank after editing them."
             : " has a gradient and is being changed, but not by a DistributedOptimizer, so its "
               "gradient is not averaged and the ranks would drift apart. Put it in one."));
  }
  for (size_t i = 0; i < values.size(); ++i) {
    if (suspect[i]) stamps_[i] = Stamp(packer_, values[i], std::nullopt);
  }
}

}  // namespace shardstep
