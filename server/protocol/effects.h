#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "common/net/address.h"
#include "common/wire/message.h"
#include "server/optim/chunk_task.h"
#include "server/protocol/io_task.h"

namespace shardstep {

/// One connection. A process that reconnects is a new peer.
using Peer = uint64_t;

/// The shell numbers the connections that it accepts, below these.
constexpr Peer kFirstLocalPeer = Peer{1} << 32U;
constexpr Peer kFirstDialledPeer = kFirstLocalPeer + 2 * (limits::kServers + 1);

/// The parts of one server speak through pairs of peers: one for each shard with its coordinator,
/// and one for an election with its own server's membership.
constexpr Peer local_coordinator(size_t shard) { return kFirstLocalPeer + 2 * shard; }
constexpr Peer other_end(Peer local) { return local ^ 1U; }
constexpr Peer kLocalMember = other_end(local_coordinator(limits::kServers));
constexpr bool is_local(Peer peer) { return peer >= kFirstLocalPeer && peer < kFirstDialledPeer; }

/// What the server's state machines ask their shell to do, in the order of these members.
struct Effects {
  struct Note {
    bool is_warning;
    std::string text;
    /// Any peer can cause these without end.
    bool is_refusal = false;
  };
  struct Dial {
    Peer peer;
    Address address;
    /// An attempt that fails counts as a lost connection. Otherwise it is repeated.
    bool gives_up = false;
  };
  struct Send {
    Peer peer;
    Message message;
  };

  std::vector<Note> notes;
  std::vector<Dial> dials;
  std::vector<Send> sends;
  /// Dialled peers to disconnect, once what was sent to them has gone.
  std::vector<Peer> hangups;
  /// To be run in any order, on any thread, and handed back.
  std::vector<ChunkTask> tasks;
  std::vector<IoTask> io_tasks;

  bool empty() const {
    return notes.empty() && dials.empty() && sends.empty() && hangups.empty() && tasks.empty() &&
           io_tasks.empty();
  }
};

}  // namespace shardstep
