#include "tests/storage/sample.h"

#include <algorithm>
#include <fstream>
#include <random>

#include "common/job/placement.h"
#include "common/os/posix.h"
#include "storage/checkpoint/reshard.h"
#include "storage/files/files.h"

namespace shardstep {

namespace fs = std::filesystem;

Sample Sample::make(uint64_t serial, int64_t elements, const std::string& job) {
  Sample sample{{.name = {serial, serial * 100},
                 .job_id = UINT64_MAX - 1,
                 .checkpoint_id = serial,
                 .epoch = 2,
                 .time_ms = 1'700'000'000'000 + static_cast<int64_t>(serial)}};
  PartHeader& header = sample.header;
  header.spec = {.name = job, .optimizer = OptimizerKind::Adam, .world_size = 2, .chunk_bytes = 1};
  header.spec.tensors = {
      {.name = "weight", .shape = {elements}, .dtype = DType::BFloat16, .aliases = {"tied"}},
      {.name = "empty", .shape = {0, 3}},
      {.name = "count", .dtype = DType::Int64, .kind = TensorKind::Buffer, .transient = true},
      {.name = "table",
       .shape = {2},
       .kind = TensorKind::Table,
       .row_optimizer = OptimizerKind::RowwiseAdagrad,
       .initial_accumulator = 0.1F,
       .seed = 7,
       .init_std = 0.02F},
      {.name = "local", .shape = {9}, .kind = TensorKind::Local, .hash = UINT64_MAX},
      {.name = "sparse", .shape = {5, 2}, .kind = TensorKind::Sparse}};
  header.index = {.steps = {serial, 0, 0, serial, 0, serial}, .arrays = {0b11, 0, 0, 1, 0, 0}};
  header.progress = {.steps = serial * 100,
                     .groups = {{.lr = 0.1 / 3, .beta1 = 0.9, .amsgrad = true}},
                     .first_groups = {{.lr = 0.1}},
                     .group_of = {0, 0, -1, 0, -1, 0},
                     .scheduled = true,
                     .states = {{.rank = 1, .name = "loader", .value = std::string("a\0\xff", 3)}}};

  std::mt19937 random(serial);
  const auto fill = [&](uint32_t tensor, int array, size_t bytes) {
    std::generate_n(std::back_inserter(sample.arrays[{tensor, array}]), bytes, std::ref(random));
  };
  for (const int array : {kWeights, 0, 1}) fill(0, array, elements * sizeof(float));
  fill(2, kWeights, sizeof(int64_t));
  const auto value = [&] { return static_cast<float>(random()); };
  for (const int64_t id : {INT64_MIN, -1L, 0L, 1L, 77L, INT64_MAX}) {
    sample.rows[{3, id}] = {value(), value(), value()};
  }
  for (int64_t id = 0; id < 5; ++id) sample.rows[{5, id}] = {value(), value()};
  return sample;
}

Sample Sample::read(const StoredCheckpoint& stored) {
  Sample sample;
  for (const StoredCheckpoint::Part& part : stored.parts) {
    const PartReader reader(part.folder, stored.name, part.shard);
    if (part.shard == 0) sample.header = reader.header();
    reader.read_all(
        [&](const Run& run) {
          const TensorSpec& tensor = reader.header().spec.tensors[run.tensor];
          const size_t offset = run.first * dtype_size(wire_dtype(tensor));
          std::string& array = sample.arrays[{run.tensor, run.array}];
          array.resize(std::max(array.size(), offset + run.data.size()));
          std::copy_n(run.data.at<char>(), run.data.size(), &array[offset]);
        },
        [&](const RowSpan& rows) {
          const size_t width = rows.values.size() / rows.ids.size();
          for (size_t i = 0; i < rows.ids.size(); ++i) {
            const auto row = rows.values.subspan(i * width, width);
            sample.rows[{rows.tensor, rows.ids[i]}].assign(row.begin(), row.end());
          }
        });
  }
  return sample;
}

uint64_t Sample::write_part(const JobFolder& folder, uint32_t shard, uint32_t shards) const {
  PartHeader own = header;
  own.name = name(shards);
  own.shard = shard;
  if (shard != 0) own.progress.states.clear();
  PartWriter writer(folder, own);
  for (const auto& [key, bytes] : arrays) {
    const size_t size = dtype_size(wire_dtype(header.spec.tensors[key.first]));
    const size_t piece = shards == 1 ? bytes.size() : kBlockElements * size;
    for (size_t offset = shard * piece; offset < bytes.size(); offset += shards * piece) {
      writer.add(Run{key.first, key.second, offset / size,
                     Bytes::copy_of(&bytes[offset], std::min(piece, bytes.size() - offset))});
    }
  }
  for (const auto& [key, values] : rows) {
    if (shard_of_row(key.second, shards) != shard) continue;
    writer.add(RowSpan{key.first, {&key.second, 1}, values});
  }
  return writer.finish();
}

void Sample::save(const std::vector<JobFolder>& folders) const {
  const auto shards = static_cast<uint32_t>(folders.size());
  for (uint32_t shard = 0; shard < shards; ++shard) write_part(folders[shard], shard, shards);
  for (const JobFolder& folder : folders) folder.mark(name(shards));
}

bool Sample::operator==(const Sample& other) const {
  const auto fields = [](const PartHeader& of) {
    return std::tie(of.name.serial, of.name.step, of.job_id, of.epoch, of.time_ms, of.spec,
                    of.imported, of.index, of.progress);
  };
  return fields(header) == fields(other.header) && arrays == other.arrays && rows == other.rows;
}

std::vector<JobFolder> folders_in(const fs::path& parent, uint32_t shards, rocksdb::Env* env,
                                  const std::string& job) {
  std::vector<JobFolder> folders;
  folders.reserve(shards);
  for (uint32_t i = 0; i < shards; ++i) folders.emplace_back(server_dir(parent, i), job, env);
  return folders;
}

StoredJob job_in(const fs::path& parent, const std::string& job) {
  return find_job(server_dirs_in(parent), job);
}

std::vector<std::string> files_in(const fs::path& folder) {
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder)) names.push_back(entry.path().filename());
  std::sort(names.begin(), names.end());
  return names;
}

void flip_bit_in(const fs::path& file, const std::string& bytes) {
  const Bytes contents = map_file(file);
  const size_t place = std::string_view(contents.at<char>(), contents.size()).find(bytes);
  ASSERT_NE(place, std::string_view::npos);
  std::fstream(file).seekp(place).put(static_cast<char>(bytes[0] ^ 1));
}

InScratchFolder::InScratchFolder()
    : root_(fs::temp_directory_path() / ("shardstep-test-" + std::to_string(random_id()))) {
  fs::create_directory(root_);
}

InScratchFolder::~InScratchFolder() { fs::remove_all(root_); }

}  // namespace shardstep
