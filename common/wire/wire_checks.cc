#include "common/wire/wire_checks.h"

namespace shardstep {
namespace {

template <typename T>
size_t length_of(const T* vector) {
  return vector == nullptr ? 0 : vector->size();
}

template <typename Holder>
void expect_aligned_index(const Holder* holder) {
  if (holder != nullptr && holder->index() != nullptr) expect_aligned(holder->index()->steps());
}

using TensorSpecs = flatbuffers::Vector<flatbuffers::Offset<wire::TensorSpec>>;

const wire::Decision* decision_in(const wire::Envelope& envelope) {
  const auto* round = envelope.body_as_Replicate();
  return round == nullptr ? envelope.body_as_Decision() : round->decision();
}

const wire::Done* done_in(const wire::Envelope& envelope) {
  const auto* round = envelope.body_as_Replicate();
  return round == nullptr ? envelope.body_as_Done() : round->outcome();
}

/// The State tensors that a message lists, or null.
const TensorSpecs* state_in(const wire::Envelope& envelope) {
  if (const auto* snapshot = envelope.body_as_Snapshot()) return snapshot->state();
  if (const auto* adoption = envelope.body_as_AdoptSnapshot()) return adoption->state();
  const wire::Done* done = done_in(envelope);
  return done == nullptr ? nullptr : done->state();
}

const wire::JobSpec* job_in(const wire::Envelope& envelope) {
  if (const auto* attach = envelope.body_as_Attach()) return attach->spec();
  if (const auto* open = envelope.body_as_Open()) return open->spec();
  if (const auto* poll = envelope.body_as_Poll()) return poll->spec();
  const auto* claim = envelope.body_as_Claim();
  return claim == nullptr ? nullptr : claim->spec();
}

const wire::JobRecord* record_in(const wire::Envelope& envelope) {
  if (const auto* answer = envelope.body_as_Polled()) return answer->record();
  if (const auto* claim = envelope.body_as_Claim()) return claim->record();
  const auto* amendment = envelope.body_as_Amend();
  return amendment == nullptr ? nullptr : amendment->record();
}

const wire::Moved* move_in(const wire::Envelope& envelope) {
  const auto* started = envelope.body_as_Started();
  return started == nullptr ? envelope.body_as_Moved() : started->moved();
}

void expect_aligned_shapes(const TensorSpecs* tensors) {
  for (size_t i = 0; i < length_of(tensors); ++i) expect_aligned(tensors->Get(i)->shape());
}

}  // namespace

void expect_no_sharing(const wire::Envelope& envelope, size_t header_bytes) {
  size_t total = 0;
  const auto add = [&](size_t bytes) {
    total += bytes;
    expect(total <= header_bytes, "a message header refers to more than it holds");
  };
  const auto add_strings = [&](const auto* strings) {
    for (size_t i = 0; i < length_of(strings); ++i) add(1 + strings->Get(i)->size());
  };

  const auto add_states = [&](const auto* holder) {
    for (size_t i = 0; holder != nullptr && i < length_of(holder->states()); ++i) {
      const wire::NamedState* state = holder->states()->Get(i);
      add(1 + length_of(state->name()) + length_of(state->value()));
    }
  };

  const auto add_metrics = [&](const auto* metrics) {
    for (size_t i = 0; i < length_of(metrics); ++i) add(1 + length_of(metrics->Get(i)->name()));
  };
  const auto add_commit = [&](const wire::Commit* commit) {
    if (commit == nullptr) return;
    add_states(commit->report());
    add_metrics(commit->metrics());
  };
  const auto add_progress = [&](const auto* holder) {
    if (holder == nullptr || holder->progress() == nullptr) return;
    add_states(holder->progress());
    add_metrics(holder->progress()->metrics());
    add_metrics(holder->progress()->validation());
  };

  const auto add_tensors = [&](const TensorSpecs* tensors) {
    for (size_t i = 0; i < length_of(tensors); ++i) {
      const wire::TensorSpec* tensor = tensors->Get(i);
      add(length_of(tensor->name()) + length_of(tensor->shape()) + length_of(tensor->host()));
      add_strings(tensor->aliases());
    }
  };

  add_tensors(state_in(envelope));
  if (const auto* beat = envelope.body_as_Heartbeat();
      beat != nullptr && beat->collectives() != nullptr) {
    const auto* calls = beat->collectives()->unfinished();
    for (size_t i = 0; i < length_of(calls); ++i)
      add(1 + length_of(calls->Get(i)->members()) + length_of(calls->Get(i)->what()));
  }
  add_states(envelope.body_as_Report());
  if (const auto* snapshot = envelope.body_as_Snapshot()) add_states(snapshot->report());
  add_commit(envelope.body_as_Commit());
  if (const auto* request = envelope.body_as_Checkpoint()) add_states(request->report());
  if (const auto* turn = envelope.body_as_NextTurn()) add_commit(turn->commit());
  if (const auto* apply = envelope.body_as_Apply()) add_commit(apply->commit());
  if (const auto* request = envelope.body_as_Request();
      request != nullptr && request->result() != nullptr) {
    add_states(request->result()->report());
    add_metrics(request->result()->metrics());
  }
  if (const auto* decision = decision_in(envelope)) add_metrics(decision->metrics());
  if (const auto* done = done_in(envelope)) add_metrics(done->metrics());
  add_progress(envelope.body_as_Lease());
  add_progress(envelope.body_as_Started());
  add_progress(envelope.body_as_Loaded());
  add_progress(envelope.body_as_Save());
  add_progress(envelope.body_as_Describe());
  if (const auto* loaded = envelope.body_as_Loaded()) add_progress(loaded->description());
  if (const auto* moved = move_in(envelope)) add_strings(moved->servers());
  if (const auto* record = record_in(envelope)) {
    add_strings(record->servers());
    add_strings(record->former());
  }
  if (const auto* files = envelope.body_as_Files()) add_strings(files->names());
  if (const auto* list = envelope.body_as_Jobs()) {
    for (size_t i = 0; i < length_of(list->jobs()); ++i)
      add(length_of(list->jobs()->Get(i)->name()) + length_of(list->jobs()->Get(i)->moved_to()));
  }

  if (const wire::JobSpec* spec = job_in(envelope)) {
    add_strings(spec->addresses());
    add_tensors(spec->tensors());
  }
  const auto add_contributions = [&](const auto* holder) {
    for (size_t i = 0; holder != nullptr && i < length_of(holder->contributions()); ++i) {
      const wire::Contribution* contribution = holder->contributions()->Get(i);
      add(length_of(contribution->revisions()) + length_of(contribution->present()));
    }
  };
  add_contributions(decision_in(envelope));
  add_contributions(envelope.body_as_Fold());
}

void expect_aligned(const wire::JobSpec* spec) {
  if (spec == nullptr) return;
  expect_aligned(spec->server_ids());
  expect_aligned_shapes(spec->tensors());
}

void expect_aligned(const wire::Commit* commit) { expect_aligned_index(commit); }

void expect_aligned(const wire::Envelope& envelope) {
  if (const auto* channel_header = envelope.channel_header())
    expect_aligned(channel_header->returned());
  expect_aligned(job_in(envelope));
  if (const auto* apply = envelope.body_as_Apply()) expect_aligned(apply->commit());
  if (const auto* turn = envelope.body_as_NextTurn()) expect_aligned(turn->commit());
  if (const auto* files = envelope.body_as_Files()) expect_aligned(files->sizes());
  if (const auto* norm = envelope.body_as_PartialNorm()) expect_aligned(norm->digits());
  if (const auto* beat = envelope.body_as_Heartbeat();
      beat != nullptr && beat->activity() != nullptr)
    expect_aligned(beat->activity()->stretches());
  expect_aligned_shapes(state_in(envelope));
  expect_aligned_index(envelope.body_as_Commit());
  expect_aligned_index(decision_in(envelope));
  expect_aligned_index(done_in(envelope));
  expect_aligned_index(envelope.body_as_Loaded());
  expect_aligned_index(envelope.body_as_Save());
}

}  // namespace shardstep
