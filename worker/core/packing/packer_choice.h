#pragma once

#include "worker/core/packing/chunk_packer.h"
#include "worker/core/settings/settings.h"

namespace shardstep {

/// As TensorView::device, for a model with these values.
int device_of(const std::vector<TensorView>& values);

std::unique_ptr<ChunkPacker> make_packer(const Settings& settings, int device,
                                         const std::shared_ptr<const Placement>& placement);

}  // namespace shardstep
