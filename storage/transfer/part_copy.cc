#include "storage/transfer/part_copy.h"

#include <algorithm>

#include "storage/checkpoint/env_files.h"
#include "storage/checkpoint/part.h"

namespace shardstep {

bool has_part(const JobFolder& folder, const CheckpointName& name, uint32_t shard) {
  const std::vector<std::string> files = names_in(folder.env(), folder.path());
  return std::binary_search(files.begin(), files.end(),
                            folder.part_path(name, shard).filename().string());
}

Bytes read_part_bytes(const JobFolder& folder, const CheckpointName& name, uint32_t shard,
                      uint64_t offset, size_t size) {
  const std::filesystem::path path = folder.part_path(name, shard);
  std::unique_ptr<rocksdb::RandomAccessFile> file;
  require_ok(folder.env().NewRandomAccessFile(path, &file, {}), "read", path);
  const Bytes scratch = Bytes::allocate(size);
  rocksdb::Slice result;
  require_ok(file->Read(offset, size, &result, scratch.at<char>()), "read", path);
  return result.data() == scratch.at<char>() ? scratch.slice(0, result.size())
                                             : Bytes::copy_of(result.data(), result.size());
}

struct IncomingPart::State {
  JobFolder folder;
  CheckpointName name;
  uint32_t shard;
  /// What is to be removed if it goes no further.
  std::filesystem::path path;
  std::unique_ptr<rocksdb::WritableFile> file;
  uint64_t size = 0;
};

IncomingPart::IncomingPart(JobFolder folder, const CheckpointName& name, uint32_t shard)
    : state_(std::make_unique<State>(State{std::move(folder), name, shard})) {
  State& s = *state_;
  s.path = s.folder.partial_path(name, shard);
  make_durable_folder(s.folder.env(), s.folder.path());
  require_ok(s.folder.env().NewWritableFile(s.path, &s.file, {}), "write", s.path);
}

IncomingPart::~IncomingPart() {
  state_->file.reset();
  if (!state_->path.empty()) state_->folder.env().DeleteFile(state_->path).PermitUncheckedError();
}

bool IncomingPart::continues_with(const CheckpointName& name, uint32_t shard,
                                  uint64_t offset) const {
  return state_->name == name && state_->shard == shard && state_->size == offset;
}

void IncomingPart::append(const Bytes& bytes) {
  require_ok(state_->file->Append({bytes.at<char>(), bytes.size()}), "write", state_->path);
  state_->size += bytes.size();
}

void IncomingPart::finish() {
  State& s = *state_;
  const std::filesystem::path path = s.folder.part_path(s.name, s.shard);
  require_ok(s.file->Fsync(), "write", path);
  require_ok(s.file->Close(), "write", path);
  require_ok(s.folder.env().RenameFile(s.path, path), "write", path);
  s.path = path;
  PartReader(s.folder, s.name, s.shard).read_all([](const Run&) {}, [](const RowSpan&) {});
  sync_folder(s.folder.env(), s.folder.path());
  s.path.clear();
}

}  // namespace shardstep
