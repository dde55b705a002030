#pragma once

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "worker/core/net/client_events.h"

namespace shardstep {

class Client;

/// What a fixed job's worker has sent in the round that it is in, so that it can send it again to
/// the next run. A gradient stays as it is until its step ends, so its chunks need no copy.
class RoundJournal {
 public:
  /// Sends something again.
  using Entry = std::function<void(Client&)>;

  /// Forgets the round before. Unless it `is_kept`, nothing of this one is entered.
  void begin_round(bool is_kept);
  bool is_kept() const { return is_kept_; }

  void add(OutgoingChunk chunk);
  /// The round's results are to overwrite its gradients.
  void copy_gradients();
  /// The newest revision of each, in the order in which they were made.
  std::vector<OutgoingChunk> chunks() const;

  OutgoingRows rows;
  Lookups deferred_lookups;
  /// Of a snapshot, until it has become a version.
  std::vector<Entry> shares;
  /// The call that awaits its answer, if any.
  Entry call;

 private:
  bool is_kept_ = false;
  bool copies_gradients_ = false;
  std::map<uint32_t, OutgoingChunk> chunks_;
  BytePool pool_;
};

}  // namespace shardstep
