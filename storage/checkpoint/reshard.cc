#include "storage/checkpoint/reshard.h"

#include <algorithm>
#include <map>
#include <set>

#include <fmt/format.h>

#include "common/base/text.h"
#include "storage/checkpoint/env_files.h"
#include "storage/checkpoint/job_record.h"
#include "storage/checkpoint/spread.h"
#include "storage/checkpoint/verify.h"
#include "storage/files/data_dir.h"

namespace shardstep {
namespace {

namespace fs = std::filesystem;
using Say = std::function<void(const std::string&)>;

/// One job's folders under a run's data folders, on their way to `shards` shards.
class Resharder {
 public:
  Resharder(fs::path parent, std::string job, uint32_t shards, rocksdb::Env* env)
      : parent_(std::move(parent)),
        job_(std::move(job)),
        shards_(shards),
        env_(env),
        stored_(list()) {
    targets_.reserve(shards);
    for (uint32_t i = 0; i < shards; ++i) targets_.emplace_back(server_dir(parent_, i), job_, env);
  }

  bool has_work() const {
    const std::optional<uint64_t> newest = newest_fitting();
    for (const StoredCheckpoint& checkpoint : stored_.checkpoints) {
      const bool left_over = newest && checkpoint.name.serial <= *newest;
      if (!fits(checkpoint) && (checkpoint.retained() || left_over)) return true;
    }
    if (!misfit_records().empty()) return true;
    return newest && std::any_of(stored_.folders.begin(), stored_.folders.end(),
                                 [&](const JobFolder& folder) { return is_spare(folder); });
  }

  void run(const Say& say) {
    std::set<fs::path> data_dirs;
    for (const JobFolder& folder : stored_.folders) {
      if (is_there(folder)) data_dirs.insert(folder.path().parent_path().parent_path());
    }
    std::vector<DataDir> locks(data_dirs.begin(), data_dirs.end());
    for (uint32_t i = 0; i < shards_; ++i) {
      if (!data_dirs.contains(server_dir(parent_, i))) locks.emplace_back(server_dir(parent_, i));
    }
    stored_ = list();

    std::vector<std::string> faults;
    for (const auto& [original, digest] : read_originals(faults, say))
      rewrite(*original, digest, say);
    stored_ = list();
    const std::optional<uint64_t> newest = newest_fitting();
    if (!newest && !faults.empty()) throw DataError(faults.front());
    for (const std::string& fault : faults) say(fault + " That checkpoint is not resharded.");
    remove_records();
    if (newest) remove_originals(*newest);
  }

 private:
  StoredJob list() const { return find_job(server_dirs_in(parent_), job_, env_); }
  bool fits(const StoredCheckpoint& checkpoint) const { return checkpoint.name.shards == shards_; }
  static bool is_there(const JobFolder& folder) {
    return folder.env().FileExists(folder.path()).ok();
  }

  /// It belongs to no shard, and holds at most what an interrupted writer left.
  bool is_spare(const JobFolder& folder) const {
    const auto same = [&](const JobFolder& target) { return target.path() == folder.path(); };
    if (std::any_of(targets_.begin(), targets_.end(), same) || !is_there(folder)) return false;
    const JobFolder::Listing listing = folder.list();
    return listing.marks.empty() && listing.parts.empty();
  }

  std::optional<uint64_t> newest_fitting() const {
    for (const StoredCheckpoint& checkpoint : stored_.checkpoints) {
      if (fits(checkpoint) && checkpoint.complete()) return checkpoint.name.serial;
    }
    return std::nullopt;
  }

  /// The whole checkpoints that need a copy, each with its digest. Adds what is wrong with each
  /// damaged one to `faults`.
  std::vector<std::pair<const StoredCheckpoint*, uint64_t>> read_originals(
      std::vector<std::string>& faults, const Say& say) const {
    std::vector<std::pair<const StoredCheckpoint*, uint64_t>> whole;
    const StoredCheckpoint* newest = stored_.newest();
    for (const StoredCheckpoint& stored : stored_.checkpoints) {
      if (fits(stored) || !stored.retained()) continue;
      try {
        whole.emplace_back(&stored, digest_of(CheckpointReader(stored, say)));
      } catch (const DamageError& error) {
        // A folder that is not mounted is no reason to go back to an older step.
        if (!stored.complete() && &stored == newest) throw;
        faults.emplace_back(error.what());
      }
    }
    return whole;
  }

  /// Nothing unless a complete and whole checkpoint has that name.
  std::optional<uint64_t> digest_of_copy(const CheckpointName& name) const {
    if (const auto made = copies_.find(name); made != copies_.end()) return made->second;
    const StoredCheckpoint* earlier = stored_.find(name);
    if (earlier == nullptr || !earlier->complete()) return std::nullopt;
    std::vector<Fault> faults = find_faults(*earlier);
    std::erase_if(faults, [](const Fault& fault) { return fault.is_covered; });
    for (const Fault& fault : faults) {
      if (fault.unreadable) throw DataError(fault.text);
    }
    if (!faults.empty()) return std::nullopt;
    return digest_of(CheckpointReader(*earlier));
  }

