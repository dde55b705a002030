#pragma once

#include <nanobind/nanobind.h>

namespace shardstep {

/// Adds what the torch.distributed backend needs to shardstep._core.
void define_communicator(nanobind::module_& module);

}  // namespace shardstep
