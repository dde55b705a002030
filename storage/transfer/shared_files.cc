#include "storage/transfer/shared_files.h"

#include <memory>

#include "storage/checkpoint/env_files.h"

namespace shardstep {

std::optional<JobFolder> SharedFiles::find(const std::string& folder) const {
  for (JobFolder& each : JobFolder::all_in(data_dir_, env_)) {
    if (each.path().filename().string() == folder) return std::move(each);
  }
  return std::nullopt;
}

msg::Files SharedFiles::list(const msg::ListFiles& request) const {
  msg::Files files;
  if (request.folder.empty()) {
    for (const JobFolder& each : JobFolder::all_in(data_dir_, env_))
      files.names.push_back(each.path().filename());
  } else if (const auto folder = find(request.folder)) {
    const JobFolder::Listing listing = folder->list();
    for (const JobFolder::Part& part : listing.parts) {
      files.names.push_back(folder->part_path(part.name, part.shard).filename());
      files.sizes.push_back(static_cast<int64_t>(part.bytes));
    }
    for (const CheckpointName& mark : listing.marks)
      files.names.push_back(folder->mark_path(mark).filename());
  }
  files.sizes.resize(files.names.size());
  return files;
}

std::optional<Bytes> SharedFiles::read(const msg::ReadFile& request) const {
  expect(request.size <= limits::kReadBytes && request.offset <= INT64_MAX / 2,
         "a read is too long");
  const auto folder = find(request.folder);
  if (!folder || !JobFolder::is_part_file(request.name)) return std::nullopt;
  const std::filesystem::path path = folder->path() / request.name;
  std::unique_ptr<rocksdb::RandomAccessFile> file;
  const rocksdb::Status status = folder->env().NewRandomAccessFile(path, &file, {});
  if (status.IsPathNotFound()) return std::nullopt;
  require_ok(status, "read", path);
  std::string scratch(request.size, '\0');
  rocksdb::Slice result;
  require_ok(file->Read(request.offset, request.size, &result, scratch.data()), "read", path);
  return Bytes::copy_of(result.data(), result.size());
}

}  // namespace shardstep
