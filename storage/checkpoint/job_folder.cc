#include "storage/checkpoint/job_folder.h"

#include <xxhash.h>

#include <algorithm>
#include <charconv>
#include <set>

#include <fmt/format.h>

#include "storage/checkpoint/env_files.h"
#include "storage/checkpoint/part.h"

namespace shardstep {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kJobsFolder = "jobs";
constexpr std::string_view kPartialSuffix = ".partial";
constexpr std::string_view kRemovedSuffix = ".removed";
constexpr size_t kHashDigits = 32;

std::string hash_of(const std::string& job) {
  const XXH128_hash_t hash = XXH3_128bits(job.data(), job.size());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

std::string mark_file(const CheckpointName& name) {
  return fmt::format("{:08}-step-{}.of-{}.done", name.serial, name.step, name.shards);
}

std::string part_file(const CheckpointName& name, uint32_t shard) {
  return fmt::format("{:08}-step-{}.shard-{}-of-{}.sst", name.serial, name.step, shard,
                     name.shards);
}

/// Takes the next run of digits off `text`. Gives 0 if there is none, or if it is too long.
template <typename Number>
Number take_number(std::string_view& text) {
  text.remove_prefix(std::min(text.find_first_of("0123456789"), text.size()));
  Number number = 0;
  const char* end = std::from_chars(text.data(), text.data() + text.size(), number).ptr;
  text.remove_prefix(end - text.data());
  return number;
}

bool is_possible(const CheckpointName& name) {
  return name.shards >= 1 && name.shards <= limits::kServers;
}

// A file counts only if its numbers give back its exact name.

std::optional<CheckpointName> parse_mark(std::string_view file) {
  std::string_view rest = file;
  const CheckpointName name{take_number<uint64_t>(rest), take_number<uint64_t>(rest),
                            take_number<uint32_t>(rest)};
  if (!is_possible(name) || mark_file(name) != file) return std::nullopt;
  return name;
}

std::optional<JobFolder::Part> parse_part(std::string_view file) {
  std::string_view rest = file;
  JobFolder::Part part;
  part.name.serial = take_number<uint64_t>(rest);
  part.name.step = take_number<uint64_t>(rest);
  part.shard = take_number<uint32_t>(rest);
  part.name.shards = take_number<uint32_t>(rest);
  const bool possible = is_possible(part.name) && part.shard < part.name.shards;
  if (!possible || part_file(part.name, part.shard) != file) return std::nullopt;
  return part;
}

bool is_unwanted(const CheckpointName& name, const std::set<CheckpointName>& keep,
                 uint64_t newest) {
  return name.serial <= newest && !keep.contains(name);
}

/// Deletes the folders that remove() has renamed, also those of a remove() that was interrupted.
void delete_removed_folders(rocksdb::Env& env, const fs::path& jobs) {
  for (const std::string& name : names_in(env, jobs)) {
    if (!name.ends_with(kRemovedSuffix)) continue;
    const fs::path folder = jobs / name;
    for (const std::string& file : names_in(env, folder)) remove_file(env, folder / file);
    const rocksdb::Status status = env.DeleteDir(folder);
    if (!status.IsPathNotFound()) require_ok(status, "remove", folder);
  }
}

}  // namespace

JobFolder::JobFolder(const fs::path& data_dir, const std::string& job, rocksdb::Env* env)
    : path_(data_dir / kJobsFolder / hash_of(job)),
      env_(env != nullptr ? env : rocksdb::Env::Default()) {}

std::vector<JobFolder> JobFolder::all_in(const fs::path& data_dir, rocksdb::Env* env) {
  if (env == nullptr) env = rocksdb::Env::Default();
  std::vector<JobFolder> folders;
  for (const std::string& name : names_in(*env, data_dir / kJobsFolder)) {
    if (name.size() == kHashDigits &&
        name.find_first_not_of("0123456789abcdef") == std::string::npos) {
      folders.push_back(JobFolder(data_dir / kJobsFolder / name, *env));
    }
  }
  return folders;
}

bool JobFolder::belongs_to(const std::string& job) const {
  return path_.filename() == hash_of(job);
}

fs::path JobFolder::part_path(const CheckpointName& name, uint32_t shard) const {
  return path_ / part_file(name, shard);
}

fs::path JobFolder::mark_path(const CheckpointName& name) const { return path_ / mark_file(name); }

bool JobFolder::is_part_file(std::string_view file) { return parse_part(file).has_value(); }

fs::path JobFolder::partial_path(const CheckpointName& name, uint32_t shard) const {
  return part_path(name, shard).concat(kPartialSuffix);
}

JobFolder::Listing JobFolder::list() const {
  Listing listing;
  for (const std::string& file : names_in(*env_, path_)) {
    if (const auto name = parse_mark(file)) listing.marks.push_back(*name);
    if (auto part = parse_part(file)) {
      const rocksdb::Status status = env_->GetFileSize(path_ / file, &part->bytes);
      if (!status.IsPathNotFound()) {
        require_ok(status, "read", path_ / file);
      } else if (!is_broken_link(path_ / file)) {
        continue;  // Pruned just now.
      }
      listing.parts.push_back(*part);
    }
  }
  std::sort(listing.marks.begin(), listing.marks.end(), std::greater<>());
  std::stable_sort(listing.parts.begin(), listing.parts.end(),
                   [](const Part& a, const Part& b) { return a.name > b.name; });
  return listing;
}

std::optional<std::string> JobFolder::job_name() const {
  for (const Part& part : list().parts) {
    try {
      return PartReader(*this, part.name, part.shard, PartReader::States::kSkip).header().spec.name;
    } catch (const DataError&) {
      continue;
    }
  }
  return std::nullopt;
}

void JobFolder::mark(const CheckpointName& name) const {
  if (!env_->FileExists(path_).ok()) make_durable_folder(*env_, path_);
  const fs::path path = mark_path(name);
  std::unique_ptr<rocksdb::WritableFile> file;
  require_ok(env_->NewWritableFile(path, &file, {}), "write", path);
  require_ok(file->Fsync(), "write", path);
  require_ok(file->Close(), "write", path);
  sync_folder(*env_, path_);
}

void JobFolder::unmark(const CheckpointName& name) const {
  if (env_->FileExists(path_).IsNotFound()) return;
  remove_file(*env_, path_ / mark_file(name));
  sync_folder(*env_, path_);
}

void JobFolder::unmark_others(std::span<const CheckpointName> keep, uint64_t newest) const {
  const std::set<CheckpointName> kept(keep.begin(), keep.end());
  const std::vector<std::string> files = names_in(*env_, path_);
  for (const std::string& file : files) {
    const auto name = parse_mark(file);
    if (name && is_unwanted(*name, kept, newest)) remove_file(*env_, path_ / file);
  }
  // Also if none went now: an earlier process may have died before its own sync.
  if (!files.empty()) sync_folder(*env_, path_);
}

void JobFolder::prune(std::span<const CheckpointName> keep, uint64_t newest) const {
  unmark_others(keep, newest);
  const std::set<CheckpointName> kept(keep.begin(), keep.end());
  for (const std::string& file : names_in(*env_, path_)) {
    const bool partial = file.ends_with(kPartialSuffix);
    const auto part = parse_part(partial ? fs::path(file).stem().string() : file);
    if (part && (partial ? part->name.serial <= newest : is_unwanted(part->name, kept, newest))) {
      remove_file(*env_, path_ / file);
    }
  }
  delete_removed_folders(*env_, path_.parent_path());
}

bool JobFolder::remove() const {
  const fs::path jobs = path_.parent_path();
  delete_removed_folders(*env_, jobs);
  const std::vector<std::string> names = names_in(*env_, jobs);
  if (std::find(names.begin(), names.end(), path_.filename().string()) == names.end()) return false;
  require_ok(env_->RenameFile(path_, fs::path(path_).concat(kRemovedSuffix)), "remove", path_);
  sync_folder(*env_, jobs);
  delete_removed_folders(*env_, jobs);
  return true;
}

}  // namespace shardstep
