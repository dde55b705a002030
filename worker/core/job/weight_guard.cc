#include "worker/core/job/weight_guard.h"

#include <algorithm>

#include <fmt/format.h>

#include "common/base/text.h"

namespace shardstep {

WeightGuard::WeightGuard(const JobSpec& spec, ChunkPacker& packer,
                         OpenWorkerRegistration& registration)
    : spec_(spec),
      packer_(packer),
      registration_(registration),
      fingerprints_(spec.tensors.size()),
      trained_by_another_(spec.tensors.size()) {}

void WeightGuard::accept(size_t tensor, const TensorView& value, std::optional<int64_t> step) {
  if (value && spec_.tensors[tensor].kind != TensorKind::Local)
    fingerprints_[tensor] = TensorFingerprint(packer_, value, step);
}

void WeightGuard::claim(std::span<const TensorView> values, const ParameterGroups& groups) {
  if (groups.of_tensor == claimed_) return;
  claimed_ = groups.of_tensor;
  std::set<const void*> trained;
  for (size_t i = 0; i < values.size(); ++i) {
    if (claimed_[i] >= 0 && values[i]) trained.insert(values[i].data);
  }
  registration_.set_trained(std::move(trained));
}

bool WeightGuard::is_suspect(size_t tensor, const TensorView& value,
                             const ParameterGroups& groups) {
  const TensorKind kind = spec_.tensors[tensor].kind;
  if (value.elements == 0 || kind == TensorKind::Local || kind == TensorKind::Buffer) return false;
  if (groups.of_tensor[tensor] < 0) {
    if (!trained_by_another_[tensor])
      trained_by_another_[tensor] = registration_.another_trains(value.data);
    if (trained_by_another_[tensor]) return false;
  }
  if (!fingerprints_[tensor].matches(packer_, value)) return true;
  fingerprints_[tensor].relax();
  return false;
}

// A parameter that was only put back as it was, after evaluating with averaged weights say, is
// fine. So the servers' copy has the last word.
std::optional<size_t> WeightGuard::first_edited(std::span<const TensorView> values,
                                                const std::vector<bool>& suspect,
                                                Session* session) {
  if (std::find(suspect.begin(), suspect.end(), true) == suspect.end()) return std::nullopt;
  for (size_t i = 0; i < values.size(); ++i) {
    if (suspect[i] && (session == nullptr || has_rows(spec_.tensors[i]))) return i;
  }
  size_t edited = values.size();
  session->fetch(-1, [&](const IncomingChunk& chunk) {
    for (const Segment& segment : packer_.changed_segments(chunk)) {
      if (suspect[segment.tensor] && !packer_.matches(chunk, segment, values[segment.tensor])) {
        edited = std::min<size_t>(edited, segment.tensor);
      }
    }
  });
  if (edited < values.size()) return edited;
  for (size_t i = 0; i < values.size(); ++i) {
    if (suspect[i]) fingerprints_[i] = TensorFingerprint(packer_, values[i], std::nullopt);
  }
  return std::nullopt;
}

void WeightGuard::check(std::span<const TensorView> values, const ParameterGroups& groups,
                        Session* session) {
  claim(values, groups);
  std::vector<bool> suspect(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    if (groups.of_tensor[i] >= 0) suspect[i] = is_suspect(i, values[i], groups);
  }
  for (const uint32_t i : groups.strays) suspect[i] = is_suspect(i, values[i], groups);
  const auto edited = first_edited(values, suspect, session);
  if (!edited) return;
  const std::string name = quote(spec_.tensors[*edited].name);
  if (is_open(spec_)) {
    throw UsageError(
        name +
        " was edited after the optimizer was made. In an elastic or asynchronous job only "
        "the servers change weights. Load them before making the optimizer, and evaluate "
        "other weights in a copy of the model.");
  }
  throw UsageError(
      name +
      (groups.of_tensor[*edited] >= 0
           ? " was edited after the optimizer was made, and the servers' weights would overwrite "
             "the edit. Load weights before making the optimizer, or call "
             "optimizer.job.push_weights() on every rank after editing them. With "
             "step_on=\"workers\" edits simply work."
           : " has a gradient and is being changed, but not by a DistributedOptimizer, so its "
             "gradient is not averaged and the ranks would drift apart. Put it in one, or pass "
             "step_on=\"workers\"."));
}

void WeightGuard::warn_of_frozen_edits(std::span<const TensorView> values,
                                       const ParameterGroups& groups, Session* session) {
  if (has_warned_) return;
  std::vector<bool> suspect(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    if (groups.of_tensor[i] < 0) suspect[i] = is_suspect(i, values[i], groups);
  }
  const auto edited = first_edited(values, suspect, session);
  if (!edited) return;
  has_warned_ = true;
  say(fmt::format(
      "{}: warning: {} has changed, and the optimizer does not train it. Checkpoints keep its old "
      "value, which an export or a resumed run would get. To have it resumed, give its module to "
      "job.register_state().",
      job_label(spec_), quote(spec_.tensors[*edited].name)));
}

void WeightGuard::warn_of_last_edits(std::span<const TensorView> values,
                                     const ParameterGroups& groups, Session* session,
                                     bool with_buffers) {
  std::vector<bool> suspect(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    const TensorSpec& tensor = spec_.tensors[i];
    suspect[i] = tensor.kind == TensorKind::Buffer
                     ? with_buffers && session != nullptr && values[i] && !tensor.transient
                     : is_suspect(i, values[i], groups);
  }
  const auto edited = first_edited(values, suspect, session);
  if (!edited) return;
  say(fmt::format(
      "{}: warning: {} was edited after the last step, and the checkpoint does not have that edit. "
      "{}",
      job_label(spec_), quote(spec_.tensors[*edited].name),
      is_open(spec_) ? "Edit and save the model after close()."
                     : "To keep it, call optimizer.job.push_weights() on every rank before "
                       "close()."));
}

void WeightGuard::require_last_model(std::span<const TensorView> values,
                                     const ParameterGroups& groups, int64_t step,
                                     std::string digest) {
  as_built_ = std::move(digest);
  const auto last = registration_.last_model();
  if (!last || step == 0) return;
  bool is_same = false;
  for (size_t i = 0; i < std::min(values.size(), last->as_left.size()); ++i) {
    if (groups.of_tensor[i] < 0 || values[i].elements == 0) continue;
    // On a device a fingerprint has no sample, and only the version count can tell.
    is_same = packer_.is_host() ? last->as_left[i].has_same_values(packer_, values[i])
                                : last->as_left[i].matches(packer_, values[i]);
    if (!is_same) break;
  }
  if (is_same) return;
  // A script that names its job and builds the very same model again is acting out a restart.
  if (!as_built_.empty() && as_built_ == last->as_built) {
    return say(fmt::format(
        "{}: warning: this model takes over the weights of the one that this process has trained. "
        "To train a new one, give each optimizer its own name=.",
        job_label(spec_)));
  }
  throw UsageError(fmt::format(
      "{}: this process has already trained a model in it, to step {}, and this one would take "
      "over those weights. To train a new model, as for a fold or a trial, give each optimizer its "
      "own name=. To go on from the checkpoint, pass resume=\"allow\".",
      job_label(spec_), step));
}

}  // namespace shardstep
