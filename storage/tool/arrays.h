#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "storage/checkpoint/checkpoint.h"

// A checkpoint or a safetensors file as plain named arrays, each of which is read as a stream.

namespace shardstep::ckpt {

struct Array {
  /// As the model has it.
  DType dtype = DType::Float32;
  /// As open() gives it: float32 for the master copy of a 16-bit parameter.
  DType stored = DType::Float32;
  std::vector<int64_t> shape;
  /// All elements in row-major order, in aligned pieces. Empty for a Local tensor.
  std::function<Stream<Bytes>()> open;
  /// Of a Local tensor's contents.
  uint64_t hash = 0;
  /// All names of a tied tensor.
  std::vector<std::string> tied;
  /// For an array of a table's rows, the name of the array of their ids.
  std::string ids;
};

using Arrays = std::map<std::string, Array>;
using CheckpointPtr = std::shared_ptr<const CheckpointReader>;

/// One tensor of a checkpoint.
struct TensorArrays {
  Array weights;
  /// For a Table.
  std::optional<Array> ids;
  /// The optimizer's arrays, under torch.optim's names.
  std::vector<std::pair<std::string, Array>> state;
  /// The moving average, unless that is the same as the weights.
  std::optional<Array> ema;
  /// How often the optimizer has updated it.
  uint64_t steps = 0;
};

TensorArrays arrays_of(const CheckpointPtr& checkpoint, uint32_t tensor);

struct Include {
  bool transient = false;
  bool optimizer = false;
  bool ema_as_weights = false;
};

/// Under the names of a state_dict(). A table gives NAME.ids and NAME.weight, and the optimizer
/// gives optimizer.NAME.step, optimizer.NAME.exp_avg and so on, and with it comes ema.NAME.
/// Throws DataError if names clash.
Arrays arrays_of(const CheckpointPtr& checkpoint, Include include);

/// Those of a safetensors file.
Arrays arrays_of(const std::filesystem::path& file);

/// `array` with a master copy rounded to the model's dtype, as the workers get it.
Array as_in_model(Array array);

}  // namespace shardstep::ckpt