  /// Leaves a marked copy of `stored`.
  void rewrite(const StoredCheckpoint& stored, uint64_t digest, const Say& say) {
    const CheckpointName name{stored.name.serial, stored.name.step, shards_};
    const CheckpointReader original(stored);
    const std::optional<uint64_t> earlier = digest_of_copy(name);
    if (!earlier) {
      say(fmt::format("resharding {} from {} to {} shards ({}).", original.label(),
                      stored.name.shards, shards_, format_bytes(stored.bytes())));
      // The parts of a marked checkpoint are never written to.
      for (const JobFolder& folder : stored_.folders) folder.unmark(name);
      remove_parts(name);
      copy_checkpoint(original, digest, targets_);
    } else if (*earlier != digest) {
      throw DataError(fmt::format(
          "{} is in {} both for {} and for {} shards, and the two differ. Move one of them away.",
          original.label(), quote(parent_.string()), stored.name.shards, shards_));
    }
    for (const JobFolder& folder : targets_) folder.mark(name);
    copies_[name] = digest;
  }

  /// A replica's copy that an interrupted run has left would not match the parts written now.
  void remove_parts(const CheckpointName& name) const {
    const StoredCheckpoint* earlier = stored_.find(name);
    if (earlier == nullptr) return;
    for (const StoredCheckpoint::Part& part : earlier->parts) {
      remove_file(part.folder.env(), part.folder.part_path(name, part.shard));
      sync_folder(part.folder.env(), part.folder.path());
    }
  }

  /// The folders whose record has the job on another number of servers, their own among them.
  std::set<fs::path> misfit_records() const {
    std::set<fs::path> misfits;
    for (const JobFolder& folder : stored_.folders) {
      const std::optional<JobRecord> record = find_record(folder);
      if (record && record->place >= 0 && record->servers.size() != shards_)
        misfits.insert(folder.path());
    }
    return misfits;
  }

  /// The misfits go last, as they tell the next attempt that there is work left.
  void remove_records() const {
    const std::set<fs::path> misfits = misfit_records();
    if (misfits.empty()) return;
    for (const bool is_misfit : {false, true}) {
      for (const JobFolder& folder : stored_.folders) {
        if (misfits.contains(folder.path()) == is_misfit) remove_record(folder);
      }
    }
  }

  /// Parts with a serial above `newest` stay, as nothing has replaced them.
  void remove_originals(uint64_t newest) const {
    std::vector<CheckpointName> keep;
    for (const StoredCheckpoint& checkpoint : stored_.checkpoints) {
      if (fits(checkpoint)) keep.push_back(checkpoint.name);
    }
    // Every mark goes before any part does, because one mark anywhere promises all parts.
    for (const JobFolder& folder : stored_.folders) folder.unmark_others(keep, UINT64_MAX);
    for (const JobFolder& folder : stored_.folders) {
      folder.prune(keep, newest);
      if (is_spare(folder)) folder.remove();
    }
  }

  fs::path parent_;
  std::string job_;
  uint32_t shards_;
  rocksdb::Env* env_;
  StoredJob stored_;
  std::vector<JobFolder> targets_;
  /// The digests of the copies that have been marked since `stored_` was listed.
  std::map<CheckpointName, uint64_t> copies_;
};

}  // namespace

StoredCheckpoint respread(const CheckpointReader& original, std::span<const JobFolder> folders) {
  PartHeader header = original.header();
  for (size_t i = 0; i < header.progress.states.size(); ++i) {
    header.progress.states[i].value = original.state_value(i);
  }
  return spread(
      std::move(header),
      [&](const auto& on_run, const auto& on_rows) { original.read_all(on_run, on_rows); },
      folders);
}

StoredCheckpoint copy_checkpoint(const CheckpointReader& original, uint64_t digest,
                                 std::span<const JobFolder> folders) {
  StoredCheckpoint copy = respread(original, folders);
  if (digest_of(CheckpointReader(copy)) != digest) {
    throw DataError(fmt::format("the copy of {} does not read back as the original, which is kept.",
                                original.label()));
  }
  return copy;
}

std::vector<fs::path> server_dirs_in(const fs::path& parent) {
  const std::vector<std::string> names = names_in(*rocksdb::Env::Default(), parent);
  std::vector<fs::path> found;
  for (uint32_t shard = 0; shard < limits::kServers; ++shard) {
    fs::path path = server_dir(parent, shard);
    if (std::binary_search(names.begin(), names.end(), path.filename().string())) {
      found.push_back(std::move(path));
    }
  }
  return found;
}

bool reshard_in_place(const fs::path& parent, const std::string& job, uint32_t shards,
                      const Say& say, rocksdb::Env* env) {
  Resharder resharder(parent, job, shards, env);
  if (!resharder.has_work()) return false;
  resharder.run(say);
  return true;
}

void reshard_for_run(const fs::path& parent, const std::string& job, uint32_t shards,
                     const Say& say) {
  reshard_in_place(parent, job, shards, say);
  for (const StoredJob& stored : find_jobs(server_dirs_in(parent))) {
    const std::optional<std::string> name = stored.name();
    if (name && name->starts_with(job + "/")) reshard_in_place(parent, *name, shards, say);
  }
}

}  // namespace shardstep
