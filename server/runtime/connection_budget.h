#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <unordered_map>

// Anyone who reaches a port can open a connection, and each takes a file descriptor before any
// secret is checked. So a server keeps a quarter of its descriptors, up to 2048, for its own files:
// accept4() is wrapped for the whole program, and closes a connection that would take one of them.

namespace shardstep {

/// Raises the limit on open files to the hard limit.
void raise_open_file_limit();
uint64_t open_file_limit();

/// The TCP connections that ZeroMQ has accepted, by descriptor. It tells clients from idle
/// connections, which have not begun to authenticate. ZeroMQ owns the descriptors.
class AcceptedConnections {
 public:
  /// If descriptors are running short, this hangs up on the oldest idle connections, so that they
  /// cannot keep clients out. Returns how many.
  size_t add(int fd);
  void remove(int fd);

  size_t size() const { return arrival_of_.size(); }
  /// It makes a system call for each idle connection.
  size_t count_clients();

 private:
  uint64_t arrivals_ = 0;
  std::unordered_map<int, uint64_t> arrival_of_;
  /// By arrival, those that have not been seen to be clients.
  std::map<uint64_t, int> maybe_idle_;
  /// Those that were hung up on, and that ZeroMQ has yet to close.
  std::map<uint64_t, int> closing_;
};

}  // namespace shardstep
