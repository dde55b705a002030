#include "server/shard/parked_copies.h"

#include <fmt/format.h>

namespace shardstep {

void ParkedCopies::put(uint32_t shard, ParkedCopy copy) {
  const std::string job = copy.spec->name;
  if (auto older = take(job, shard)) release(std::move(*older));
  jobs_[job].emplace(shard, std::move(copy));
}

std::optional<ParkedCopy> ParkedCopies::take(const std::string& job, uint32_t shard) {
  const auto copies = jobs_.find(job);
  if (copies == jobs_.end()) return std::nullopt;
  auto entry = copies->second.extract(shard);
  if (copies->second.empty()) jobs_.erase(copies);
  return entry ? std::optional(std::move(entry.mapped())) : std::nullopt;
}

BytePool ParkedCopies::pool_for(const std::string& job, uint32_t shard) const {
  const auto copies = jobs_.find(job);
  return copies != jobs_.end() && copies->second.contains(shard) ? copies->second.at(shard).pool
                                                                 : BytePool();
}

// Freeing rows may wait for the disk.
void ParkedCopies::release(ParkedCopy copy) {
  if (!copy.rows.engine) return;
  server_.effects.io_tasks.push_back({copy.rows.lane, [engine = std::move(copy.rows.engine)] {}});
}

void ParkedCopies::drop(const std::string& job, uint64_t term) {
  auto entry = jobs_.extract(job);
  if (!entry) return;
  for (auto& [shard, copy] : entry.mapped())
    copy.term >= term ? put(shard, std::move(copy)) : release(std::move(copy));
}

void ParkedCopies::clear() {
  while (!jobs_.empty()) drop(std::string(jobs_.begin()->first));
}

Time ParkedCopies::expire() {
  Time next = Time::max();
  std::vector<std::shared_ptr<const JobSpec>> expired;
  for (const auto& [job, copies] : jobs_) {
    const auto last = std::ranges::max_element(
        copies, {}, [](const auto& entry) { return entry.second.expires; });
    if (last->second.expires > server_.now) {
      next = std::min(next, last->second.expires);
    } else {
      expired.push_back(last->second.spec);
    }
  }
  for (const auto& spec : expired) {
    server_.effects.notes.push_back(
        {true, fmt::format("{}: no run has come for the steps in this server's memory, so they are "
                           "dropped. The next resumes from the newest checkpoint.",
                           job_label(*spec))});
    drop(spec->name);
  }
  return next;
}

std::vector<msg::ParkedShard> ParkedCopies::describe(const std::string& job,
                                                     const JobSpec* spec) const {
  std::vector<msg::ParkedShard> shards;
  const auto copies = jobs_.find(job);
  if (copies == jobs_.end()) return shards;
  for (const auto& [shard, copy] : copies->second) {
    if (spec != nullptr && first_difference(*copy.spec, "", *spec, "")) continue;
    msg::ParkedShard& told = shards.emplace_back(msg::ParkedShard{
        .shard = shard, .term = copy.term, .lineage = copy.lineage, .serial = copy.serial});
    for (const Savepoint& savepoint : copy.savepoints) {
      const auto found = copy.descriptions.find(savepoint.position.version);
      const bool is_known = found != copy.descriptions.end();
      if (shard == 0 && !is_known) continue;
      msg::ParkedPosition& position = told.positions.emplace_back();
      position.position = boxed(savepoint.position);
      position.is_savable = is_known && found->second.is_whole && found->second.is_described;
    }
  }
  return shards;
}

void ParkedCopies::note_closed(const std::string& job, uint64_t lineage) {
  constexpr size_t kMostRemembered = 1024;
  if (lineage == 0) return;
  if (closed_.size() >= kMostRemembered) closed_.clear();
  closed_[job] = lineage;
}

uint64_t ParkedCopies::last_closed(const std::string& job) const {
  const auto found = closed_.find(job);
  return found == closed_.end() ? 0 : found->second;
}

}  // namespace shardstep
