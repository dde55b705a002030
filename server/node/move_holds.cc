#include "server/node/move_holds.h"

#include <fmt/format.h>

#include "server/node/job_admin.h"
#include "server/protocol/checkpoint_ref.h"

namespace shardstep {
namespace {

/// A job goes on where it is this long after the command has died.
constexpr std::chrono::seconds kHoldLease(10);

}  // namespace

bool MoveHolds::is_held(const std::string& job) const {
  const auto found = holds_.find(job);
  return found != holds_.end() && found->second.lapses > server_.now;
}

MoveHolds::Hold& MoveHolds::take(const std::string& job, uint64_t id) {
  constexpr size_t kMostHolds = 64;
  validate_name("job", job);
  for (auto next = holds_.begin(); next != holds_.end();) {
    const auto& [name, hold] = *next++;
    if (!is_held(name)) release(std::string(name), hold.id);
  }
  if (!holds_.contains(job) && holds_.size() >= kMostHolds)
    throw UnavailableError("the server has too many jobs that are being moved. Try again.");
  if (holds_.try_emplace(job, Hold{id, server_.now + kHoldLease}).first->second.id != id) {
    throw UnavailableError(
        fmt::format("job {} is already being moved. If that command has died, try again in {}.",
                    quote(job), format_duration(kHoldLease)));
  }
  return renew(job, id);
}

MoveHolds::Hold& MoveHolds::renew(const std::string& job, uint64_t id) {
  if (!is_held(job) || holds_.at(job).id != id) {
    throw UnavailableError(fmt::format(
        "a server no longer holds job {} still: it has been restarted, or has not heard "
        "from this command for {}.",
        quote(job), format_duration(kHoldLease)));
  }
  Hold& hold = holds_.at(job);
  hold.lapses = server_.now + kHoldLease;
  return hold;
}

void MoveHolds::release(const std::string& job, uint64_t id) {
  const auto found = holds_.find(job);
  if (found == holds_.end() || found->second.id != id) return;
  server_.effects.io_tasks.push_back({checkpoint_lane(job), found->second.receiver.discard()});
  holds_.erase(found);
}

void MoveHolds::in_folder(Peer from, const std::string& job, FolderWork work) {
  answer_with(server_, from, checkpoint_lane(job),
              [folder = server_.folder_of(job), work = std::move(work)] {
                return Message({}, work(folder));
              });
}

void MoveHolds::write(Peer from, const msg::WritePart& request, Bytes piece) {
  const Hold& hold = renew(request.job, request.hold);
  in_folder(from, request.job, hold.receiver.write(request, std::move(piece)));
}

void MoveHolds::amend(Peer from, const msg::Amend& request) {
  renew(request.job, request.hold);
  expect(!request.record || request.record->job == request.job, "a record is of another job");
  const auto is_stored = std::make_shared<bool>(false);
  in_folder(from, request.job, [request, is_stored](const JobFolder& folder) {
    std::vector<CheckpointName> names;
    for (const auto& mark : request.marks) folder.mark(names.emplace_back(name_of(mark)));
    if (request.record) write_record(folder, *request.record);
    *is_stored = request.record != nullptr;
    if (request.prunes) folder.prune(names, UINT64_MAX);
    return msg::Written();
  });
  // The record counts from when the command is told so, and only if it is on disk.
  IoTask& task = server_.effects.io_tasks.back();
  task.then = [&records = server_.records, request, is_stored,
               reply = std::move(task.then)](const IoTask::Outcome& failure) {
    if (*is_stored) records[request.job] = *request.record;
    reply(failure);
  };
}

}  // namespace shardstep
