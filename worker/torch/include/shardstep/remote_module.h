#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include <ATen/core/ivalue.h>
#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>
#include <torch/optim/optimizer.h>

#include "shardstep/error.h"
#include "shardstep/options.h"

namespace shardstep {

class RemoteModuleClient;

/// Dense tensors, None, numbers and strings, in tuples, lists and dicts.
using RemoteArguments = std::vector<c10::IValue>;

/// The result of forward_async(). Copies share it.
class RemoteFuture {
 public:
  /// Whether wait() would return or throw at once.
  bool done() const;
  /// Returns what the module returned, or throws a shardstep::Error.
  c10::IValue wait() const;

 private:
  friend class RemoteModuleImpl;
  struct State;
  std::shared_ptr<State> state_;
};

/// Calls the module or function that another process hosts, in C++ or in Python. Autograd crosses
/// the call. In the model of a DistributedOptimizer, its host's parameters train with the rest.
class RemoteModuleImpl : public torch::nn::Module {
 public:
  /// Returns once the host has answered. Of `options` it reads the servers, the job, the timeout,
  /// the secrets and those of the transport.
  explicit RemoteModuleImpl(const std::string& name, const Options& options = {});

  /// For a module from one tensor to one tensor.
  at::Tensor forward(const at::Tensor& input);
  /// Copies the arguments and returns at once. The host takes a caller's calls in order.
  RemoteFuture forward_async(const RemoteArguments& arguments);

  /// A copy of each remote parameter's gradient from this process's backward passes.
  std::map<std::string, at::Tensor> gradients();
  void zero_grad(bool set_to_none = true) override;
  /// Leaves the host, as the end of the process does.
  void close();

 private:
  friend class TorchModel;
  std::shared_ptr<RemoteModuleClient> caller_;
};
TORCH_MODULE(RemoteModule);

using RemoteFunction = std::function<c10::IValue(const RemoteArguments&)>;

struct ServeOptions {
  /// Read as by RemoteModule.
  Options connection;
  /// serve() does not return before this many processes have come.
  int64_t callers = 1;
  /// How many calls of one caller may be waiting for their backward pass.
  int64_t max_graphs = 10'000;
  /// Called once for each step that the job has taken, to step a scheduler.
  std::function<void()> after_step;
};

/// Hosts a function under `name`, and returns once its callers have left. Calls run one at a time,
/// on this thread.
void serve(const std::string& name, const RemoteFunction& function,
           const ServeOptions& options = {});

/// The same for a module, which `forward` runs. `optimizer` is null, or a new one of the class that
/// the callers use, which the servers run at the callers' step().
void serve(const std::string& name, torch::nn::Module& module, const RemoteFunction& forward,
           torch::optim::Optimizer* optimizer = nullptr, const ServeOptions& options = {});

}  // namespace shardstep
