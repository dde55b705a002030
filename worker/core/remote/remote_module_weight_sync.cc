#include "worker/core/remote/remote_module_weight_sync.h"

#include <algorithm>

#include <fmt/format.h>

#include "common/base/text.h"
#include "worker/core/model/job_checks.h"

namespace shardstep {
namespace {

constexpr uint64_t kEveryAnswer = UINT64_MAX;

const JobSpec& checked_job(const Head& request, size_t own_tensors) {
  validate(*request.job);
  const std::vector<TensorSpec>& tensors = request.job->tensors;
  expect(request.count > 0 && request.count <= own_tensors &&
             size_t{request.first} + request.count <= tensors.size() &&
             !tensors[request.first].host.empty(),
         "a module does not fit its job");
  return *request.job;
}

}  // namespace

RemoteModuleWeightSync::RemoteModuleWeightSync(const Head& request,
                                               const ServedModuleAdapter::Training& training,
                                               const Settings& settings, RelayClient& relay)
    : model_(training.model),
      relay_(relay),
      spec_(checked_job(request, training.tensors.size())),
      epoch_(Epoch{request.epoch}),
      first_(request.first),
      count_(request.count),
      imported_(request.imported),
      placement_(std::make_shared<Placement>(spec_)),
      device_(device_of(model_.values())),
      packer_(make_packer(settings, device_, placement_)),
      shards_(spec_.addresses.size()) {
  const std::vector<std::string> hosts = hosts_of(spec_);
  const auto place = std::find(hosts.begin(), hosts.end(), spec_.tensors[first_].host);
  seat_ = spec_.world_size + static_cast<uint32_t>(place - hosts.begin());
  check_no_overlap(spec_, values());
  for (uint32_t shard = 0; shard < shards_.size(); ++shard) {
    msg::Open open;
    open.spec = std::make_unique<JobSpec>(spec_);
    open.seat = seat_;
    open.shard = shard;
    relay_.send_to_server(spec_.server_ids[shard], Message(epoch_, std::move(open)));
    relay_.send_to_server(spec_.server_ids[shard], Message(epoch_, msg::Fetch{}));
  }
}

bool RemoteModuleWeightSync::is_over() const {
  return std::any_of(shards_.begin(), shards_.end(),
                     [](const ShardState& shard) { return shard.answers == kEveryAnswer; });
}

std::vector<TensorView> RemoteModuleWeightSync::values() {
  std::vector<TensorView> own = model_.values();
  std::vector<TensorView> all(spec_.tensors.size());
  for (uint32_t i = 0; i < count_; ++i) {
    check_value(spec_.tensors[first_ + i], own.at(i), device_);
    all[first_ + i] = std::move(own[i]);
  }
  return all;
}

// ---- Weights ----

bool RemoteModuleWeightSync::on_message(uint64_t server_id, Message& message) {
  const auto id = std::find(spec_.server_ids.begin(), spec_.server_ids.end(), server_id);
  if (message.epoch() != epoch_ || id == spec_.server_ids.end()) return false;
  ShardState& shard = shards_[id - spec_.server_ids.begin()];
  if (shard.answers == kEveryAnswer) return false;
  if (auto* data = message.as<msg::Data>()) {
    const std::vector<Chunk>& chunks = placement_->chunks();
    expect(data->chunk < chunks.size() && chunks[data->chunk].host_seat == seat_ &&
               chunks[data->chunk].bytes == message.payload().size(),
           "a chunk does not fit the module");
    // The file had no transient buffers, so the module keeps its own.
    for (const Segment& segment : chunks[data->chunk].segments) {
      if (imported_ && shard.answers == 0 && spec_.tensors[segment.tensor].transient)
        data->unchanged.push_back(segment.tensor);
    }
    shard.chunks.emplace_back(shard.answers, IncomingChunk{std::move(*data), message.payload()});
    return false;
  }
  if (message.as<msg::Ended>() != nullptr) {
    std::erase_if(shard.chunks, [&](const auto& entry) { return entry.first == shard.answers; });
    shard.answers = kEveryAnswer;
  } else {
    expect(message.as<msg::Done>() != nullptr, "a shard's message is not for a host");
    ++shard.answers;
  }
  uint64_t answers = kEveryAnswer;
  for (const ShardState& each : shards_) answers = std::min(answers, each.answers);
  return answers > installed_ && install(answers);
}

// A round's chunks go in together, so that no call sees a part of a step.
bool RemoteModuleWeightSync::install(uint64_t answers) {
  installed_ = answers;
  std::vector<TensorView> all;
  std::vector<uint32_t> written;
  bool wrote_buffers = false;
  for (ShardState& shard : shards_) {
    for (; !shard.chunks.empty() && shard.chunks.front().first < answers;
         shard.chunks.pop_front()) {
      const IncomingChunk& chunk = shard.chunks.front().second;
      if (all.empty()) all = values();
      packer_->unpack(chunk, all);
      const bool is_buffer = placement_->chunks()[chunk.data.chunk].is_buffer;
      wrote_buffers = wrote_buffers || is_buffer;
      for (const Segment& segment : packer_->changed_segments(chunk)) {
        if (!is_buffer) written.push_back(segment.tensor - first_);
      }
    }
  }
  packer_->finish_unpacking();
  std::sort(written.begin(), written.end());
  written.erase(std::unique(written.begin(), written.end()), written.end());
  if (written.empty()) return wrote_buffers;
  model_.mark_written(written);
  all = values();
  for (const uint32_t i : written) versions_[first_ + i] = all[first_ + i].version;
  return wrote_buffers;
}

void RemoteModuleWeightSync::check_unedited(const std::vector<TensorView>& all,
                                            const ParameterGroups& groups) const {
  for (const auto& [tensor, version] : versions_) {
    if (groups.of_tensor.at(tensor - first_) < 0 || all[tensor].version == version) continue;
    throw UsageError(fmt::format(
        "{} was edited by its host, and the servers' weights would overwrite the edit. Call "
        "optimizer.job.push_weights() on every rank after such an edit.",
        quote(spec_.tensors[tensor].name)));
  }
}

// ---- Gradients ----

msg::Commit RemoteModuleWeightSync::push(Operation operation, uint32_t slot, uint64_t round) {
  ParameterGroups groups = model_.groups();
  for (const Hyperparameters& group : groups.settings) validate(group);
  std::vector<TensorView> all = values();
  if (operation == Operation::Step) {
    check_unedited(all, groups);
    std::vector<TensorView> gradients = model_.gradients();
    for (uint32_t i = 0; i < count_; ++i) {
      const TensorSpec& tensor = spec_.tensors[first_ + i];
      if (gradients.at(i)) check_gradient(tensor, gradients[i], device_);
      if (tensor.kind != TensorKind::Buffer) all[first_ + i] = std::move(gradients[i]);
    }
  }

  msg::Commit part;
  part.revisions.resize(placement_->chunks().size());
  part.groups = std::move(groups.settings);
  part.group_of.assign(groups.of_tensor.begin(), groups.of_tensor.begin() + count_);
  ++revision_;
  const ChunkPacker::Send send = [&](OutgoingChunk chunk) {
    const msg::Push push{.round = round,
                         .attempt = 1,
                         .revision = chunk.revision,
                         .chunk = chunk.chunk,
                         .slot = slot};
    // A device's packer uses the same memory for the next caller.
    Bytes payload =
        packer_->is_host() ? std::move(chunk.payload) : copies_.take_copy(chunk.payload);
    relay_.send_to_server(spec_.server_ids[placement_->chunks()[chunk.chunk].shard],
                          Message(epoch_, push, std::move(payload)));
  };
  for (uint32_t tensor = first_; tensor < first_ + count_; ++tensor) {
    part.present.push_back(all[tensor] ? 1 : 0);
    for (const uint32_t chunk : placement_->of_tensor(tensor)) {
      if (!all[tensor] || part.revisions[chunk] != 0) continue;
      packer_->pack(chunk, part.revisions[chunk] = revision_, all, send);
    }
  }
  packer_->flush();
  for (uint32_t chunk = 0; chunk < part.revisions.size() && part.non_finite < 0; ++chunk) {
    if (part.revisions[chunk] != 0 && packer_->non_finite(chunk) >= 0)
      part.non_finite = packer_->non_finite(chunk) - static_cast<int32_t>(first_);
  }
  return part;
}

}  // namespace shardstep
