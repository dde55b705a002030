// Every reader of files. An input is a FileKind and then the file.

#include "tests/fuzz/files_target.h"

#include <zlib.h>

#include <fstream>

#include <rocksdb/sst_file_reader.h>
#include <rocksdb/sst_file_writer.h>

#include "common/os/posix.h"
#include "server/shard/checkpoint_loader.h"
#include "storage/checkpoint/env_files.h"
#include "storage/checkpoint/part_format.h"
#include "storage/checkpoint/reshard.h"
#include "storage/checkpoint/verify.h"
#include "storage/files/data_dir.h"
#include "storage/files/safetensors.h"
#include "tests/fuzz/target.h"
#include "tests/sim/disk.h"
#include "worker/torch/trainer/idx.h"

namespace shardstep::fuzz {
namespace {

namespace fs = std::filesystem;

/// Ends each record, so that a mutation can change a value's length.
constexpr std::string_view kRecordEnd = "\n--\n";

// ---- Checkpoints ----

JobSpec stored_job(uint32_t shards) {
  JobSpec spec{.name = "job",
               .optimizer = OptimizerKind::Adagrad,
               .world_size = 1,
               .chunk_bytes = limits::kMinChunkBytes,
               .addresses = std::vector<std::string>(shards, "server:1"),
               .mode = Mode::Async};
  spec.tensors = {{.name = "weight", .shape = {2, 3}, .aliases = {"tied"}},
                  {.name = "count", .dtype = DType::Int64, .kind = TensorKind::Buffer},
                  {.name = "sparse", .shape = {3, 2}, .kind = TensorKind::Sparse},
                  {.name = "table",
                   .shape = {2},
                   .kind = TensorKind::Table,
                   .row_optimizer = OptimizerKind::RowwiseAdagrad}};
  return spec;
}

JobSpec importing_job() {
  JobSpec spec = stored_job(1);
  spec.tensors.resize(2);
  return spec;
}

/// One checkpoint, on a disk in memory.
class Shelf {
 public:
  explicit Shelf(uint32_t shards) : name_{1, 0, shards} {}

  void write_sound_part(uint32_t shard, bool imported = false) const {
    PartHeader header{.name = name_, .shard = shard, .spec = stored_job(name_.shards)};
    header.index = {.steps = {1, 0, 1, 1}, .arrays = {1, 0, 0, 1}};
    header.progress = {.groups = {{.lr = 0.1}},
                       .group_of = {0, -1, 0, 0},
                       .states = {{.name = "state", .value = "abc"}}};
    if (imported) {
      header = {.name = name_, .spec = importing_job(), .imported = true};
      header.spec.tensors[0].kind = TensorKind::Buffer;
      header.spec.tensors[0].dtype = DType::BFloat16;
    }
    PartWriter writer(folder(shard), header);
    const std::array<float, 6> values = {1, 2, 3, 4, 5, 6};
    if (shard == 0) {
      writer.add(Run{0, kWeights, 0, Bytes::copy_of(&values, sizeof values / (imported ? 2 : 1))});
      if (!imported) writer.add(Run{0, 0, 0, Bytes::copy_of(&values, sizeof values)});
      writer.add(Run{1, kWeights, 0, Bytes::copy_of(&values, sizeof(int64_t))});
    }
    for (uint32_t tensor = 2; tensor < header.spec.tensors.size(); ++tensor) {
      for (int64_t id = 0; id < 3; ++id) {
        if (shard_of_row(id, name_.shards) != shard) continue;
        writer.add(RowSpan{tensor, {&id, 1}, {&values[0], row_width(header.spec.tensors[tensor])}});
      }
    }
    writer.finish();
  }

  // These four are of shard 0.

  std::string bytes() const {
    std::unique_ptr<rocksdb::RandomAccessFile> file;
    require_ok(disk_.env()->NewRandomAccessFile(path(), &file, {}), "read", path());
    std::string scratch(folder(0).list().parts.at(0).bytes, '\0');
    rocksdb::Slice all;
    require_ok(file->Read(0, scratch.size(), &all, scratch.data()), "read", path());
    return all.ToString();
  }

  void set_bytes(std::string_view bytes) const {
    require_ok(rocksdb::WriteStringToFile(disk_.env(), bytes, path()), "write", path());
  }

  std::string records() const {
    rocksdb::SstFileReader reader(table_options(*disk_.env()));
    require_ok(reader.Open(path()), "read", path());
    const std::unique_ptr<rocksdb::Iterator> at(reader.NewIterator({}));
    std::string all;
    for (at->SeekToFirst(); at->Valid(); at->Next()) {
      all.append(at->key().data(), Key::kPlaceBytes).append(at->value().ToStringView());
      all += kRecordEnd;
    }
    return all;
  }

