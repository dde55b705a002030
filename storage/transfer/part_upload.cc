#include "storage/transfer/part_upload.h"

#include <algorithm>
#include <map>

#include "storage/checkpoint/env_files.h"
#include "storage/checkpoint/reshard.h"
#include "storage/transfer/part_copy.h"

namespace shardstep {
namespace {

constexpr size_t kUploadBytes = limits::kReadBytes;

/// Stands in for the folders that a PartWriter writes to. Each is named by its shard's number.
class SinkEnv final : public rocksdb::EnvWrapper {
 public:
  using Status = rocksdb::Status;

  explicit SinkEnv(const PartSink& sink) : EnvWrapper(Default()), sink_(sink) {}

  /// No exception may pass through RocksDB, so the sink's is kept.
  void rethrow_failure() const {
    if (failure_) std::rethrow_exception(failure_);
  }

  Status NewWritableFile(const std::string& path, std::unique_ptr<rocksdb::WritableFile>* file,
                         const rocksdb::EnvOptions& /*options*/) override {
    *file = std::make_unique<File>(*this, shard_in(path));
    return Status::OK();
  }
  Status RenameFile(const std::string& from, const std::string& /*to*/) override {
    return pass_on(shard_in(from), true);
  }
  Status NewDirectory(const std::string& /*path*/,
                      std::unique_ptr<rocksdb::Directory>* folder) override {
    *folder = std::make_unique<Folder>();
    return Status::OK();
  }
  Status FileExists(const std::string& /*path*/) override { return Status::OK(); }
  Status DeleteFile(const std::string& /*path*/) override { return Status::OK(); }

 private:
  struct Pending {
    uint64_t offset = 0;
    std::string bytes;
  };
  struct Folder final : rocksdb::Directory {
    Status Fsync() override { return Status::OK(); }
  };
  struct File final : rocksdb::WritableFile {
    File(SinkEnv& its_env, uint32_t its_shard) : env(its_env), shard(its_shard) {}
    using WritableFile::Append;
    Status Append(const rocksdb::Slice& data) override {
      std::string& bytes = env.pending_[shard].bytes;
      bytes += data.ToStringView();
      return bytes.size() < kUploadBytes ? Status::OK() : env.pass_on(shard, false);
    }
    Status Close() override { return Status::OK(); }
    Status Flush() override { return Status::OK(); }
    Status Sync() override { return Status::OK(); }

    SinkEnv& env;
    uint32_t shard;
  };

  static uint32_t shard_in(const std::string& path) { return std::stoul(path); }

  Status pass_on(uint32_t shard, bool is_last) try {
    Pending& pending = pending_[shard];
    sink_(shard, pending.offset, Bytes::copy_of(pending.bytes.data(), pending.bytes.size()),
          is_last);
    pending.offset += std::exchange(pending.bytes, {}).size();
    return Status::OK();
  } catch (...) {
    failure_ = std::current_exception();
    return Status::IOError("the upload has failed");
  }

  const PartSink& sink_;
  std::map<uint32_t, Pending> pending_;
  std::exception_ptr failure_;
};

void upload_bytes(const StoredCheckpoint::Part& part, const CheckpointName& name,
                  const PartSink& sink) {
  for (uint64_t offset = 0;; offset += kUploadBytes) {
    Bytes piece = read_part_bytes(part.folder, name, part.shard, offset, kUploadBytes);
    const bool is_last = piece.size() < kUploadBytes;
    sink(part.shard, offset, std::move(piece), is_last);
    if (is_last) return;
  }
}

}  // namespace

void upload_checkpoint(StoredCheckpoint stored, uint32_t shards,
                       const std::function<bool(uint32_t)>& wanted, const PartSink& sink) {
  const auto copies = std::ranges::unique(stored.parts, {}, &StoredCheckpoint::Part::shard);
  stored.parts.erase(copies.begin(), copies.end());
  if (shards == stored.name.shards) {
    for (const StoredCheckpoint::Part& part : stored.parts) {
      if (wanted(part.shard)) upload_bytes(part, stored.name, sink);
    }
    return;
  }
  const CheckpointReader original(stored);
  SinkEnv env(sink);
  std::vector<JobFolder> folders;
  folders.reserve(shards);
  for (uint32_t shard = 0; shard < shards; ++shard)
    folders.emplace_back(std::to_string(shard), original.header().spec.name, &env);
  try {
    respread(original, folders);
  } catch (const DataError&) {
    env.rethrow_failure();
    throw;
  }
}

}  // namespace shardstep
