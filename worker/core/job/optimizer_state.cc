#include "worker/core/job/optimizer_state.h"

#include "worker/core/job/worker_state.h"
#include "worker/core/model/job_checks.h"

namespace shardstep {

StateIndex OptimizerState::checked_index(const JobSpec& spec) const {
  StateIndex index{.steps = steps, .arrays = std::vector<uint8_t>(spec.tensors.size())};
  index.steps.resize(spec.tensors.size());  // Remote modules begin with no state.
  for (size_t array = 0; array < kStateArrays; ++array) {
    for (size_t i = 0; i < arrays[array].size(); ++i) {
      if (!arrays[array][i] || spec.tensors[i].kind == TensorKind::Local) continue;
      check_state(spec.tensors[i], arrays[array][i]);
      index.arrays[i] |= 1U << array;
    }
  }
  return index;
}

StateIndex fetch_array(WorkerState& worker, size_t array, const CreateState& create) {
  const JobSpec& spec = worker.spec;
  std::vector<TensorView> views(spec.tensors.size());
  const auto need = [&](uint32_t tensor) {
    if (views[tensor]) return;
    views[tensor] = create(tensor, array);
    check_state(spec.tensors[tensor], views[tensor]);
  };
  const auto on_chunk = [&](const IncomingChunk& chunk) {
    for (const Segment& segment : worker.state_packer.changed_segments(chunk)) need(segment.tensor);
    worker.state_packer.unpack(chunk, views);
  };
  const std::shared_ptr<void> restore(nullptr, [&](void*) { worker.on_state_rows = nullptr; });
  worker.on_state_rows = [&](const RowBlock& rows) {
    expect(spec.tensors[rows.tensor()].kind == TensorKind::Sparse, "a table's state was sent");
    need(rows.tensor());
    for (size_t i = 0; i < rows.size(); ++i) {
      write_elements(views[rows.tensor()], rows.ids()[i] * rows.dim(), rows.dim(), DType::Float32,
                     rows.row(i));
    }
  };
  msg::Done done;
  worker.sessions->insist(
      [&] { done = worker.session().fetch(static_cast<int>(array), on_chunk); });
  expect(done.index != nullptr, "the optimizer state came without its index");
  const StateIndex& index = *done.index;
  // An empty tensor has state too, though it is in no chunk.
  for (uint32_t tensor = 0; tensor < views.size(); ++tensor) {
    const TensorSpec& it = spec.tensors[tensor];
    if (has_array(index.arrays[tensor], array) && it.kind != TensorKind::Table && it.host.empty())
      need(tensor);
  }
  return index;
}

std::vector<uint64_t> fetch_state(WorkerState& worker, const CreateState& create) {
  StateIndex index;
  const auto names = state_array_names(worker.spec.optimizer);
  for (size_t array = 0; array < kStateArrays && !names[array].empty(); ++array)
    index = fetch_array(worker, array, create);
  return index.steps;
}

void send_state(WorkerState& worker, const OptimizerState& state, bool source) {
  const StateIndex index = state.checked_index(worker.spec);
  for (size_t array = 0; array < kStateArrays; ++array) {
    msg::Commit commit = worker.new_commit(Operation::SetState);
    commit.array = static_cast<uint8_t>(array);
    commit.index = std::make_unique<StateIndex>(index);
    if (source) worker.push_whole(worker.state_packer, state.arrays[array], commit);
    worker.run_round(std::move(commit), {}, nullptr);
  }
}

}  // namespace shardstep
