#pragma once

#include "tests/fuzz/recorder.h"

namespace shardstep::fuzz {

/// Something to do to certain packets of a conversation.
struct Meddling {
  wire::Body type;
  /// Counting those of that type from 0.
  size_t first = 0;
  size_t last = SIZE_MAX;
  /// It may change the packet, and returns false to drop it.
  std::function<bool(Rig&, Packet&)> act;
};

/// Plays `conversation` to a new Rig, and returns its warnings. Throws as Rig::finish() does.
std::string play(const Conversation& conversation, const std::vector<Meddling>& meddlings);

}  // namespace shardstep::fuzz
