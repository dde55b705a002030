#include "worker/core/remote/remote_modules.h"

#include <algorithm>

#include <fmt/format.h>

#include "common/base/text.h"
#include "worker/core/remote/remote_module_client.h"

namespace shardstep {
namespace {

/// Enters a host's part, whose tensors begin at `first`.
void merge_commit(const msg::Commit& part, uint32_t first, uint32_t count, msg::Commit& commit) {
  expect(part.revisions.size() == commit.revisions.size() && part.present.size() == count &&
             part.group_of.size() == count && part.non_finite < static_cast<int64_t>(count),
         "a host's commit does not fit the job");
  for (size_t chunk = 0; chunk < part.revisions.size(); ++chunk) {
    if (part.revisions[chunk] != 0) commit.revisions[chunk] = part.revisions[chunk];
  }
  std::copy(part.present.begin(), part.present.end(), commit.present.begin() + first);
  if (commit.operation != Operation::Step) return;
  const auto groups_before = static_cast<int32_t>(commit.groups.size());
  for (uint32_t i = 0; i < count; ++i)
    commit.group_of[first + i] = part.group_of[i] < 0 ? -1 : groups_before + part.group_of[i];
  commit.groups.insert(commit.groups.end(), part.groups.begin(), part.groups.end());
  if (commit.non_finite < 0 && part.non_finite >= 0)
    commit.non_finite = static_cast<int32_t>(first) + part.non_finite;
}

}  // namespace

RemoteModules::RemoteModules(ModelAdapter& model, const Settings& settings, bool with_buffers,
                             size_t local_tensors)
    : rank_(settings.rank) {
  auto first = static_cast<uint32_t>(local_tensors);
  for (RemoteSubmodule& part : model.remote_parts()) {
    if (settings.mode != Mode::Sync) {
      throw UsageError(
          fmt::format("the model has the remote module {}. Those are for fixed synchronous jobs, "
                      "and this one is {}.",
                      quote(part.caller->name()), mode_name(settings.mode)));
    }
    if (std::find(callers_.begin(), callers_.end(), part.caller) != callers_.end()) {
      repeats_.push_back(std::move(part));
      continue;
    }
    const JobSpec* description = callers_.emplace_back(part.caller)->description();
    if (description == nullptr) continue;
    const auto count = static_cast<uint32_t>(  // Its buffers come last.
        std::count_if(description->tensors.begin(), description->tensors.end(), [&](auto& tensor) {
          return with_buffers || tensor.kind != TensorKind::Buffer;
        }));
    if (count > 0) trained_.push_back({std::move(part), first, count});
    first += count;
  }
  if (trained_.empty()) return;
  const std::vector<int32_t> groups = model.groups().of_tensor;
  trains_locally_ = std::any_of(groups.begin(), groups.end(), [](int32_t i) { return i >= 0; });
}

std::vector<TensorSpec> RemoteModules::add_tensors(std::vector<TensorSpec> local) const {
  for (const auto& [part, first, count] : trained_) {
    for (uint32_t i = 0; i < count; ++i) {
      const TensorSpec& own = part.caller->description()->tensors[i];
      TensorSpec& tensor = local.emplace_back(own);
      tensor.host = part.caller->name();
      tensor.name.insert(0, part.prefix);
      for (std::string& alias : tensor.aliases) alias.insert(0, part.prefix);
      for (const RemoteSubmodule& repeat : repeats_) {
        if (repeat.caller != part.caller) continue;
        tensor.aliases.push_back(repeat.prefix + own.name);
        for (const std::string& alias : own.aliases)
          tensor.aliases.push_back(repeat.prefix + alias);
      }
    }
  }
  return local;
}

OptimizerKind RemoteModules::shared_optimizer(OptimizerKind own) const {
  if (trained_.empty()) return own;
  const OptimizerKind shared =
      trains_locally_ ? own : trained_.front().part.caller->description()->optimizer;
  for (const Trained& each : trained_) {
    const RemoteModuleClient& caller = *each.part.caller;
    if (caller.description()->optimizer == shared) continue;
    throw UsageError(fmt::format(
        "the remote module {} is served with {}, and the rest of the model has {}. A job has one "
        "class of optimizer, whose settings may differ.",
        quote(caller.name()), EnumNameOptimizerKind(caller.description()->optimizer),
        EnumNameOptimizerKind(shared)));
  }
  return shared;
}

void RemoteModules::refuse(const char* call) const {
  if (trained_.empty()) return;
  throw UsageError(
      fmt::format("{} is not supported in a job that trains a remote module, as this "
                  "one does {}.",
                  call, quote(trained_.front().part.caller->name())));
}

void RemoteModules::enlist(JobSpec spec, const Admission& admission, Origin origin) {
  spec.server_ids = admission.server_ids;
  std::vector<uint64_t> calls;
  for (const auto& [part, first, count] : trained_) {
    part.caller->set_in_job(true);
    ++claimed_;
    CallMessage call_message(Purpose::Enlist);
    call_message.head.job = std::make_unique<JobSpec>(spec);
    call_message.head.epoch = static_cast<uint64_t>(admission.epoch);
    call_message.head.imported = origin == Origin::Imported;
    call_message.head.slot = rank_;
    call_message.head.first = first;
    call_message.head.count = count;
    calls.push_back(part.caller->request(std::move(call_message)));
  }
  for (size_t i = 0; i < calls.size(); ++i) trained_[i].part.caller->wait(calls[i]);
}

void RemoteModules::push(msg::Commit& commit, int64_t steps) {
  if (commit.operation == Operation::Step) {
    RemoteModuleClient::check_none_forgotten();
    for (const auto& caller : callers_) caller->begin_step();
  }
  std::vector<uint64_t> calls;
  for (const Trained& each : trained_) {
    CallMessage call_message(Purpose::Push);
    call_message.head.operation = commit.operation;
    call_message.head.steps = static_cast<uint64_t>(steps);
    calls.push_back(each.part.caller->request(std::move(call_message)));
  }
  for (size_t i = 0; i < calls.size(); ++i) {
    const CallMessage answer = trained_[i].part.caller->wait(calls[i]);
    expect(answer.head.commit != nullptr, "a host did not commit");
    merge_commit(*answer.head.commit, trained_[i].first, trained_[i].count, commit);
  }
}

void RemoteModules::on_round(const msg::Done& done) {
  if (done.operation == Operation::Close) return;
  for (const Trained& each : trained_) {
    each.part.caller->count_round();
    if (done.operation == Operation::Step) each.part.caller->end_step();
  }
}

void RemoteModules::zero_gradients(bool set_to_none) {
  for (const auto& caller : callers_) caller->zero_gradients(set_to_none);
}

void RemoteModules::dismiss(int64_t steps) {
  for (const Trained& each : trained_) {
    RemoteModuleClient& caller = *each.part.caller;
    try {
      CallMessage call_message(Purpose::Dismiss);
      call_message.head.steps = static_cast<uint64_t>(steps);
      caller.wait(caller.request(std::move(call_message)));
    } catch (const Error&) {
      // The weights are saved. Whoever calls the module again hears what became of its host.
    }
  }
  leave();
}

void RemoteModules::leave() {
  for (; claimed_ > 0; --claimed_) trained_[claimed_ - 1].part.caller->set_in_job(false);
}

}  // namespace shardstep
