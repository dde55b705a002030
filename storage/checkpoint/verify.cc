#include "storage/checkpoint/verify.h"

#define XXH_STATIC_LINKING_ONLY
#include <xxhash.h>

#include <algorithm>

#include "storage/checkpoint/part_header.h"

namespace shardstep {
namespace {

class Hash {
 public:
  Hash() { XXH3_64bits_reset(&state_); }

  void add(const void* data, size_t size) { XXH3_64bits_update(&state_, data, size); }
  void add(const std::string& text) { add(text.data(), text.size()); }
  uint64_t value() const { return XXH3_64bits_digest(&state_); }

 private:
  XXH3_state_t state_{};
};

template <typename Piece>
void drain(const Stream<Piece>& next) {
  while (next()) continue;
}

bool means_unreadable(const DataError& error) {
  return dynamic_cast<const IoError*>(&error) != nullptr ||
         dynamic_cast<const NewerFormatError*>(&error) != nullptr;
}

void scan_part(const CheckpointName& name, const StoredCheckpoint::Part& part,
               std::vector<Fault>& found) {
  const auto attempt = [&](const std::optional<std::string>& tensor, const auto& read) {
    try {
      read();
    } catch (const DataError& error) {
      found.push_back({part.shard, tensor, error.what(), means_unreadable(error)});
    }
  };
  attempt(std::nullopt, [&] {
    const PartReader reader(part.folder, name, part.shard, PartReader::States::kSkip);
    for (size_t i = 0; i < reader.header().progress.states.size(); ++i) {
      attempt(std::nullopt, [&] { reader.state_value(i); });
    }
    for (const Section& section : reader.sections()) {
      attempt(reader.header().spec.tensors[section.tensor].name, [&] {
        section.array == kRows ? drain(reader.rows(section.tensor))
                               : drain(reader.runs(section.tensor, section.array));
      });
    }
  });
}

}  // namespace

uint64_t digest_of(const CheckpointReader& checkpoint) {
  PartHeader header = checkpoint.header();
  header.name.shards = 0;
  header.checkpoint_id = 0;
  Hash values;
  values.add(encode_header(header));
  for (size_t i = 0; i < header.progress.states.size(); ++i) values.add(checkpoint.state_value(i));
  // Ids have a hash of their own, so that it does not matter where batches end.
  Hash ids;
  checkpoint.read_all([&](const Run& run) { values.add(run.data.data(), run.data.size()); },
                      [&](const RowSpan& rows) {
                        ids.add(rows.ids.data(), rows.ids.size_bytes());
                        values.add(rows.values.data(), rows.values.size_bytes());
                      });
  return values.value() ^ mix_bits(ids.value());
}

std::vector<Fault> find_faults(const StoredCheckpoint& stored) {
  std::optional<Fault> first;
  try {
    digest_of(CheckpointReader(stored));
    if (stored.parts.size() == stored.name.shards) return {};
  } catch (const DataError& error) {
    first = Fault{.text = error.what(), .unreadable = means_unreadable(error)};
  }
  // Part by part finds every fault, also in the second copy of a shard.
  std::vector<Fault> found;
  for (const StoredCheckpoint::Part& part : stored.parts) scan_part(stored.name, part, found);
  for (Fault& fault : found) fault.is_covered = !first;
  if (!first) return found;
  const auto is_first = [&text = first->text](const Fault& fault) { return fault.text == text; };
  if (const std::vector<uint32_t> missing = stored.missing_shards(); missing.size() == 1) {
    first->shard = missing[0];
  }
  if (std::none_of(found.begin(), found.end(), is_first)) found.push_back(*first);
  return found;
}

}  // namespace shardstep
