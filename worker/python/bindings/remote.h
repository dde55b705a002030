#pragma once

#include <memory>

#include "worker/python/bindings/python_model.h"

namespace shardstep {

/// For the errors that both front ends raise: a function that gives only the words.
template <typename... Arguments>
auto words_of(UsageError (*make)(Arguments...)) {
  return [make](Arguments... arguments) { return std::string(make(arguments...).what()); };
}

struct PythonCaller {
  std::shared_ptr<RemoteModuleClient> core;
};

/// Adds what remote modules need to shardstep._core.
void define_remote(nb::module_& module);

}  // namespace shardstep
