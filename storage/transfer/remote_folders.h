#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "common/net/access.h"
#include "common/net/address.h"

namespace rocksdb {
class Env;
}

namespace shardstep {

/// The data folders of running servers, to be read as if they were here. Only the bytes that are
/// read travel. A server that fails later makes an IoError of the read.
class RemoteFolders {
 public:
  /// Connects to each. Throws as ServerConnection does.
  RemoteFolders(const std::vector<Address>& servers, const Access& access);
  ~RemoteFolders();

  /// One for each server, named by its address. They mean something only to env().
  const std::vector<std::filesystem::path>& data_dirs() const { return data_dirs_; }
  rocksdb::Env* env() const { return env_.get(); }

 private:
  std::vector<std::filesystem::path> data_dirs_;
  std::unique_ptr<rocksdb::Env> env_;
};

}  // namespace shardstep
