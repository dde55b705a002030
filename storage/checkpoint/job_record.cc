#include "storage/checkpoint/job_record.h"

#include <algorithm>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "common/base/text.h"
#include "storage/checkpoint/env_files.h"
#include "storage/files/errors.h"

namespace shardstep {
namespace {

constexpr std::string_view kRecordFile = "servers.json";
constexpr int kRecordFormat = 1;
constexpr uint64_t kMostRecordBytes = uint64_t{16} << 20U;

/// Calls `visit` with the key and the member of each field.
template <typename Record, typename Visit>
void record_fields(Record& record, Visit visit) {
  visit("job", record.job);
  visit("term", record.term);
  visit("newest", record.newest);
  visit("replicas", record.replicas);
  visit("servers", record.servers);
  visit("place", record.place);
  visit("generation", record.generation);
  visit("former", record.former);
  visit("leaving", record.is_leaving);
  visit("chunk_bytes", record.chunk_bytes);
  visit("cut_for", record.cut_for);
}

DamageError bad_record(const std::filesystem::path& path, std::string_view why) {
  return DamageError(fmt::format(
      "{} is damaged: {}. Its server counts as new to that job, until a run takes it in.",
      quote(path.string()), printable(why)));
}

std::string record_text(rocksdb::Env& env, const std::filesystem::path& path) {
  uint64_t size = 0;
  require_ok(env.GetFileSize(path, &size), "read", path);
  if (size > kMostRecordBytes) throw bad_record(path, "it is too large");
  std::unique_ptr<rocksdb::RandomAccessFile> file;
  require_ok(env.NewRandomAccessFile(path, &file, {}), "read", path);
  std::string scratch(size, '\0');
  rocksdb::Slice text;
  require_ok(file->Read(0, size, &text, scratch.data()), "read", path);
  return text.ToString();
}

JobRecord read_record(const JobFolder& folder) {
  const std::filesystem::path path = folder.path() / kRecordFile;
  JobRecord record;
  try {
    const auto json = nlohmann::json::parse(record_text(folder.env(), path));
    if (const auto format = json.at("format").get<int64_t>(); format != kRecordFormat) {
      throw NewerFormatError(fmt::format("{} has format {}, and this release reads only {}.",
                                         quote(path.string()), format, kRecordFormat));
    }
    record_fields(record, [&](const char* key, auto& member) { json.at(key).get_to(member); });
  } catch (const nlohmann::json::exception& error) {
    throw bad_record(path, error.what());
  }
  if (!folder.belongs_to(record.job)) throw bad_record(path, "it is of another job");
  return record;
}

}  // namespace

std::optional<JobRecord> find_record(const JobFolder& folder) {
  const std::vector<std::string> files = names_in(folder.env(), folder.path());
  if (!std::binary_search(files.begin(), files.end(), kRecordFile)) return std::nullopt;
  return read_record(folder);
}

JobRecords read_records(const std::filesystem::path& data_dir, rocksdb::Env* env,
                        const std::function<void(const std::string&)>& warn) {
  JobRecords records;
  for (const JobFolder& folder : JobFolder::all_in(data_dir, env)) {
    try {
      if (const auto record = find_record(folder)) records[record->job] = *record;
    } catch (const DamageError& error) {
      if (!warn) throw;
      warn(error.what());
    }
  }
  return records;
}

void add_records(std::vector<msg::JobInfo>& jobs, const JobRecords& records) {
  JobRecords unlisted = records;
  for (const msg::JobInfo& job : jobs) unlisted.erase(job.name);
  for (const auto& [name, record] : unlisted) {
    if (record.place < 0) jobs.push_back({.name = name});
  }
  for (msg::JobInfo& job : jobs) {
    const auto found = records.find(job.name);
    if (found == records.end()) continue;
    const JobRecord& record = found->second;
    job.replicas = record.replicas;
    if (record.place < 0) job.moved_to = fmt::to_string(fmt::join(record.servers, ","));
  }
}

void write_record(const JobFolder& folder, const JobRecord& record) {
  nlohmann::ordered_json json = {{"format", kRecordFormat}};
  record_fields(record, [&](const char* key, const auto& member) { json[key] = member; });
  const std::string text =
      json.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";

  rocksdb::Env& env = folder.env();
  const std::filesystem::path path = folder.path() / kRecordFile;
  if (text.size() > kMostRecordBytes)
    throw DataError(fmt::format("cannot write {}: it would be too large.", quote(path.string())));
  const std::string partial = path.string() + ".new";
  make_durable_folder(env, folder.path());
  std::unique_ptr<rocksdb::WritableFile> file;
  require_ok(env.NewWritableFile(partial, &file, {}), "write", path);
  require_ok(file->Append(text), "write", path);
  require_ok(file->Fsync(), "write", path);
  require_ok(file->Close(), "write", path);
  require_ok(env.RenameFile(partial, path), "write", path);
  sync_folder(env, folder.path());
}

void remove_record(const JobFolder& folder) {
  const std::vector<std::string> files = names_in(folder.env(), folder.path());
  if (!std::binary_search(files.begin(), files.end(), kRecordFile)) return;
  remove_file(folder.env(), folder.path() / kRecordFile);
  sync_folder(folder.env(), folder.path());
}

}  // namespace shardstep
