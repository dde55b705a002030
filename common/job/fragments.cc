#include "common/job/fragments.h"

#include <algorithm>

#include "common/base/arithmetic.h"

namespace shardstep {

std::vector<uint32_t> fragments_of(const JobSpec& spec) {
  const uint32_t count = spec.mode == Mode::Local ? spec.fragments : 1;
  std::vector<uint32_t> fragments(spec.tensors.size(), count - 1);
  const auto trained_elements = [](const TensorSpec& tensor) {
    return tensor.kind == TensorKind::Parameter ? element_count(tensor) : 0;
  };
  uint64_t total = 0;
  for (const TensorSpec& tensor : spec.tensors) total += trained_elements(tensor);
  uint64_t before = 0;
  for (size_t i = 0; i < fragments.size(); ++i) {
    const uint64_t elements = trained_elements(spec.tensors[i]);
    if (elements > 0) fragments[i] = static_cast<uint32_t>((before + elements / 2) * count / total);
    before += elements;
  }
  return fragments;
}

uint64_t next_round_due(const JobSpec& spec, uint64_t step) {
  const uint64_t within = step % spec.local_steps;
  const uint64_t past = within * spec.fragments / spec.local_steps;
  return step - within + divide_up((past + 1) * spec.local_steps, spec.fragments);
}

uint32_t fragment_due_at(const JobSpec& spec, uint64_t step) {
  return static_cast<uint32_t>((step - 1) % spec.local_steps * spec.fragments / spec.local_steps);
}

std::vector<int32_t> outer_group_of(const JobSpec& spec) {
  std::vector<int32_t> groups(spec.tensors.size());
  std::transform(
      spec.tensors.begin(), spec.tensors.end(), groups.begin(),
      [](const TensorSpec& each) { return each.kind == TensorKind::Parameter ? 0 : -1; });
  return groups;
}

}  // namespace shardstep
