#include "worker/core/optimizer_state.h"

#include "worker/core/job_checks.h"

namespace shardstep {

StateIndex OptimizerState::checked_index(const JobSpec& spec) const {
  StateIndex index{.steps = steps, .arrays = std::vector<uint8_t>(spec.tensors.size())};
  for (size_t array = 0; array < kStateArrays; ++array) {
    for (size_t i = 0; i < spec.tensors.size(); ++i) {
      if (!arrays[array].at(i) || spec.tensors[i].kind == TensorKind::Local) continue;
      check_state(spec.tensors[i], arrays[array][i]);
      index.arrays[i] |= 1U << array;
    }
  }
  return index;
}

std::vector<uint64_t> fetch_state(const JobSpec& spec, Session& session, HostPacker& packer,
                                  const CreateState& create) {
  StateIndex index;
  const auto names = state_array_names(spec.optimizer);
  for (size_t array = 0; array < kStateArrays && !names[array].empty(); ++array) {
    std::vector<TensorView> views(spec.tensors.size());
    const auto need = [&](uint32_t tensor) {
      if (views[tensor]) return;
      views[tensor] = create(tensor, array);
      check_state(spec.tensors[tensor], views[tensor]);
    };
    const msg::Done done =
        session.fetch({.array = static_cast<int>(array)}, [&](const IncomingChunk& chunk) {
          for (const Segment& segment : packer.changed_segments(chunk)) need(segment.tensor);
          packer.unpack(chunk, views);
        });
    expect(done.index && done.index->arrays.size() == views.size() &&
               done.index->steps.size() == views.size(),
           "the optimizer state does not fit the job");
    index = *done.index;
    // An empty tensor has state too, though it is in no chunk.
    for (uint32_t tensor = 0; tensor < views.size(); ++tensor) {
      if (has_array(index.arrays[tensor], array)) need(tensor);
    }
  }
  return index.steps;
}

}  // namespace shardstep