  void set_records(std::string_view records) const {
    std::map<std::string, std::string_view> values;
    uint64_t salt = 0;
    for (size_t end = 0; (end = records.find(kRecordEnd)) != std::string_view::npos;
         records.remove_prefix(end + kRecordEnd.size())) {
      if (end < Key::kPlaceBytes) continue;
      const std::string_view value = records.substr(Key::kPlaceBytes, end - Key::kPlaceBytes);
      const Key key(Key::place_in(records), value, salt);
      if (values.empty()) salt = key.checksum();
      values.emplace(key.bytes(), value);
    }
    const rocksdb::Options options = table_options(*disk_.env());
    rocksdb::SstFileWriter writer(rocksdb::EnvOptions(options), options);
    require_ok(writer.Open(path()), "write", path());
    for (const auto& [key, value] : values) require_ok(writer.Put(key, value), "write", path());
    require_ok(writer.Finish(), "write", path());
  }

  /// As a server restores it, and as shardstep-ckpt verifies and reshards it.
  bool read() const {
    std::vector<JobFolder> folders;
    folders.reserve(name_.shards);
    for (uint32_t shard = 0; shard < name_.shards; ++shard) folders.push_back(folder(shard));
    const StoredCheckpoint stored = StoredJob(folders).checkpoints.at(0);
    const bool restores = restore();
    if (!find_faults(stored).empty()) return false;
    const CheckpointReader reader(stored);
    copy_checkpoint(reader, digest_of(reader), std::array{folder(2), folder(3)});
    return restores;
  }

 private:
  JobFolder folder(uint32_t shard) const { return {server_dir("/", shard), "job", disk_.env()}; }
  fs::path path() const { return folder(0).part_path(name_, 0); }

  bool restore() const try {
    const auto part = std::make_shared<const PartReader>(folder(0), name_, 0);
    const bool imported = part->header().imported;
    const auto spec =
        std::make_shared<JobSpec>(imported ? importing_job() : stored_job(name_.shards));
    const ShardLayout share{spec, std::make_shared<Placement>(*spec)};
    const TableSet::Options rows{UINT32_MAX, "/dev/null/scratch"};
    CheckpointLoader loader(share, imported ? nullptr : std::make_shared<RowEngine>(share, rows));
    loader.open(part);
    loader.read(UINT64_MAX);
    loader.finish();
    return true;
  } catch (const DataError&) {
    return false;
  } catch (const MismatchError&) {
    return false;
  }

