#pragma once

#include <memory>
#include <string>

#include "common/wire/message.h"
#include "storage/checkpoint/job_folder.h"

// Between a checkpoint's name on the wire and on disk.

namespace shardstep {

inline CheckpointName name_of(const wire::CheckpointRefT& ref) {
  return {ref.serial, ref.step, ref.shards};
}

/// Throws ProtocolError if a peer left it out.
inline CheckpointName name_of(const std::unique_ptr<wire::CheckpointRefT>& ref) {
  expect(ref != nullptr, "a message names no checkpoint");
  return name_of(*ref);
}

inline wire::CheckpointRefT ref_of(const CheckpointName& name) {
  return {.serial = name.serial, .step = name.step, .shards = name.shards};
}

inline std::unique_ptr<wire::CheckpointRefT> new_ref(const CheckpointName& name) {
  return std::make_unique<wire::CheckpointRefT>(ref_of(name));
}

/// Why a job without a checkpoint does not start anew.
inline std::string unmarked_part(const std::string& server, uint64_t step) {
  return server + " has a part of step " + std::to_string(step) +
         ", and no checkpoint is marked as complete. If the folders were copied, copy their empty "
         ".done files too. To start again, delete the job.";
}

}  // namespace shardstep
