#include "storage/transfer/remote_folders.h"

#include <algorithm>
#include <map>

#include <rocksdb/env.h>

#include "common/net/server_connection.h"

namespace shardstep {
namespace {

namespace fs = std::filesystem;
using rocksdb::Status;

/// No exception may pass through RocksDB.
template <typename Work>
Status as_status(Work work) {
  try {
    return work();
  } catch (const Error& error) {
    std::string text = error.what();
    if (text.ends_with('.')) text.pop_back();
    return Status::IOError(text);
  }
}

class RemoteFile final : public rocksdb::RandomAccessFile {
 public:
  RemoteFile(ServerConnection& server, fs::path path) : server_(server), path_(std::move(path)) {}

  Status Read(uint64_t offset, size_t size, rocksdb::Slice* result, char* scratch) const override {
    return as_status([&] {
      msg::ReadFile request{.folder = path_.parent_path().filename(), .name = path_.filename()};
      size_t done = 0;
      for (bool has_more = true; has_more && done < size;) {
        request.offset = offset + done;
        request.size = std::min<size_t>(size - done, limits::kReadBytes);
        const Message reply = server_.ask(Message({}, request));
        const auto* data = reply.as<msg::FileData>();
        const Bytes& bytes = reply.payload();
        expect(data != nullptr && bytes.size() <= request.size, "a server sent the wrong bytes");
        if (!data->found) return Status::PathNotFound("it has been removed");
        std::copy_n(bytes.at<char>(), bytes.size(), scratch + done);
        done += bytes.size();
        has_more = bytes.size() == request.size;
      }
      *result = {scratch, done};
      return Status::OK();
    });
  }

 private:
  ServerConnection& server_;
  fs::path path_;
};

/// Its paths are ADDRESS/jobs/FOLDER/FILE. It has only the calls that reading a checkpoint makes.
class RemoteEnv final : public rocksdb::EnvWrapper {
 public:
  RemoteEnv(const std::vector<Address>& servers, const Access& access) : EnvWrapper(Default()) {
    for (const Address& server : servers) {
      const auto entry = servers_.try_emplace(server.str(), server, access).first;
      entry->second.require_revision(kRevisionOfTasks, "--servers");
    }
  }

  Status GetChildren(const std::string& folder, std::vector<std::string>* names) override {
    return as_status([&] {
      const fs::path path = folder;
      const bool is_of_a_job = std::distance(path.begin(), path.end()) > 2;
      msg::Files files = server_of(path).ask<msg::Files>(
          msg::ListFiles{.folder = is_of_a_job ? path.filename() : ""});
      expect(files.names.size() == files.sizes.size(), "a server's files lack their sizes");
      std::map<std::string, uint64_t>& sizes = sizes_[path] = {};
      for (size_t i = 0; i < files.names.size(); ++i) sizes[files.names[i]] = files.sizes[i];
      *names = std::move(files.names);
      return Status::OK();
    });
  }

  Status GetFileSize(const std::string& file, uint64_t* size) override {
    const fs::path path = file;
    const auto& sizes = sizes_[path.parent_path()];
    const auto found = sizes.find(path.filename());
    if (found == sizes.end()) return Status::PathNotFound("it has been removed");
    *size = found->second;
    return Status::OK();
  }

  Status NewRandomAccessFile(const std::string& path,
                             std::unique_ptr<rocksdb::RandomAccessFile>* file,
                             const rocksdb::EnvOptions& /*options*/) override {
    *file = std::make_unique<RemoteFile>(server_of(path), path);
    return Status::OK();
  }

 private:
  ServerConnection& server_of(const fs::path& path) { return servers_.at(*path.begin()); }

  std::map<fs::path, ServerConnection> servers_;
  /// By folder and file, as of the folder's last listing. A file never changes.
  std::map<fs::path, std::map<std::string, uint64_t>> sizes_;
};

}  // namespace

RemoteFolders::RemoteFolders(const std::vector<Address>& servers, const Access& access)
    : env_(std::make_unique<RemoteEnv>(servers, access)) {
  for (const Address& server : servers) data_dirs_.emplace_back(server.str());
}

RemoteFolders::~RemoteFolders() = default;

}  // namespace shardstep
