#include "deploy/cli/move/checkpoint_copy.h"

#include <algorithm>

#include <fmt/format.h>

#include "common/job/copy_placement.h"
#include "server/protocol/checkpoint_ref.h"
#include "storage/transfer/part_upload.h"
#include "storage/transfer/remote_folders.h"

namespace shardstep {
namespace {

/// The complete ones, newest first. None may be missing up to the serial `newest`.
std::vector<StoredCheckpoint> originals(const Parties& parties, const StoredJob& job, size_t keep,
                                        uint64_t newest) {
  std::vector<StoredCheckpoint> complete;
  for (const StoredCheckpoint& checkpoint : job.checkpoints) {
    if (checkpoint.marks > 0) newest = std::max(newest, checkpoint.name.serial);
    if (checkpoint.complete() && checkpoint.name.shards == parties.from().size() &&
        complete.size() < keep)
      complete.push_back(checkpoint);
  }
  if (complete.empty() || complete.front().name.serial < newest) {
    throw DataError(fmt::format(
        "{} stays where it is, since --servers do not have all of its newest checkpoint. List "
        "every server that it is on.",
        parties.label()));
  }
  for (const Party& party : parties.all()) {
    if (std::ranges::any_of(party.state.parked,
                            [&](const auto& copy) { return copy.serial >= newest; })) {
      throw UnavailableError(fmt::format(
          "{} stays where it is, since its servers have steps in memory that may be in no "
          "checkpoint. Let its workers run, and then move it.",
          parties.label()));
    }
  }
  if (parties.newest_on([](const Party& party) { return !party.old_place; }) > newest) {
    throw DataError(fmt::format(
        "{} stays where it is, since --to has a newer checkpoint of it: it has been run there. "
        "Delete the copy that you do not want.",
        parties.label()));
  }
  return complete;
}

}  // namespace

std::vector<wire::CheckpointRefT> copy_checkpoints(const Parties& parties, const Access& access,
                                                   const JobRecord& record, size_t keep) {
  std::vector<Address> sources;
  for (const Party& party : parties.all()) {
    if (party.old_place) sources.push_back(party.address);
  }
  const RemoteFolders folders(sources, access);
  const auto homes = home_servers(texts_of(parties.to()), record.replicas);
  const auto shards = static_cast<uint32_t>(parties.to().size());
  const StoredJob job = find_job(folders.data_dirs(), record.job, folders.env());
  std::vector<wire::CheckpointRefT> copied;
  for (const StoredCheckpoint& original :
       originals(parties, job, keep, parties.absence() ? record.newest : 0)) {
    const CheckpointName name{original.name.serial, original.name.step, shards};
    // A part that is in use is never written again.
    const auto takers = [&](uint32_t shard) {
      std::vector<const Party*> some;
      for (const Party& party : parties.all()) {
        const auto is_it = [&](const msg::StoredPart& part) {
          return part.shard == shard && name_of(part.name) == original.name;
        };
        if (party.new_place && std::ranges::count(homes[shard], *party.new_place) > 0 &&
            (name != original.name || !party.old_place ||
             std::ranges::none_of(party.state.folder->parts, is_it))) {
          some.push_back(&party);
        }
      }
      return some;
    };
    const auto write = [&](uint32_t shard, uint64_t offset, const Bytes& piece, bool is_last) {
      msg::WritePart request;
      request.name = new_ref(name);
      request.shard = shard;
      request.offset = offset;
      request.is_last = is_last;
      request.job = record.job;
      request.hold = parties.hold().id;
      for (const Party* party : takers(shard)) parties.tell(*party, Message({}, request, piece));
    };
    upload_checkpoint(
        original, shards, [&](uint32_t shard) { return !takers(shard).empty(); }, write);
    copied.push_back(ref_of(name));
  }
  return copied;
}

}  // namespace shardstep
