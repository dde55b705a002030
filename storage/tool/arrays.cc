#include "storage/tool/arrays.h"

#include <algorithm>

#include <fmt/format.h>

#include "common/base/half.h"
#include "common/base/text.h"
#include "storage/files/files.h"
#include "storage/files/safetensors.h"

namespace shardstep::ckpt {
namespace {

/// A multiple of kBlockElements in every dtype.
constexpr uint64_t kPieceBytes = uint64_t{1} << 20U;

template <typename T>
Bytes share(std::vector<T> values) {
  const auto owner = std::make_shared<std::vector<T>>(std::move(values));
  return {owner, owner->data(), owner->size() * sizeof(T)};
}

/// Gives `convert` of each piece of what `open` gives.
template <typename Open, typename Convert>
std::function<Stream<Bytes>()> converted(Open open, Convert convert) {
  return [open = std::move(open), convert = std::move(convert)]() -> Stream<Bytes> {
    return [next = open(), convert]() -> std::optional<Bytes> {
      auto piece = next();
      if (!piece) return std::nullopt;
      return convert(*piece);
    };
  };
}

TensorArrays arrays_of_rows(const CheckpointPtr& checkpoint, uint32_t tensor) {
  const TensorSpec& spec = checkpoint->tensors()[tensor];
  const bool table = spec.kind == TensorKind::Table;
  const int64_t count = table ? static_cast<int64_t>(checkpoint->row_count(tensor)) : spec.shape[0];
  const auto rows = [checkpoint, tensor] { return checkpoint->rows(tensor); };
  const size_t dim = row_dim(spec);
  const size_t width = row_width(spec);
  const auto columns = [&](size_t first, size_t length) {
    return Array{.shape = {count, static_cast<int64_t>(length)},
                 .open = converted(rows, [first, length, width](const StoredRows& batch) {
                   std::vector<float> values(batch.ids.size() * length);
                   for (size_t row = 0; row < batch.ids.size(); ++row) {
                     std::copy_n(&batch.values[row * width + first], length, &values[row * length]);
                   }
                   return share(std::move(values));
                 })};
  };
  TensorArrays arrays{columns(0, dim)};
  arrays.weights.dtype = spec.dtype;
  for (size_t first = dim; first < width; first += dim) {
    Array array = columns(first, std::min(dim, width - first));
    if (spec.row_optimizer == OptimizerKind::RowwiseAdagrad) array.shape = {count};
    arrays.state.emplace_back(state_array_names(spec.row_optimizer).at(first / dim - 1), array);
  }
  if (table) {
    arrays.ids = {DType::Int64, DType::Int64, {count}, converted(rows, [](const StoredRows& batch) {
                    return share(batch.ids);
                  })};
  }
  return arrays;
}

TensorArrays arrays_of_runs(const CheckpointPtr& checkpoint, uint32_t tensor) {
  const TensorSpec& spec = checkpoint->tensors()[tensor];
  const auto open = [&](int array) {
    return converted([checkpoint, tensor, array] { return checkpoint->runs(tensor, array); },
                     [](const Run& run) { return run.data; });
  };
  const DType stored = spec.kind == TensorKind::Local ? spec.dtype : wire_dtype(spec);
  TensorArrays arrays{{spec.dtype, stored, spec.shape, nullptr, spec.hash}};
  for (const int array : checkpoint->arrays(tensor)) {
    if (array == kWeights) {
      arrays.weights.open = open(array);
    } else if (array == kEmaArray) {
      arrays.ema = {spec.dtype, stored, spec.shape, open(array)};
    } else {
      arrays.state.emplace_back(state_array_names(checkpoint->header().spec.optimizer).at(array),
                                Array{stored, stored, spec.shape, open(array)});
    }
  }
  return arrays;
}

Array scalar(int64_t value) {
  return {DType::Int64, DType::Int64, {}, [value]() -> Stream<Bytes> {
            return [piece = std::optional(share<int64_t>({value}))]() mutable {
              return std::exchange(piece, std::nullopt);
            };
          }};
}

}  // namespace

TensorArrays arrays_of(const CheckpointPtr& checkpoint, uint32_t tensor) {
  TensorArrays arrays = has_rows(checkpoint->tensors().at(tensor))
                            ? arrays_of_rows(checkpoint, tensor)
                            : arrays_of_runs(checkpoint, tensor);
  arrays.steps = checkpoint->header().index.steps[tensor];
  return arrays;
}

Arrays arrays_of(const CheckpointPtr& checkpoint, Include include) {
  Arrays named;
  for (uint32_t tensor = 0; tensor < checkpoint->tensors().size(); ++tensor) {
    const TensorSpec& spec = checkpoint->tensors()[tensor];
    if (spec.transient && !include.transient) continue;
    if (spec.kind == TensorKind::State && !include.optimizer) continue;
    TensorArrays arrays = arrays_of(checkpoint, tensor);
    const auto add = [&](const std::string& name, const Array& array) {
      if (named.emplace(name, array).second) return;
      throw DataError(fmt::format("{} has two arrays that would both be named {}.",
                                  checkpoint->label(), quote(name)));
    };
    if (arrays.ema && include.optimizer) add("ema." + spec.name, *arrays.ema);
    if (arrays.ema && include.ema_as_weights) arrays.weights = *arrays.ema;
    std::vector<std::string> names = spec.aliases;
    names.insert(names.begin(), spec.name);
    const std::string ids = arrays.ids ? spec.name + ".ids" : "";
    arrays.weights.ids = ids;
    if (names.size() > 1 && !arrays.ids) arrays.weights.tied = names;
    for (const std::string& name : names) {
      if (arrays.ids) add(name + ".ids", *arrays.ids);
      add(arrays.ids ? name + ".weight" : name, arrays.weights);
    }
    if (!include.optimizer || (arrays.steps == 0 && arrays.state.empty())) continue;
    add(fmt::format("optimizer.{}.step", spec.name), scalar(static_cast<int64_t>(arrays.steps)));
    for (auto& [name, array] : arrays.state) {
      array.ids = ids;
      add(fmt::format("optimizer.{}.{}", spec.name, name), array);
    }
  }
  return named;
}

Arrays arrays_of(const std::filesystem::path& file) {
  const TensorExtents extents = read_safetensors_header(file);
  const auto input = std::make_shared<const InputFile>(file);
  Arrays named;
  for (const auto& [name, extent] : extents) {
    const auto open = [input, begin = extent.offset, end = extent.offset + extent.bytes()] {
      return [input, end, offset = begin]() mutable -> std::optional<Bytes> {
        if (offset == end) return std::nullopt;
        Bytes piece = input->read(offset, std::min(kPieceBytes, end - offset));
        offset += piece.size();
        return piece;
      };
    };
    named[name] = {extent.dtype, extent.dtype, extent.shape, open};
  }
  return named;
}

Array as_in_model(Array array) {
  if (array.stored == array.dtype) return array;
  if (array.dtype != DType::Float16 && array.dtype != DType::BFloat16) {
    throw DataError(fmt::format("a {} tensor has no float32 master.", dtype_name(array.dtype)));
  }
  array.stored = array.dtype;
  array.open = converted(array.open, [dtype = array.dtype](const Bytes& piece) {
    std::vector<uint16_t> narrow(piece.size() / sizeof(float));
    const float* wide = piece.at<float>();
    for (size_t i = 0; i < narrow.size(); ++i) {
      narrow[i] = dtype == DType::Float16 ? narrow_float16(wide[i]) : narrow_bfloat16(wide[i]);
    }
    return share(std::move(narrow));
  });
  return array;
}

}  // namespace shardstep::ckpt
