#include "storage/checkpoint/checkpoint.h"

#include <algorithm>
#include <map>
#include <queue>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "common/base/text.h"
#include "storage/checkpoint/part_format.h"

namespace shardstep {
namespace {

void require_all_shards(const StoredCheckpoint& stored) {
  const std::vector<uint32_t> missing = stored.missing_shards();
  if (missing.empty()) return;
  const std::optional<std::string> job = stored.read_headers().job;
  throw DamageError(
      fmt::format("the checkpoint{} at step {} lacks shard{} {} of {}. It needs the data folder of "
                  "every server.",
                  job ? " of job " + quote(*job) : "", stored.name.step,
                  missing.size() > 1 ? "s" : "", fmt::join(missing, ", "), stored.name.shards));
}

/// The shards of an asynchronous job each count for themselves.
void merge_into(StateIndex& merged, const StateIndex& index) {
  for (size_t i = 0; i < std::min(merged.steps.size(), index.steps.size()); ++i) {
    merged.steps[i] = std::max(merged.steps[i], index.steps[i]);
  }
  for (size_t i = 0; i < std::min(merged.arrays.size(), index.arrays.size()); ++i) {
    merged.arrays[i] |= index.arrays[i];
  }
}

/// Merges the rows of several parts, which never share an id.
class RowMerger {
 public:
  RowMerger(std::vector<Stream<StoredRows>> streams, uint32_t tensor, size_t width)
      : tensor_(tensor), width_(width) {
    for (Stream<StoredRows>& stream : streams) {
      sources_.push_back({std::move(stream)});
      enqueue(sources_.size() - 1);
    }
  }

  std::optional<StoredRows> operator()() {
    if (queue_.empty()) return std::nullopt;
    StoredRows batch{tensor_};
    while (!queue_.empty() && batch.values.size() * sizeof(float) < kValueBytes / 4) {
      const auto [id, index] = queue_.top();
      queue_.pop();
      Source& source = sources_[index];
      const float* row = &source.batch.values[source.taken++ * width_];
      batch.ids.push_back(id);
      batch.values.insert(batch.values.end(), row, row + width_);
      enqueue(index);
    }
    return batch;
  }

 private:
  struct Source {
    Stream<StoredRows> next;
    StoredRows batch;
    size_t taken = 0;
  };
  /// A source's next id, and its number.
  using Head = std::pair<int64_t, size_t>;

  void enqueue(size_t index) {
    Source& source = sources_[index];
    if (source.taken == source.batch.ids.size()) {
      std::optional<StoredRows> batch = source.next();
      if (!batch) return;
      source.batch = std::move(*batch);
      source.taken = 0;
    }
    queue_.emplace(source.batch.ids[source.taken], index);
  }

