#include "worker/core/modes/pending_step.h"

#include <numeric>

namespace shardstep {

PendingStep::PendingStep(WorkerState& worker, StepGradient gradient)
    : worker_(worker), values_(std::move(gradient.values)), written_(values_.size()) {
  const Placement& placement = *worker.placement;
  for (size_t i = 0; i < values_.size(); ++i) missing_.push_back(placement.of_tensor(i).size());
  for (const Chunk& chunk : placement.chunks()) {
    if (chunk.is_buffer && worker.settings.rank != 0) ++missing_buffers_;
  }
  auto buffers = worker.offer_buffers(values_, gradient.commit);
  worker.session().post(worker.commit_command(std::move(gradient.commit), std::move(buffers)));
  ++worker.steps;
  follow([this] { return missing_buffers_ == 0; });
}

void PendingStep::follow(const std::function<bool()>& enough) {
  if (done_) return;
  try {
    done_ =
        worker_.session().follow([this](const IncomingChunk& chunk) { on_chunk(chunk); }, enough);
  } catch (...) {
    worker_.packer->finish_unpacking();  // The program may free the tensors now.
    worker_.registration.leave();
    throw;
  }
  worker_.packer->finish_unpacking();
}

void PendingStep::on_chunk(const IncomingChunk& chunk) {
  // It comes again, with the same bits, if a server is lost in the middle of the step.
  if (!arrived_.insert(chunk.data.chunk).second) return;
  worker_.packer->unpack(chunk, values_);
  const Chunk& layout = worker_.placement->chunks()[chunk.data.chunk];
  if (layout.is_buffer) {
    --missing_buffers_;
    return;
  }
  for (const Segment& segment : layout.segments) --missing_[segment.tensor];
  for (const Segment& segment : worker_.packer->changed_segments(chunk))
    written_[segment.tensor] = true;
}

void PendingStep::need(uint32_t tensor) {
  follow([&] { return missing_.at(tensor) == 0; });
  release({tensor});
}

void PendingStep::finish() {
  follow([] { return false; });
  std::vector<uint32_t> all(values_.size());
  std::iota(all.begin(), all.end(), 0);
  release(all);
  worker_.pusher.start_round();
  if (done_) worker_.record_step(*done_, false);
}

void PendingStep::release(const std::vector<uint32_t>& tensors) {
  std::vector<uint32_t> changed;
  for (const uint32_t tensor : tensors) {
    if (written_[tensor]) changed.push_back(tensor);
    written_[tensor] = false;
  }
  if (changed.empty()) return;
  worker_.model.mark_written(changed);
  for (const uint32_t tensor : changed) {
    ++values_[tensor].version;
    worker_.guard.accept(tensor, values_[tensor], worker_.steps);
  }
}

}  // namespace shardstep
