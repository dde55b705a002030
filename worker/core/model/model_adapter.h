#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/job/hyperparameters.h"
#include "common/job/row_block.h"
#include "shardstep/error.h"
#include "worker/core/tensor/tensor_view.h"

namespace shardstep {

/// An optimizer's parameter groups at this moment.
struct ParameterGroups {
  std::vector<Hyperparameters> settings;
  /// Per tensor: its place in `settings`, or -1 if the optimizer does not have it.
  std::vector<int32_t> of_tensor;
  /// The parameters that the optimizer does not have, but that have a gradient.
  std::vector<uint32_t> strays;
  /// Whether a scheduler is known to set them.
  bool scheduled = false;
};

/// Gradients of some rows: int64 ids, which may repeat, and a float32 row for each. Both are
/// contiguous and on the host.
struct RowGradient {
  TensorView ids;
  TensorView values;
  /// For a Sparse tensor: torch's count of in-place edits of its `.grad`.
  int64_t version = 0;
};

/// One tensor of the state of an optimizer that runs on the workers.
struct StateTensor {
  /// Of the kind State.
  TensorSpec spec;
  /// On the host, or on the model's device.
  TensorView values;
};

class RemoteModuleClient;

/// A remote module in a model. `prefix` goes before the names of its tensors.
struct RemoteSubmodule {
  std::string prefix;
  std::shared_ptr<RemoteModuleClient> caller;
};

/// What a front end gives the core: a model and its optimizer. Tensors are numbered as in the
/// manifest. The core calls it only on the thread that is calling the core.
class ModelAdapter {
 public:
  virtual ~ModelAdapter() = default;

  /// Every parameter and buffer. Tables come last in the manifest, and are left out.
  virtual std::vector<TensorView> values() = 0;
  /// One for every tensor: the gradients of the optimizer's dense parameters, and nulls. With
  /// step_on="workers", those of all parameters.
  virtual std::vector<TensorView> gradients() = 0;
  virtual ParameterGroups groups() = 0;
  /// Gives one of the optimizer's parameter groups these settings.
  virtual void set_group(size_t group, const Hyperparameters& settings) = 0;

  virtual std::vector<RemoteSubmodule> remote_parts() { return {}; }

  /// The name of a parameter that the optimizer has, and that the model has replaced by another.
  virtual std::optional<std::string> replaced_parameter() { return std::nullopt; }

  // A front end may let buffers appear, go and change size. values() then has stand-ins for them,
  // and they travel as one string, which is empty if there are none.
  virtual std::string pack_resized_buffers() { return {}; }
  /// With `rewind` this worker's own are dropped. Without, they must be of the same sizes.
  virtual void unpack_resized_buffers(const std::string& /*packed*/, bool /*rewind*/) {}

  /// Gives a parameter that has no gradient one, of any contents.
  virtual TensorView create_gradient(uint32_t tensor) = 0;
  virtual void scale_gradients(double factor) = 0;
  /// The core has written to these parameters: raises their version counts, as an optimizer does.
  virtual void mark_written(std::span<const uint32_t> tensors) = 0;

  // For step_on="workers".
  /// Of the gradients of the optimizer's parameters, all together.
  virtual double gradient_norm() { return 0; }
  /// All of it, in an order that depends only on what it holds.
  virtual std::vector<StateTensor> optimizer_state() { return {}; }
  /// Takes up such a state. `fill` writes tensor `i` into new, flat memory on the host.
  using FillState = std::function<void(size_t i, const TensorView&)>;
  virtual void load_optimizer_state(std::span<const TensorSpec> /*tensors*/,
                                    const FillState& /*fill*/) {}

  // For Sparse tensors. The ids are null if there is no gradient.
  virtual RowGradient sparse_gradient(uint32_t tensor) = 0;
  virtual void write_rows(const RowBlock& rows) = 0;

  /// Drops the gradients, and seeds the program's random generators.
  virtual void begin_slot(uint64_t seed) = 0;

  /// Every parameter is about to have its new values, and needs no more guarding: see PendingStep.
  virtual void stop_guarding() {}

  /// Called now and then during a wait. It may throw, which gives up the job.
  virtual void check_interrupt() {}
};

// What both front ends refuse, in the same words. Each takes the tensor's name.
UsageError unsupported_dtype(const std::string& name, const std::string& dtype);
UsageError unsupported_device(const std::string& name, const std::string& device);
UsageError unsupported_sparse(const std::string& name);
UsageError dense_gradient(const std::string& name);
UsageError unsupported_embedding_option(const std::string& name, const std::string& option);
UsageError bad_ids(const std::string& table, const std::string& dtype);
UsageError unbound_table(const std::string& table);
UsageError table_in_use(const std::string& table);
UsageError listed_twice(const std::string& name);
UsageError buffers_changed();

}  // namespace shardstep
