#pragma once

#include <variant>

#include "common/job/row_block.h"
#include "common/wire/reduce.h"

// What passes between a Client and the training thread.

namespace shardstep {

struct OutgoingChunk {
  uint32_t chunk = 0;
  uint32_t revision = 0;
  Bytes payload;
  bool is_gradient = false;
  /// The packer has already given it the job's codec.
  bool is_quantized = false;
};

/// This worker's share of a piece of a collective.
struct OutgoingPiece {
  uint32_t shard = 0;
  msg::Reduce header;
  Bytes payload;
  /// The job fails if the collective takes longer.
  Duration timeout = Duration::max();
  /// With `header.codec` the payload is quantised as it leaves. This is what earlier rounding of
  /// the same values has lost: it is added to them, and then overwritten.
  Bytes residual;
  /// It has left before, and its payload is as it did.
  bool is_repeat = false;
};

/// One list for each shard, in the order of tensors and ids. No lists in a job without rows.
using OutgoingRows = std::vector<std::vector<RowBlock>>;
/// One request for each shard, with its ids.
using Lookups = std::vector<std::pair<msg::Lookup, Bytes>>;

/// These three come from a shard, and have been checked against the job.
struct IncomingChunk {
  msg::Data data;
  Bytes payload;
};
struct IncomingRows {
  int array;
  RowBlock block;
};
struct IncomingPiece {
  PieceKey key;
  Bytes payload;
};

/// Only the Done that follows says what it must fit.
struct IncomingStateRun {
  msg::StateRun place;
  Bytes payload;
};

/// What the hosts of remote modules need to find the run. Only a job with some has this event.
struct Admission {
  Epoch epoch = Epoch::kNone;
  std::vector<uint64_t> server_ids;
};

/// Done comes once every shard has answered. Nothing follows an Error, Closed or Moved, which comes
/// only if the job's tensors are cut otherwise than this worker's.
using ClientEvent =
    std::variant<IncomingChunk, IncomingRows, IncomingPiece, IncomingStateRun, msg::Done,
                 msg::Started, msg::AskReport, msg::Checkpointed, msg::Lease, msg::Hurry, msg::Turn,
                 msg::Closed, msg::Moved, Admission, Error>;

}  // namespace shardstep
