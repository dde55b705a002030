#include "storage/checkpoint/spread.h"

#include <algorithm>
#include <deque>

#include "common/os/posix.h"

namespace shardstep {
namespace {

/// Each takes a file descriptor and a few MiB. More shards take more passes over the contents.
constexpr uint32_t kWritersAtOnce = 32;

/// Gives `writers`, which are those of the shards from `first` on, their share.
void deal(const CheckpointSource& contents, uint32_t shards, uint32_t first,
          std::deque<PartWriter>& writers) {
  const auto add = [&](size_t shard, const auto& piece) {
    if (shard >= first && shard - first < writers.size()) writers[shard - first].add(piece);
  };
  std::vector<uint64_t> load(shards);
  contents(
      [&](const Run& run) {
        const auto lightest = std::min_element(load.begin(), load.end());
        *lightest += run.data.size();
        add(lightest - load.begin(), run);
      },
      [&](const RowSpan& rows) {
        for (size_t i = 0; i < rows.ids.size(); ++i) {
          const size_t width = rows.values.size() / rows.ids.size();
          add(shard_of_row(rows.ids[i], shards),
              RowSpan{rows.tensor, rows.ids.subspan(i, 1), rows.values.subspan(i * width, width)});
        }
      });
}

}  // namespace

StoredCheckpoint spread(PartHeader header, const CheckpointSource& contents,
                        std::span<const JobFolder> folders) {
  const auto shards = static_cast<uint32_t>(folders.size());
  header.name.shards = shards;
  header.checkpoint_id = random_id();
  std::vector<NamedState> states = std::exchange(header.progress.states, {});

  StoredCheckpoint stored{header.name};
  for (uint32_t first = 0; first < shards; first += kWritersAtOnce) {
    std::deque<PartWriter> writers;
    for (uint32_t shard = first; shard < std::min(shards, first + kWritersAtOnce); ++shard) {
      PartHeader own = header;
      own.shard = shard;
      own.progress.states = std::exchange(states, {});
      writers.emplace_back(folders[shard], std::move(own));
    }
    deal(contents, shards, first, writers);
    for (uint32_t i = 0; i < writers.size(); ++i) {
      stored.parts.push_back({folders[first + i], first + i, writers[i].finish()});
    }
  }
  return stored;
}

}  // namespace shardstep
