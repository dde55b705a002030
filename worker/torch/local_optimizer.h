#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include <torch/optim/optimizer.h>

#include "worker/core/model/model_adapter.h"

namespace shardstep {

/// An optimizer of any class that runs on this worker. Its state is what its save() writes.
///
/// The servers get that archive's tensors by name, and the rest as JSON in one more tensor. So
/// nothing that comes back from them is unpickled.
class LocalOptimizer {
 public:
  struct NamedTensor {
    std::string name;
    at::Tensor values;
  };
  /// The name of the tensor that holds the JSON.
  static constexpr const char* kStructure = "optimizer.archive";

  explicit LocalOptimizer(std::unique_ptr<torch::optim::Optimizer> optimizer)
      : optimizer_(std::move(optimizer)) {}

  /// An archive knows a parameter by its address, which differs between processes.
  void name_parameter(const at::Tensor& parameter, const std::string& name);

  /// The optimizer itself, once it has been given the parameter groups of `master`.
  torch::optim::Optimizer& following(const torch::optim::Optimizer& master);

  /// As torch::save() would.
  void write(torch::serialize::OutputArchive& archive) const;
  /// On the host. Throws UsageError for state that is not plain data.
  std::vector<NamedTensor> save() const;
  /// Throws MismatchError if it is another optimizer's.
  void load(const std::map<std::string, at::Tensor>& tensors);

 private:
  std::unique_ptr<torch::optim::Optimizer> optimizer_;
  /// Each way between addresses, as archives write them, and names.
  std::map<std::string, std::string> names_;
  std::map<std::string, std::string> addresses_;
  c10::Device device_ = c10::kCPU;
};

}  // namespace shardstep
