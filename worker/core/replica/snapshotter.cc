#include "worker/core/replica/snapshotter.h"

#include <algorithm>

#include <fmt/format.h>

#include "common/base/text.h"

namespace shardstep {
namespace {

using Integers = JobCollectives::Integers;

/// Loses every maximum.
constexpr int64_t kSilent = INT64_MIN;

template <typename Sequence>
int64_t hash_of_bytes(const Sequence& items) {
  const auto bytes = std::as_bytes(std::span(items));
  return static_cast<int64_t>(hash_all({.data = const_cast<std::byte*>(bytes.data()),
                                        .dtype = DType::UInt8,
                                        .elements = bytes.size()}));
}

bool is_parameter(const TensorSpec& tensor) {
  return tensor.kind == TensorKind::Parameter || tensor.kind == TensorKind::Frozen;
}

}  // namespace

int64_t Snapshotter::hash_of(const TensorView& tensor) const {
  if (tensor.elements == 0) return 0;
  return static_cast<int64_t>(
      hash_all(tensor.device == worker_.device ? worker_.packer->whole_on_host(tensor) : tensor));
}

void Snapshotter::note_stored_weights() {
  const std::vector<TensorView> values = worker_.values();
  for (size_t i = 0; i < values.size(); ++i)
    stored_[i] = is_parameter(worker_.spec.tensors[i]) ? hash_of(values[i]) : 0;
}

Snapshotter::Contents Snapshotter::capture(bool with_buffers) {
  Contents contents{worker_.values(), worker_.model.optimizer_state()};
  for (size_t i = 0; i < contents.values.size(); ++i) {
    const TensorSpec& tensor = worker_.spec.tensors[i];
    const bool counts = tensor.kind == TensorKind::Buffer ? with_buffers : is_parameter(tensor);
    contents.hashes.push_back(counts ? hash_of(contents.values[i]) : 0);
  }
  Integers of_state;
  for (const auto& [spec, values] : contents.state) {
    validate_state({&spec, 1});
    of_state.insert(of_state.end(),
                    {hash_of_bytes(spec.name), hash_of_bytes(spec.shape), hash_of(values)});
  }
  contents.hashes.push_back(hash_of_bytes(of_state));
  return contents;
}

// ---- Comparing the ranks ----

std::optional<std::string> Snapshotter::find_drift(const std::string& what, const Integers& hashes,
                                                   bool is_current) {
  Integers bounds;  // The maximum of a complement gives the minimum.
  for (const int64_t hash : hashes)
    bounds.insert(bounds.end(), {is_current ? hash : kSilent, is_current ? -1 - hash : kSilent});
  bounds = collectives_.all_reduce(what, Combiner::Max, bounds);
  size_t i = 0;
  while (i < hashes.size() && bounds[2 * i] == -1 - bounds[2 * i + 1]) ++i;
  if (i == hashes.size()) return std::nullopt;

  Integers by_rank(worker_.spec.world_size, kSilent);
  if (is_current) by_rank[worker_.settings.rank] = hashes[i];
  by_rank = collectives_.all_reduce(what, Combiner::Max, by_rank);
  const auto first =
      std::find_if(by_rank.begin(), by_rank.end(), [](auto h) { return h != kSilent; });
  const auto other = std::find_if(first, by_rank.end(),
                                  [&](auto hash) { return hash != kSilent && hash != *first; });
  const auto& tensors = worker_.spec.tensors;
  return fmt::format("{}: at step {}, the ranks have drifted apart: {} differs on ranks {} and {}.",
                     job_label(worker_.spec), worker_.steps.load(),
                     i < tensors.size() ? quote(tensors[i].name) : "the optimizer's state",
                     first - by_rank.begin(), other - by_rank.begin());
}

void Snapshotter::check_replicas(const std::string& what, const std::vector<bool>& compared) {
  if (worker_.spec.world_size == 1) return;
  const std::vector<TensorView> values = worker_.values();
  Integers hashes(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    if (compared[i]) hashes[i] = hash_of(values[i]);
  }
  if (const auto drift = find_drift(what, hashes, true)) {
    throw MismatchError(
        *drift +
        " Every rank must make the same edits to weights and gradients, with the same random "
        "numbers. To make rank 0's weights everybody's, call optimizer.job.push_weights().");
  }
}

// ---- Uploading ----

void Snapshotter::take_together(const std::string& what, bool is_current, bool with_buffers) {
  const Contents contents = capture(false);
  const auto drift = find_drift(what, contents.hashes, is_current);

  const size_t ranks = worker_.spec.world_size;
  Integers flags(ranks + stored_.size());  // Who is current, and then what has changed.
  flags[worker_.settings.rank] = is_current ? 1 : 0;
  for (size_t i = 0; i < stored_.size(); ++i) {
    flags[ranks + i] = is_current && contents.hashes[i] != stored_[i] ? 1 : 0;
    stored_[i] = contents.hashes[i];
  }
  flags = collectives_.all_reduce(what, Combiner::Max, flags);
  worker_.owes_snapshot = false;

  const auto current_below = [&](size_t rank) {
    return static_cast<size_t>(std::ranges::count(std::span(flags).first(rank), 1));
  };
  const Share share{current_below(worker_.settings.rank), drift ? 1 : current_below(ranks)};
  if (!is_current || share.index >= share.count) return;
  if (drift && !std::exchange(has_warned_, true))
    say(fmt::format("warning: {} Checkpoints get rank {}'s.", *drift, worker_.settings.rank));
  std::vector<bool> wanted(stored_.size());
  for (size_t i = 0; i < wanted.size(); ++i) {
    const bool is_buffer = worker_.spec.tensors[i].kind == TensorKind::Buffer;
    wanted[i] = is_buffer ? with_buffers && share.index == 0 : flags[ranks + i] != 0;
  }
  upload(contents, wanted, share, 0);
}

void Snapshotter::checkpoint() {
  const Contents contents = capture(true);
  const uint64_t digest = static_cast<uint64_t>(hash_of_bytes(contents.hashes)) | 1U;
  if (worker_.session().checkpoint(digest)) return;
  upload(contents, std::vector<bool>(stored_.size(), true), {}, digest);
  std::copy_n(contents.hashes.begin(), stored_.size(), stored_.begin());
  worker_.session().checkpoint();
}

void Snapshotter::upload(const Contents& contents, const std::vector<bool>& wanted, Share share,
                         uint64_t digest) {
  Session& session = worker_.session();
  msg::Snapshot snapshot;
  snapshot.report = std::make_unique<msg::Report>(worker_.script.full_report(worker_.groups()));
  snapshot.shares = static_cast<uint32_t>(share.count);
  snapshot.digest = digest;
  for (const StateTensor& tensor : contents.state) snapshot.state.push_back(tensor.spec);

  const std::vector<Chunk>& chunks = worker_.placement->chunks();
  for (uint32_t id = 0; id < chunks.size(); ++id) {
    const Chunk& chunk = chunks[id];
    const auto is_wanted = [&](const Segment& segment) { return wanted[segment.tensor]; };
    if ((!chunk.is_buffer && chunk.index_in_shard % share.count != share.index) ||
        std::none_of(chunk.segments.begin(), chunk.segments.end(), is_wanted)) {
      continue;
    }
    worker_.packer->pack(id, 0, contents.values, [&session](OutgoingChunk out) {
      session.post([out = std::move(out)](Client& client, Time) {
        client.upload(msg::SnapshotChunk{.chunk = out.chunk}, out.payload);
      });
    });
  }
  worker_.packer->flush();
  upload_state(contents.state, share);
  session.call([](Client& client, Time now) { client.flush(now); });
  session.call([snapshot = std::move(snapshot)](Client& client, Time now) mutable {
    client.finish_snapshot(std::move(snapshot), now);
  });
}

void Snapshotter::upload_state(std::span<const StateTensor> state, Share share) {
  const size_t shards = worker_.spec.addresses.size();
  uint64_t position = 0;  // In bytes. Each stripe of it goes to the next shard, and then rank.
  for (uint32_t tensor = 0; tensor < state.size(); ++tensor) {
    const TensorView& values = state[tensor].values;
    const size_t width = dtype_size(values.dtype);
    const uint64_t per_run =
        std::max<uint64_t>(worker_.spec.chunk_bytes / width / kBlockElements, 1) * kBlockElements;
    for (uint64_t first = 0; first < values.elements; first += per_run) {
      const uint64_t count = std::min(per_run, values.elements - first);
      const uint64_t stripe = position / worker_.spec.chunk_bytes;
      position += count * width;
      if (stripe / shards % share.count != share.index) continue;
      const bool is_flat =
          values.contiguous() && (values.device != worker_.device || worker_.packer->is_host());
      const TensorView flat = is_flat ? values : worker_.packer->copy_to_host(values, first, count);
      const Bytes run(flat.owner,
                      static_cast<std::byte*>(flat.data) + (is_flat ? first * width : 0),
                      count * width);
      worker_.session().post([=](Client& client, Time) {
        client.upload(stripe, msg::StateRun{.tensor = tensor, .first = first}, run);
      });
    }
  }
}

// ---- Restoring ----

void Snapshotter::restore_state() {
  const std::vector<TensorSpec> tensors = worker_.session().fetch(0, {}).state;
  validate_state(tensors);
  std::vector<std::map<uint64_t, Bytes>> runs(tensors.size());
  for (IncomingStateRun& run : worker_.session().take_state_runs()) {
    expect(run.place.tensor < runs.size(), "optimizer state does not fit its description");
    runs[run.place.tensor][run.place.first] = std::move(run.payload);
  }
  for (size_t i = 0; i < tensors.size(); ++i) {
    const size_t width = dtype_size(tensors[i].dtype);
    uint64_t next = 0;
    for (const auto& [first, values] : runs[i])
      next =
          first == next && values.size() % width == 0 ? next + values.size() / width : UINT64_MAX;
    if (next == element_count(tensors[i])) continue;
    throw DataError(fmt::format("{}: the servers' copy of {} is not whole.",
                                job_label(worker_.spec), quote(tensors[i].name)));
  }
  worker_.model.load_optimizer_state(tensors, [&](size_t i, const TensorView& target) {
    for (const auto& [first, values] : std::exchange(runs[i], {}))
      write_elements(target, first, values.size() / dtype_size(target.dtype), target.dtype,
                     values.data());
  });
}

}  // namespace shardstep
