#pragma once

#include <map>
#include <string>

#include "server/shard/part_receiver.h"

namespace shardstep {

/// The jobs that `shardstep jobs move` holds still on one server, and what it writes there.
class MoveHolds {
 public:
  struct Hold {
    uint64_t id = 0;
    Time lapses;
    /// As in Polled.
    uint32_t chunk_bytes = 0;
    uint32_t cut_for = 0;
    uint32_t workers = 0;
    PartReceiver receiver;
  };

  /// `server` must outlive it.
  explicit MoveHolds(ServerContext& server) : server_(server) {}

  bool is_held(const std::string& job) const;
  // These throw UnavailableError if another has the hold, or if it has lapsed.
  Hold& take(const std::string& job, uint64_t id);
  Hold& renew(const std::string& job, uint64_t id);
  void release(const std::string& job, uint64_t id);
  /// Written answers these two.
  void write(Peer from, const msg::WritePart& request, Bytes piece);
  void amend(Peer from, const msg::Amend& request);

 private:
  void in_folder(Peer from, const std::string& job, FolderWork work);

  ServerContext& server_;
  std::map<std::string, Hold> holds_;
};

}  // namespace shardstep
