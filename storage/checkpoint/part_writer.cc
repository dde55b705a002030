#include <algorithm>

#include <fmt/format.h>
#include <rocksdb/sst_file_writer.h>

#include "common/base/text.h"
#include "storage/checkpoint/env_files.h"
#include "storage/checkpoint/part.h"
#include "storage/checkpoint/part_format.h"
#include "storage/checkpoint/part_header.h"

namespace shardstep {
namespace {

/// Readers merge the rows of all parts, and hold a batch of each.
constexpr size_t kRowBatchBytes = kValueBytes / 4;

template <typename T>
std::string_view bytes_of(std::span<const T> values) {
  return {static_cast<const char*>(static_cast<const void*>(values.data())), values.size_bytes()};
}

}  // namespace

struct PartWriter::State {
  State(const JobFolder& folder, PartHeader part_header)
      : env(folder.env()),
        header(std::move(part_header)),
        path(folder.part_path(header.name, header.shard)),
        partial(folder.partial_path(header.name, header.shard)) {}

  ~State() {
    file.reset();
    if (!finished) env.DeleteFile(partial).PermitUncheckedError();
  }

  /// The caller has broken the contract. Such a part could not be read back.
  [[noreturn]] void refuse(uint32_t tensor, std::string_view why) const {
    throw DataError(
        fmt::format("cannot write {}: tensor {} {}.", quote(path.string()), tensor, why));
  }

  uint64_t put(const Place& place, std::string_view value) {
    const Key key(place, value, salt);
    require_ok(file->Put(key.bytes(), value), "write", path);
    return key.checksum();
  }

  bool is_current(uint32_t tensor, int array) const {
    return !sections.empty() && sections.back().tensor == tensor && sections.back().array == array;
  }

  Section& section(uint32_t tensor, int array) {
    if (!is_current(tensor, array)) sections.push_back({tensor, array});
    return sections.back();
  }

  void flush_rows() {
    if (row_ids.empty()) return;
    Place place = start_of(sections.back().tensor, kRows);
    place.first = row_position(row_ids.front());
    put(place, row_values.append(bytes_of<int64_t>(row_ids)));
    ++sections.back().values;
    row_ids.clear();
    row_values.clear();
  }

  rocksdb::Env& env;
  PartHeader header;
  std::filesystem::path path;
  std::filesystem::path partial;
  std::unique_ptr<rocksdb::SstFileWriter> file;
  uint64_t salt = 0;
  std::vector<Section> sections;
  /// In the last section.
  uint64_t next_element = 0;
  int64_t last_id = 0;
  /// Rows of the last section that are yet to be written.
  std::vector<int64_t> row_ids;
  std::string row_values;
  bool finished = false;
};

PartWriter::PartWriter(const JobFolder& folder, PartHeader header)
    : state_(std::make_unique<State>(folder, std::move(header))) {
  State& s = *state_;
  make_durable_folder(s.env, folder.path());
  const rocksdb::Options options = table_options(s.env);
  s.file = std::make_unique<rocksdb::SstFileWriter>(rocksdb::EnvOptions(options), options, nullptr,
                                                    /*invalidate_page_cache=*/false);
  require_ok(s.file->Open(s.partial), "write", s.path);
  s.salt = s.put({Record::kHeader}, encode_header(s.header));

  uint32_t index = 0;
  for (const NamedState& state : std::exchange(s.header.progress.states, {})) {
    for (size_t first = 0; first < state.value.size(); first += kValueBytes) {
      s.put({Record::kState, index, 0, first},
            std::string_view(state.value).substr(first, kValueBytes));
    }
    ++index;
  }
}

PartWriter::~PartWriter() = default;

void PartWriter::add(const Run& run) {
  State& s = *state_;
  if (run.data.empty()) return;
  if (!run_fits(s.header.spec, run.tensor, run.array, run.first, run.data.size())) {
    s.refuse(run.tensor, fmt::format("has no run of {} bytes at element {} of array {}",
                                     run.data.size(), run.first, run.array));
  }
  if ((!s.sections.empty() && s.sections.back().array == kRows) ||
      (s.is_current(run.tensor, run.array) && run.first < s.next_element)) {
    s.refuse(run.tensor, "has a run out of order");
  }
  const size_t size = dtype_size(wire_dtype(s.header.spec.tensors[run.tensor]));
  const std::string_view data(run.data.at<char>(), run.data.size());
  Section& section = s.section(run.tensor, run.array);
  Place place = start_of(run.tensor, run.array);
  for (size_t offset = 0; offset < data.size(); offset += kValueBytes) {
    place.first = run.first + offset / size;
    s.put(place, data.substr(offset, kValueBytes));
    ++section.values;
  }
  section.items += data.size() / size;
  s.next_element = run.first + data.size() / size;
}

void PartWriter::add(const RowSpan& rows) {
  State& s = *state_;
  if (rows.ids.empty()) return;
  const std::vector<TensorSpec>& tensors = s.header.spec.tensors;
  if (rows.tensor >= tensors.size() || !has_rows(tensors[rows.tensor]) ||
      rows.values.size() != rows.ids.size() * row_width(tensors[rows.tensor])) {
    s.refuse(rows.tensor, "has no rows of that width");
  }
  const TensorSpec& tensor = tensors[rows.tensor];
  const size_t width = row_width(tensor);
  const size_t per_batch =
      std::max<size_t>(1, kRowBatchBytes / (sizeof(int64_t) + width * sizeof(float)));
  if (!s.is_current(rows.tensor, kRows)) s.flush_rows();
  Section& section = s.section(rows.tensor, kRows);
  for (size_t i = 0; i < rows.ids.size(); ++i) {
    const int64_t id = rows.ids[i];
    if (section.items > 0 && id <= s.last_id) s.refuse(rows.tensor, "has rows out of order");
    if (shard_of_row(id, s.header.name.shards) != s.header.shard ||
        (tensor.kind == TensorKind::Sparse && (id < 0 || id >= tensor.shape.front()))) {
      s.refuse(rows.tensor, fmt::format("has no row {} on this shard", id));
    }
    s.row_ids.push_back(s.last_id = id);
    s.row_values.append(bytes_of(rows.values.subspan(i * width, width)));
    ++section.items;
    if (s.row_ids.size() == per_batch) s.flush_rows();
  }
}

uint64_t PartWriter::finish() {
  State& s = *state_;
  s.flush_rows();
  s.put({Record::kContents}, bytes_of<Section>(s.sections));
  rocksdb::ExternalSstFileInfo info;
  require_ok(s.file->Finish(&info), "write", s.path);  // This syncs the file.
  require_ok(s.env.RenameFile(s.partial, s.path), "write", s.path);
  s.partial = s.path;  // What is left to remove if the last step fails.
  sync_folder(s.env, s.path.parent_path());
  s.finished = true;
  return info.file_size;
}

}  // namespace shardstep
