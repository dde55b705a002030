#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "server/protocol/run_context.h"
#include "storage/transfer/part_copy.h"

namespace shardstep {

/// Work for a job's checkpoint lane, and its answer.
using FolderWork = std::function<msg::Written(const JobFolder&)>;

/// Runs `work`, and sends `to` its answer or its failure. Nothing is sent once `owner` is gone.
void answer_written(ServerContext& server, const std::string& job, Peer to, Epoch epoch,
                    const std::shared_ptr<const void>& owner, FolderWork work);

/// Puts the pieces of parts together, for a backup or for a move. Each shard's come in order.
class PartReceiver {
 public:
  /// The work that writes one. Throws ProtocolError.
  FolderWork write(const msg::WritePart& request, Bytes piece) const;
  /// The work that removes what is unfinished.
  std::function<void()> discard() const;

 private:
  /// By shard. Only I/O tasks use them.
  std::shared_ptr<std::map<uint32_t, std::optional<IncomingPart>>> parts_ =
      std::make_shared<std::map<uint32_t, std::optional<IncomingPart>>>();
};

}  // namespace shardstep
