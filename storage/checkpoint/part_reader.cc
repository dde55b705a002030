#include <algorithm>
#include <cstring>
#include <tuple>

#include <fmt/format.h>
#include <rocksdb/iterator.h>
#include <rocksdb/sst_file_reader.h>

#include "common/base/text.h"
#include "storage/checkpoint/env_files.h"
#include "storage/checkpoint/part.h"
#include "storage/checkpoint/part_format.h"
#include "storage/checkpoint/part_header.h"
#include "storage/checkpoint/table_footer.h"

namespace shardstep {
namespace {

/// An open table file.
struct Table {
  Table(rocksdb::Env& env, std::filesystem::path file)
      : path(std::move(file)), reader(table_options(env)) {
    try {
      if (const auto fault = footer_fault(env, path)) fail("its index", *fault);
      check(reader.Open(path), "its index");
    } catch (const IoError&) {
      uint64_t size = 0;
      if (!env.GetFileSize(path, &size).IsPathNotFound() || is_broken_link(path)) throw;
      throw DamageError(fmt::format("{} is missing.", quote(path.string())));
    }
  }

  [[noreturn]] void fail(std::string_view where, std::string_view why) const {
    throw DamageError(fmt::format("{} is damaged in {}: {}.", quote(path.string()), where, why));
  }

  void check(const rocksdb::Status& status, std::string_view where) const {
    if (status.ok()) return;
    if (!status.IsCorruption() && !status.IsNotSupported() && !status.IsInvalidArgument()) {
      require_ok(status, fmt::format("read {} of", where), path);
    }
    const std::string text = status.ToString();
    fail(where, text.find("checksum mismatch") != std::string::npos ? "a checksum does not match"
                                                                    : printable(text));
  }

  std::filesystem::path path;
  rocksdb::SstFileReader reader;
  uint64_t salt = 0;
};

/// Walks the values whose keys differ from `start` only in `first`, and checks each.
class Cursor {
 public:
  Cursor(std::shared_ptr<Table> table, const Place& start, std::string where)
      : table_(std::move(table)), place_(start), where_(std::move(where)) {}

  /// Valid until the next call. A value that is not there is damage.
  std::string_view next() {
    if (iterator_) {
      iterator_->Next();
    } else {
      iterator_.reset(table_->reader.NewIterator({}));
      iterator_->Seek(Key(place_).place_bytes());
    }
    table_->check(iterator_->status(), where_);
    if (!iterator_->Valid() || iterator_->key().size() != Key::kBytes) fail("a value is missing");
    const std::string_view key = iterator_->key().ToStringView();
    const std::string_view value = iterator_->value().ToStringView();
    place_.first = Key::place_in(key).first;
    const Key expected(place_, value, table_->salt);
    if (!key.starts_with(expected.place_bytes())) fail("a value is missing");
    if (key != expected.bytes()) fail("a checksum does not match");
    checksum_ = expected.checksum();
    return value;
  }

  uint64_t first() const { return place_.first; }
  uint64_t checksum() const { return checksum_; }
  [[noreturn]] void fail(std::string_view why) const { table_->fail(where_, why); }

 private:
  std::shared_ptr<Table> table_;
  Place place_;
  std::string where_;
  std::unique_ptr<rocksdb::Iterator> iterator_;
  uint64_t checksum_ = 0;
};

bool comes_before(const Section& a, const Section& b) {
  return std::tuple(a.array == kRows, a.tensor, a.array) <
         std::tuple(b.array == kRows, b.tensor, b.array);
}

/// Counts a value of `items` off what is `left` of a section.
void count_off(Section& left, uint64_t items, const Cursor& cursor) {
  if (items > left.items || (left.values == 1 && items != left.items)) {
    cursor.fail("its length is not the one recorded");
  }
  --left.values;
  left.items -= items;
}

}  // namespace

struct PartReader::State {
  std::shared_ptr<Cursor> cursor(uint32_t tensor, int array) const {
    std::string where = "tensor " + quote(header.spec.tensors.at(tensor).name);
    if (array >= 0) {
      where = fmt::format("{} of {}",
                          array == kEmaArray ? "the moving average"
                                             : state_array_names(header.spec.optimizer).at(array),
                          where);
    }
    return std::make_shared<Cursor>(table, start_of(tensor, array), where);
  }

  void read_contents() {
    Cursor contents(table, {Record::kContents}, "its table of contents");
    const std::string_view value = contents.next();
    if (value.size() % sizeof(Section) != 0) contents.fail("it is malformed");
    sections.resize(value.size() / sizeof(Section));
    if (!value.empty()) std::memcpy(sections.data(), value.data(), value.size());
    for (size_t i = 0; i < sections.size(); ++i) {
      const Section& section = sections[i];
      if (section.tensor >= header.spec.tensors.size() || section.array < kRows ||
          section.array >= int{kStoredArrays} ||
          (section.array == kRows) != has_rows(header.spec.tensors[section.tensor]) ||
          (i > 0 && !comes_before(sections[i - 1], section))) {
        contents.fail("it does not fit the header");
      }
    }
  }

