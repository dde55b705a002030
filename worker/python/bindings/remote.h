#pragma once

#include <memory>

#include "worker/python/bindings/python_model.h"

namespace shardstep {

struct PythonCaller {
  std::shared_ptr<RemoteModuleClient> core;
};

/// Adds what remote modules need to shardstep._core.
void define_remote(nb::module_& module);

}  // namespace shardstep
