#include "worker/core/job/gradient_pusher.h"

#include <algorithm>

#include <fmt/format.h>

#include "common/base/text.h"

namespace shardstep {

GradientPusher::GradientPusher(const JobSpec& spec, ChunkPacker& packer, ChunkPacker::Send send)
    : spec_(spec),
      packer_(packer),
      send_([send = std::move(send)](OutgoingChunk chunk) {
        chunk.is_gradient = true;
        send(std::move(chunk));
      }),
      chunks_(packer.placement().chunks().size()),
      gradients_(spec.tensors.size()),
      fingerprints_(spec.tensors.size()),
      stamped_at_(spec.tensors.size()),
      fresh_(spec.tensors.size()),
      edited_(spec.tensors.size()) {}

bool GradientPusher::before_gradient(uint32_t tensor, const TensorView& gradient) {
  if (const auto storage = storages_.find(gradient.owner.get());
      storage != storages_.end() && storage->second.version != gradient.version) {
    storage->second.untouched_since = hooks_;
  }
  if (!fingerprints_[tensor] || is_as_backward_left_it(tensor, gradient)) return false;
  edited_[tensor] = !is_cleared(gradient);
  return !edited_[tensor];
}

// Dropping or zeroing a gradient is the one edit that means the same before and after the average.
bool GradientPusher::is_cleared(const TensorView& gradient) const {
  return !gradient || all_zero(packer_.whole_on_host(gradient));
}

void GradientPusher::on_gradient(uint32_t tensor, TensorView gradient, bool hold, int64_t step) {
  fingerprints_[tensor] = TensorFingerprint(packer_, gradient, step);
  stamped_at_[tensor] = hooks_++;
  storages_[gradient.owner.get()].version = gradient.version;
  replace(tensor, std::move(gradient));
  if (hold || fresh_[tensor]) return;
  fresh_[tensor] = true;
  const Placement& placement = packer_.placement();
  for (const uint32_t chunk : placement.of_tensor(tensor)) {
    if (++chunks_[chunk].fresh == placement.chunks()[chunk].segments.size()) push(chunk);
  }
}

void GradientPusher::replace(uint32_t tensor, TensorView gradient) {
  gradients_[tensor] = std::move(gradient);
  for (const uint32_t chunk : packer_.placement().of_tensor(tensor)) chunks_[chunk].revision = 0;
}

// A later backward may add to a gradient while its memory is being sent. That push is torn, and
// also void: the hook of that backward gives the chunk a new revision.
void GradientPusher::push(uint32_t chunk) {
  chunks_[chunk] = {.revision = next_revision()};
  for (const Segment& segment : packer_.placement().chunks()[chunk].segments) {
    fresh_[segment.tensor] = false;
  }
  packer_.pack_gradient(chunk, chunks_[chunk].revision, gradients_, send_);
}

bool GradientPusher::is_as_backward_left_it(uint32_t tensor, const TensorView& gradient) const {
  const auto& fingerprint = fingerprints_[tensor];
  if (!fingerprint || !gradient || gradient.data != gradients_[tensor].data) return false;
  if (fingerprint->matches(packer_, gradient)) return true;
  const auto storage = storages_.find(gradient.owner.get());
  return storage != storages_.end() && storage->second.version == gradient.version &&
         storage->second.untouched_since <= stamped_at_[tensor] &&
         fingerprint->has_same_values(packer_, gradient);
}

std::vector<uint32_t> GradientPusher::complete(std::span<const TensorView> gradients,
                                               msg::Commit& commit) {
  std::vector<uint32_t> changed;
  for (uint32_t tensor = 0; tensor < gradients.size(); ++tensor) {
    const TensorView& gradient = gradients[tensor];
    if (!edited_[tensor] && is_as_backward_left_it(tensor, gradient)) continue;
    if (!gradient && !gradients_[tensor]) continue;
    // A gradient that backward never touched was set by hand, and is averaged as it is.
    if (fingerprints_[tensor] && !is_cleared(gradient)) {
      throw UsageError(fmt::format(
          "the gradient of {} was edited after backward. Under DDP that would edit the average, "
          "and here .grad is only this worker's. To clip, call optimizer.clip_grad_norm_(). For "
          "any other edit, call optimizer.average_gradients() first. With step_on=\"workers\", "
          ".grad is the average, as under DDP.",
          quote(spec_.tensors[tensor].name)));
    }
    changed.push_back(tensor);
  }
  for (const uint32_t tensor : changed) replace(tensor, gradients[tensor]);

  for (size_t tensor = 0; tensor < gradients.size(); ++tensor) {
    commit.present[tensor] = gradients[tensor] ? 1 : 0;
  }
  for (uint32_t chunk = 0; chunk < chunks_.size(); ++chunk) {
    const auto& segments = packer_.placement().chunks()[chunk].segments;
    const auto is_present = [&](const Segment& s) { return commit.present[s.tensor] != 0; };
    if (std::none_of(segments.begin(), segments.end(), is_present)) continue;
    if (chunks_[chunk].revision == 0) push(chunk);
    commit.revisions[chunk] = chunks_[chunk].revision;
  }
  packer_.flush();
  for (uint32_t chunk = 0; chunk < chunks_.size() && commit.non_finite < 0; ++chunk) {
    if (commit.revisions[chunk] != 0) commit.non_finite = packer_.non_finite(chunk);
  }
  committed_.clear();
  if (spec_.codec != Codec::None && commit.non_finite < 0) committed_ = commit.revisions;
  return changed;
}

void GradientPusher::on_outcome(bool was_applied) {
  if (!was_applied) committed_.clear();
  packer_.end_round(std::exchange(committed_, {}));
}

void GradientPusher::forget() {
  std::fill(chunks_.begin(), chunks_.end(), ChunkState());
  std::fill(gradients_.begin(), gradients_.end(), TensorView());
  std::fill(fingerprints_.begin(), fingerprints_.end(), std::nullopt);
  std::fill(edited_.begin(), edited_.end(), false);
  storages_.clear();
  std::fill(fresh_.begin(), fresh_.end(), false);
}

void GradientPusher::start_round() {
  revision_ = 0;
  std::fill(chunks_.begin(), chunks_.end(), ChunkState());
  std::fill(fresh_.begin(), fresh_.end(), false);
}

}  // namespace shardstep