  std::shared_ptr<Table> table;
  PartHeader header;
  std::vector<uint64_t> state_bytes;
  std::vector<Section> sections;
};

PartReader::PartReader(const JobFolder& folder, const CheckpointName& name, uint32_t shard,
                       States states)
    : state_(std::make_shared<State>()) {
  State& s = *state_;
  const std::filesystem::path path = folder.part_path(name, shard);
  s.table = std::make_shared<Table>(folder.env(), path);
  Cursor cursor(s.table, {Record::kHeader}, "its header");
  DecodedHeader decoded = decode_header(cursor.next(), path);
  s.header = std::move(decoded.header);
  s.state_bytes = std::move(decoded.state_bytes);
  s.table->salt = cursor.checksum();
  if (!folder.belongs_to(s.header.spec.name)) {
    throw DamageError(fmt::format("{} belongs to {}, and is in the folder of another job.",
                                  quote(path.string()), job_label(s.header.spec)));
  }
  if (s.header.name != name || s.header.shard != shard) {
    throw DamageError(
        fmt::format("{} has been renamed: it was written as {}.", quote(path.string()),
                    folder.part_path(s.header.name, s.header.shard).filename().string()));
  }
  s.read_contents();
  for (size_t i = 0; states == States::kRead && i < s.state_bytes.size(); ++i) {
    s.header.progress.states[i].value = state_value(i);
  }
}

PartReader::~PartReader() = default;

const PartHeader& PartReader::header() const { return state_->header; }

const std::vector<Section>& PartReader::sections() const { return state_->sections; }

const Section* PartReader::section(uint32_t tensor, int array) const {
  const auto [begin, end] =
      std::equal_range(sections().begin(), sections().end(), Section{tensor, array}, comes_before);
  return begin == end ? nullptr : &*begin;
}

std::string PartReader::state_value(size_t index) const {
  Cursor cursor(state_->table, {Record::kState, static_cast<uint32_t>(index)},
                "the state " + quote(header().progress.states.at(index).name));
  const uint64_t bytes = state_->state_bytes[index];
  std::string value;
  value.reserve(std::min<uint64_t>(bytes, limits::kFrameBytes));
  while (value.size() < bytes) {
    const std::string_view piece = cursor.next();
    if (cursor.first() != value.size() || piece.size() > bytes - value.size()) {
      cursor.fail("its length is not the one recorded");
    }
    value += piece;
  }
  return value;
}

Stream<Run> PartReader::runs(uint32_t tensor, int array) const {
  const Section* found = section(tensor, array);
  return [state = state_, cursor = state_->cursor(tensor, array), end = uint64_t{0},
          left = found != nullptr ? *found : Section()]() mutable -> std::optional<Run> {
    if (left.values == 0) return std::nullopt;
    const JobSpec& spec = state->header.spec;
    const std::string_view value = cursor->next();
    const uint64_t first = cursor->first();
    if (first < end || !run_fits(spec, left.tensor, left.array, first, value.size())) {
      cursor->fail("a value does not fit its shape");
    }
    const uint64_t count = value.size() / dtype_size(wire_dtype(spec.tensors[left.tensor]));
    count_off(left, count, *cursor);
    end = first + count;
    return Run{left.tensor, left.array, first, Bytes::copy_of(value.data(), value.size())};
  };
}

Stream<StoredRows> PartReader::rows(uint32_t tensor) const {
  const Section* found = section(tensor, kRows);
  return [state = state_, cursor = state_->cursor(tensor, kRows), last = std::optional<int64_t>(),
          left = found != nullptr ? *found : Section()]() mutable -> std::optional<StoredRows> {
    if (left.values == 0) return std::nullopt;
    const PartHeader& header = state->header;
    const TensorSpec& described = header.spec.tensors[left.tensor];
    const std::string_view value = cursor->next();
    const size_t row_bytes = row_width(described) * sizeof(float);
    const size_t count = value.size() / (row_bytes + sizeof(int64_t));
    if (count == 0 || count * (row_bytes + sizeof(int64_t)) != value.size()) {
      cursor->fail("a value does not fit its shape");
    }
    count_off(left, count, *cursor);
    StoredRows batch{left.tensor, std::vector<int64_t>(count),
                     std::vector<float>(count * row_width(described))};
    std::memcpy(batch.values.data(), value.data(), count * row_bytes);
    std::memcpy(batch.ids.data(), value.data() + count * row_bytes, count * sizeof(int64_t));
    for (const int64_t id : batch.ids) {
      if ((last && id <= *last) || shard_of_row(id, header.name.shards) != header.shard ||
          (described.kind == TensorKind::Sparse && (id < 0 || id >= described.shape.front()))) {
        cursor->fail(fmt::format("row {} is out of place", id));
      }
      last = id;
    }
    return batch;
  };
}

void PartReader::read_all(const std::function<void(const Run&)>& on_run,
                          const std::function<void(const RowSpan&)>& on_rows) const {
  for (const Section& section : sections()) {
    if (section.array == kRows) {
      for (auto next = rows(section.tensor); const auto batch = next();) on_rows(batch->span());
    } else {
      for (auto next = runs(section.tensor, section.array); const auto run = next();) on_run(*run);
    }
  }
}

}  // namespace shardstep