  CheckpointName name_;
  sim::Disk disk_{false};
};

bool read_checkpoint(FileKind kind, std::string_view file) {
  const Shelf shelf(kind == FileKind::kRecordsOfTwo ? 2 : 1);
  if (kind == FileKind::kRecordsOfTwo) shelf.write_sound_part(1);
  kind == FileKind::kPart ? shelf.set_bytes(file) : shelf.set_records(file);
  return shelf.read();
}

Shelf& with_part(Shelf&& shelf, bool imported = false) {
  shelf.write_sound_part(0, imported);
  return shelf;
}

// ---- Files that are read from the real file system ----

/// Its name suits a data folder, and the other readers take any.
const fs::path& scratch_file() {
  static const struct Scratch {
    Scratch() { create_directory(folder); }
    ~Scratch() { remove_all(folder); }
    fs::path folder = fs::temp_directory_path() / ("shardstep-fuzz-" + std::to_string(random_id()));
    fs::path file = folder / "server.json";
  } scratch;
  return scratch.file;
}

// A file that is cut to nothing and written again is flushed to the disk, and a new one is not.
const fs::path& as_file(std::string_view bytes) {
  remove(scratch_file());
  std::ofstream(scratch_file(), std::ios::binary) << bytes;
  return scratch_file();
}

std::string scratch_contents() {
  std::ifstream file(scratch_file(), std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

std::string with_length(std::string_view table) {
  const uint64_t length = std::min(table.find('\0'), table.size());
  return std::string(reinterpret_cast<const char*>(&length), sizeof length)
      .append(table.substr(0, length))
      .append(table.substr(std::min(length + 1, table.size())));
}

void read_tensors(std::string_view file) {
  size_t bytes = 0;
  for (const auto& [name, tensor] : read_safetensors(as_file(file))) {
    require(tensor.data.size() == element_count(tensor.shape) * dtype_size(tensor.dtype),
            "a tensor's data does not fit its shape");
    // A mapping has no guard that ASan would see.
    require(file.find({tensor.data.at<char>(), tensor.data.size()}) != std::string_view::npos,
            "a tensor's data is not from its file");
    bytes += tensor.data.size();
  }
  require(bytes < file.size(), "tensors overlap");
}

// ---- The target ----

bool run_files(std::string_view input) try {
  if (input.empty()) return false;
  const auto kind =
      static_cast<FileKind>(static_cast<uint8_t>(input[0]) % static_cast<int>(FileKind::kCount));
  const std::string_view file = input.substr(1);
  if (kind <= FileKind::kPart) return read_checkpoint(kind, file);
  if (kind == FileKind::kSafetensorsTable) read_tensors(with_length(file));
  if (kind == FileKind::kSafetensors) read_tensors(file);
  if (kind == FileKind::kServerJson) DataDir(as_file(file).parent_path()).server_id();
  if (kind == FileKind::kIdx) {
    const trainer::IdxFile idx = trainer::read_idx(as_file(file));
    require(idx.values.size() == element_count(idx.shape), "an IDX file does not fit its shape");
  }
  return true;
} catch (const DataError&) {
  return false;
}

std::string input_of(FileKind kind, std::string_view file) {
  return static_cast<char>(kind) + std::string(file);
}

std::vector<std::string> files_seeds() {
  const std::string table =
      std::string(R"({"__metadata__":{"format":"pt"},)"
                  R"("a":{"dtype":"F32","shape":[2,1],"data_offsets":[0,8]},)"
                  R"("b":{"dtype":"BF16","shape":[],"data_offsets":[8,10]}})") +
      '\0' + "0123456789";
  const std::string idx("\0\0\x08\x02\0\0\0\x02\0\0\0\x03pixels", 18);
  gzFile packed = gzopen(scratch_file().c_str(), "wb");
  gzwrite(packed, idx.data(), idx.size());
  gzclose(packed);
  return {records_of_a_job(),
          records_of_an_import(),
          input_of(FileKind::kRecordsOfTwo, with_part(Shelf(2)).records()),
          input_of(FileKind::kPart, with_part(Shelf(1)).bytes()),
          input_of(FileKind::kSafetensorsTable, table),
          input_of(FileKind::kSafetensors, with_length(table)),
          input_of(FileKind::kServerJson, R"({"format": 1, "server_id": "0123456789abcdef"})"),
          input_of(FileKind::kIdx, idx),
          input_of(FileKind::kIdx, scratch_contents())};
}

/// Half of the time it replaces a JSON value, which few changes of bytes would leave valid.
void mutate_file(std::string& input, Random& random) {
  constexpr std::array kValues = {"0",
                                  "1",
                                  "2",
                                  "3",
                                  "7",
                                  "-1",
                                  "4096",
                                  "65537",
                                  "4294967296",
                                  "1099511627776",
                                  "18446744073709551615",
                                  "9223372036854775808",
                                  "1e300",
                                  "0.5",
                                  "true",
                                  "false",
                                  "null",
                                  "[]",
                                  "[0]",
                                  "[2]",
                                  "[3,2]",
                                  "[1099511627776]",
                                  "[1099511627776,0]",
                                  "[4294967296,4294967296]",
                                  "[1,1,1,1,1]",
                                  "{}",
                                  "[{}]",
                                  R"("")",
                                  R"("nan")",
                                  R"("tied")",
                                  R"("Table")",
                                  R"("Sparse")",
                                  R"("Local")",
                                  R"("Frozen")",
                                  R"("Buffer")",
                                  R"("Float64")",
                                  R"("Int8")",
                                  R"("Complex128")",
                                  R"("SparseAdam")",
                                  R"("RMSprop")",
                                  R"("Sync")",
                                  R"("F64")"};
  const size_t colon = input.find("\":", random() % (input.size() + 1));
  if (colon == std::string::npos || random() % 2 == 0) return mutate_bytes(input, random);
  const size_t begin = colon + 2;
  size_t end = begin;
  for (int depth = 0; end < input.size(); ++end) {
    if (input[end] == '[' || input[end] == '{') ++depth;
    if (input[end] == ']' || input[end] == '}') --depth;
    if (depth < 0 || (depth == 0 && input[end] == ',')) break;
  }
  input.replace(begin, end - begin, kValues[random() % kValues.size()]);
}

}  // namespace

std::string records_of_a_job() {
  return input_of(FileKind::kRecords, with_part(Shelf(1)).records());
}

std::string records_of_an_import() {
  return input_of(FileKind::kRecords, with_part(Shelf(1), true).records());
}

const Target kFiles = {"files", run_files, files_seeds, mutate_file};

}  // namespace shardstep::fuzz
