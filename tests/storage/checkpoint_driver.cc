// Saves a checkpoint that tests/storage/checkpoints.py describes, as servers would.
//
//   checkpoint-driver HEADER.json ARRAYS.safetensors PARENT COUNT
//
// The arrays are named TENSOR.ARRAY, TENSOR.ids and TENSOR.rows. With a COUNT above 1 it saves
// again and again under rising serials and steps, and prunes all but the newest.

#include <fmt/format.h>

#include "storage/checkpoint/part_header.h"
#include "storage/checkpoint/spread.h"
#include "storage/files/files.h"
#include "storage/files/safetensors.h"

namespace shardstep {
namespace {

constexpr size_t kRunElements = size_t{256} << 10U;

void read_arrays(const JobSpec& spec, const StoredTensors& arrays,
                 const std::function<void(const Run&)>& on_run,
                 const std::function<void(const RowSpan&)>& on_rows) {
  for (uint32_t tensor = 0; tensor < spec.tensors.size(); ++tensor) {
    const size_t size = dtype_size(wire_dtype(spec.tensors[tensor]));
    for (int array = kWeights; array < int{kStateArrays}; ++array) {
      const auto found = arrays.find(fmt::format("{}.{}", tensor, array));
      const Bytes data = found == arrays.end() ? Bytes() : found->second.data;
      for (size_t at = 0; at < data.size(); at += kRunElements * size) {
        on_run({tensor, array, at / size,
                data.slice(at, std::min(kRunElements * size, data.size() - at))});
      }
    }
  }
  for (uint32_t tensor = 0; tensor < spec.tensors.size(); ++tensor) {
    if (!has_rows(spec.tensors[tensor])) continue;
    const Bytes& ids = arrays.at(fmt::format("{}.ids", tensor)).data;
    const Bytes& rows = arrays.at(fmt::format("{}.rows", tensor)).data;
    on_rows({tensor,
             {ids.at<int64_t>(), ids.size() / sizeof(int64_t)},
             {rows.at<float>(), rows.size() / sizeof(float)}});
  }
}

void save(const std::vector<std::string>& arguments) {
  const Bytes text = map_file(arguments.at(0));
  PartHeader header = decode_header({text.at<char>(), text.size()}, arguments[0]).header;
  const StoredTensors arrays = read_safetensors(arguments.at(1));
  std::vector<JobFolder> folders;
  folders.reserve(header.name.shards);
  for (uint32_t shard = 0; shard < header.name.shards; ++shard) {
    folders.emplace_back(server_dir(arguments.at(2), shard), header.spec.name);
  }
  const CheckpointSource contents = [&](const auto& on_run, const auto& on_rows) {
    read_arrays(header.spec, arrays, on_run, on_rows);
  };
  const uint64_t count = std::stoull(arguments.at(3));
  for (uint64_t i = 0; i < count; ++i, ++header.name.serial, ++header.name.step) {
    const auto start = std::chrono::steady_clock::now();
    spread(header, contents, folders);
    for (const JobFolder& folder : folders) {
      folder.mark(header.name);
      if (count > 1) folder.prune({&header.name, 1}, header.name.serial);
    }
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    fmt::print(stderr, "saved in {} s\n", taken.count());
  }
}

}  // namespace
}  // namespace shardstep

int main(int argc, char** argv) { shardstep::save({argv + 1, argv + argc}); }
