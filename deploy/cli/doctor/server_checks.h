#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "common/net/access.h"
#include "common/net/address.h"
#include "deploy/cli/doctor/finding.h"

namespace shardstep {

/// Checks servers as a worker on this host would find them. It starts no job and writes nothing.
class ServerChecks {
 public:
  ServerChecks(Access access, bool measures_rate)
      : access_(std::move(access)), measures_rate_(measures_rate) {}

  void check_server(const Address& address, const OnFinding& report);
  /// Checks the list as a whole, after check_server() for each.
  void check_cluster(std::span<const Address> servers, const OnFinding& report) const;

 private:
  void ask(const Address& address, const OnFinding& report);

  Access access_;
  bool measures_rate_;
  /// The addresses that answered, by the server's id.
  std::map<uint64_t, std::vector<std::string>> answered_;
  size_t usable_ = 0;
};

}  // namespace shardstep