  uint32_t tensor_;
  size_t width_;
  std::vector<Source> sources_;
  std::priority_queue<Head, std::vector<Head>, std::greater<>> queue_;
};

}  // namespace

CheckpointReader::CheckpointReader(const StoredCheckpoint& stored,
                                   const RedundantPart::Warn& warn) {
  require_all_shards(stored);
  std::filesystem::path first;
  const auto check = [&](const StoredCheckpoint::Part& part, const PartHeader& header) {
    if (first.empty()) {
      first = part.folder.part_path(stored.name, part.shard);
      header_ = header;
      header_.index.steps.resize(tensors().size());
      header_.index.arrays.resize(tensors().size());
    }
    if (header.job_id != header_.job_id || header.checkpoint_id != header_.checkpoint_id ||
        header.spec.tensors != tensors()) {
      throw DataError(fmt::format(
          "{} is from {} than {}, though both are named {}. Use the data folders of one cluster.",
          quote(part.folder.part_path(stored.name, part.shard).string()),
          header.job_id != header_.job_id ? "another job" : "another run", quote(first.string()),
          label()));
    }
    merge_into(header_.index, header.index);
  };
  std::vector<std::vector<StoredCheckpoint::Part>> by_shard(stored.name.shards);
  for (const StoredCheckpoint::Part& part : stored.parts) by_shard[part.shard].push_back(part);
  for (auto& copies : by_shard)
    parts_.push_back(std::make_unique<RedundantPart>(stored.name, std::move(copies), check, warn));
}

std::string CheckpointReader::label() const {
  return fmt::format("{} at step {}", job_label(header_.spec), header_.name.step);
}

std::vector<int> CheckpointReader::arrays(uint32_t tensor) const {
  if (has_rows(tensors().at(tensor))) return {kRows};
  if (tensors()[tensor].kind == TensorKind::Local) return {};
  std::vector<int> stored = {kWeights};
  for (int array = 0; array < int{kStoredArrays}; ++array) {
    const auto holds = [&](const auto& part) { return part->section(tensor, array) != nullptr; };
    if (has_array(header_.index.arrays[tensor], array) ||
        std::any_of(parts_.begin(), parts_.end(), holds)) {
      stored.push_back(array);
    }
  }
  return stored;
}

Run CheckpointReader::fill_gap(uint32_t tensor, int array, uint64_t first, uint64_t end) const {
  if (array == kWeights || header_.spec.mode != wire::Mode::Async ||
      wire_dtype(tensors()[tensor]) != DType::Float32) {
    throw DamageError(fmt::format("{} is damaged: no shard holds elements {} to {} of tensor {}{}.",
                                  label(), first, end - 1, quote(tensors()[tensor].name),
                                  array == kWeights ? "" : " in its optimizer state"));
  }
  // The first push had reached some chunks of the tensor, and these not yet.
  const Progress& progress = header_.progress;
  const size_t group = tensor < progress.group_of.size() ? progress.group_of[tensor] : SIZE_MAX;
  const bool preset =
      header_.spec.optimizer == OptimizerKind::Adagrad && group < progress.groups.size();
  const std::vector<float> values(
      std::min(end - first, kValueBytes / sizeof(float)),
      preset ? static_cast<float>(progress.groups[group].initial_accumulator_value) : 0.0F);
  return {tensor, array, first, Bytes::copy_of(values.data(), values.size() * sizeof(float))};
}

Stream<Run> CheckpointReader::runs(uint32_t tensor, int array) const {
  // Each part's next run and the stream that it came from, by first element.
  using Heads = std::multimap<uint64_t, std::pair<Run, Stream<Run>>>;
  const auto advance = [](Heads& heads, Stream<Run> stream) {
    if (std::optional<Run> run = stream()) {
      heads.emplace(run->first, std::pair(*run, std::move(stream)));
    }
  };
  Heads heads;
  for (const auto& part : parts_) {
    if (part->section(tensor, array) != nullptr) advance(heads, part->runs(tensor, array));
  }
  return [this, tensor, array, advance, heads = std::move(heads),
          position = uint64_t{0}]() mutable -> std::optional<Run> {
    const TensorSpec& spec = tensors()[tensor];
    const uint64_t next = heads.empty() ? element_count(spec) : heads.begin()->first;
    if (next < position) {
      throw DamageError(fmt::format("{} is damaged: two shards hold element {} of tensor {}.",
                                    label(), next, quote(spec.name)));
    }
    Run run;
    if (next > position) {
      run = fill_gap(tensor, array, position, next);
    } else if (heads.empty()) {
      return std::nullopt;
    } else {
      auto head = heads.extract(heads.begin());
      run = std::move(head.mapped().first);
      advance(heads, std::move(head.mapped().second));
    }
    position += run.data.size() / dtype_size(wire_dtype(spec));
    return run;
  };
}

uint64_t CheckpointReader::row_count(uint32_t tensor) const {
  uint64_t count = 0;
  for (const auto& part : parts_) {
    if (const Section* section = part->section(tensor, kRows)) count += section->items;
  }
  return count;
}

Stream<StoredRows> CheckpointReader::rows(uint32_t tensor) const {
  const TensorSpec& spec = tensors().at(tensor);
  if (spec.kind == TensorKind::Sparse &&
      row_count(tensor) != static_cast<uint64_t>(spec.shape.front())) {
    throw DamageError(fmt::format("{} is damaged: it holds {} of the {} rows of tensor {}.",
                                  label(), row_count(tensor), spec.shape.front(),
                                  quote(spec.name)));
  }
  std::vector<Stream<StoredRows>> streams;
  streams.reserve(parts_.size());
  for (const auto& part : parts_) streams.push_back(part->rows(tensor));
  return RowMerger(std::move(streams), tensor, row_width(spec));
}

void CheckpointReader::read_all(const std::function<void(const Run&)>& on_run,
                                const std::function<void(const RowSpan&)>& on_rows) const {
  for (uint32_t tensor = 0; tensor < tensors().size(); ++tensor) {
    if (has_rows(tensors()[tensor])) continue;
    for (const int array : arrays(tensor)) {
      for (auto next = runs(tensor, array); const auto run = next();) on_run(*run);
    }
  }
  for (uint32_t tensor = 0; tensor < tensors().size(); ++tensor) {
    if (!has_rows(tensors()[tensor])) continue;
    for (auto next = rows(tensor); const auto batch = next();) on_rows(batch->span());
  }
}

}  // namespace shardstep
