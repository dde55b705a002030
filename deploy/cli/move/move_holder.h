#pragma once

#include <condition_variable>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "common/net/server_connection.h"

namespace shardstep {

/// Keeps a job's holds from lapsing, on a thread and connections of its own, however long one
/// transfer takes. It releases them when it goes.
class MoveHolder {
 public:
  MoveHolder(const std::vector<Address>& servers, const Access& access, msg::Hold hold);
  ~MoveHolder();

  /// Once every server has the hold.
  void keep_renewing();

 private:
  /// A server that fails is passed over. The move hears of that from its own next request.
  void tell_all(wire::HoldAction action);

  std::vector<std::unique_ptr<ServerConnection>> servers_;
  msg::Hold hold_;
  std::mutex mutex_;
  std::condition_variable woken_;
  bool is_over_ = false;
  std::thread thread_;
};

}  // namespace shardstep
