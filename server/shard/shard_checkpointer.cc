#include "server/shard/shard_checkpointer.h"

#include <algorithm>

#include <fmt/format.h>

#include "common/base/text.h"
#include "server/protocol/checkpoint_ref.h"

namespace shardstep {
namespace {

void append_tensors(const std::vector<TensorSpec>& more, PartHeader& header) {
  std::vector<TensorSpec>& tensors = header.spec.tensors;
  tensors.insert(tensors.end(), more.begin(), more.end());
  header.index.steps.resize(tensors.size());
  header.index.arrays.resize(tensors.size());
}

void write_chunks(PartWriter& writer, const ShardLayout& layout, const ShardContents& contents,
                  const StateIndex& index) {
  const auto& tensors = layout.spec->tensors;
  for (uint32_t tensor = 0; tensor < tensors.size(); ++tensor) {
    const size_t width = dtype_size(wire_dtype(tensors[tensor]));
    for (int array = kWeights; array < static_cast<int>(kStoredArrays); ++array) {
      if (array != kWeights && !has_array(index.arrays[tensor], array)) continue;
      for (const uint32_t id : layout.placement->of_tensor(tensor)) {
        const Chunk& chunk = layout.placement->chunks()[id];
        if (chunk.shard != layout.shard) continue;
        const ChunkValues& values = contents.values[chunk.index_in_shard];
        const Bytes& block = array == kWeights ? values.weights : values.state.at(array);
        expect(!block.empty(), "values that were never set are to be saved");
        const Segment& segment = segment_of(chunk, tensor);
        writer.add(
            {tensor, array, segment.first, block.slice(segment.offset, segment.count * width)});
      }
    }
  }
}

}  // namespace

msg::Surveyed survey_of(const JobFolder& folder) {
  const JobFolder::Listing listing = folder.list();
  msg::Surveyed survey;
  survey.windowed = true;
  for (const CheckpointName& mark : listing.marks) survey.marks.push_back(ref_of(mark));
  for (const JobFolder::Part& part : listing.parts) {
    msg::StoredPart& stored = survey.parts.emplace_back();
    stored.name = new_ref(part.name);
    stored.shard = part.shard;
    if (survey.job_id != 0 || !std::binary_search(listing.marks.begin(), listing.marks.end(),
                                                  part.name, std::greater<>()))
      continue;
    try {
      survey.job_id =
          PartReader(folder, part.name, part.shard, PartReader::States::kSkip).header().job_id;
    } catch (const IoError&) {
      throw;
    } catch (const DataError&) {
      // Loading reports it, if it comes to that part.
    }
  }
  return survey;
}

void mark_and_prune(const JobFolder& folder, const msg::Mark& request,
                    std::optional<uint32_t> copy) {
  if (request.name) folder.mark(name_of(request.name));
  if (request.newest == 0) return;
  std::vector<CheckpointName> keep;
  keep.reserve(request.keep.size());
  for (const auto& ref : request.keep) keep.push_back(name_of(ref));
  const JobFolder::Listing listing = copy ? folder.list() : JobFolder::Listing();
  for (const JobFolder::Part& part : listing.parts) {
    if (part.shard == copy && std::ranges::count(keep, part.name) > 0 &&
        std::ranges::count(listing.marks, part.name) == 0) {
      folder.mark(part.name);
    }
  }
  folder.prune(keep, request.newest);
}

ShardCheckpointer::ShardCheckpointer(const RunContext& out, ShardLayout layout, Peer coordinator)
    : out_(out), layout_(std::move(layout)), coordinator_(coordinator) {}

void ShardCheckpointer::io_task(std::function<void(const JobFolder&)> work,
                                std::function<void(const IoTask::Outcome&)> then) const {
  const JobFolder folder = out_.server().folder_of(out_.spec().name);
  out_.io_task(
      checkpoint_lane(out_.spec().name), [folder, work = std::move(work)] { work(folder); },
      std::move(then));
}

// ---- Restoring ----

void ShardCheckpointer::restoring(std::function<void(const JobFolder&)> work,
                                  std::function<void()> then) const {
  const auto damaged = std::make_shared<bool>(false);
  auto classify = [damaged, work = std::move(work)](const JobFolder& folder) {
    try {
      work(folder);
    } catch (const DamageError&) {
      *damaged = true;
      throw;
    } catch (const NewerFormatError& error) {
      throw MismatchError(error.what());
    } catch (const IoError& error) {
      throw UnavailableError(
          fmt::format("{} No checkpoint has been changed: put that right, and run the job again.",
                      error.what()));
    }
  };
  io_task(std::move(classify), [this, damaged,
                                then = std::move(then)](const IoTask::Outcome& failure) {
    if (!failure) return then();
    if (*damaged) {
      if (is_replicated(out_.spec()))
        out_.server().damaged_parts[out_.spec().name].emplace(loading_, layout_.shard);
      msg::Loaded answer;
      answer.damage = failure->what();
      return out_.send(coordinator_, std::move(answer));
    }
    const std::string text = fmt::format("server {} cannot restore it: {}",
                                         out_.address_of(layout_.shard), failure->what());
    out_.send(coordinator_, msg::Abort{.code = failure->exit_code(), .text = out_.labelled(text)});
  });
}

void ShardCheckpointer::survey() const {
  const auto answer = std::make_shared<msg::Surveyed>();
  restoring([answer](const JobFolder& folder) { *answer = survey_of(folder); },
            [this, answer] { out_.send(coordinator_, std::move(*answer)); });
}

void ShardCheckpointer::load(const msg::Load& request, std::shared_ptr<RowEngine> rows) {
  loader_ = std::make_shared<CheckpointLoader>(layout_, std::move(rows));
  moved_here_.clear();
  loading_ = name_of(request.name);
  read(request.window, [loader = loader_, name = loading_, shard = layout_.shard](
                           const JobFolder& folder, msg::Loaded& answer) {
    const auto part = std::make_shared<const PartReader>(folder, name, shard);
    loader->open(part);
    const PartHeader& header = part->header();
    answer.job_id = header.job_id;
    answer.checkpoint_id = header.checkpoint_id;
    answer.runs = header.epoch;
    answer.imported = header.imported;
    if (shard != 0) return;
    answer.progress = std::make_unique<Progress>(header.progress);
    answer.index = std::make_unique<StateIndex>(loader->index());
  });
}

void ShardCheckpointer::load_more(const msg::Load& request) {
  expect(loader_ != nullptr, "a load is to go on that has not begun");
  read(request.window, [add_moves = take_moves()](const JobFolder&, msg::Loaded&) { add_moves(); });
}

void ShardCheckpointer::read(uint64_t window,
                             std::function<void(const JobFolder&, msg::Loaded&)> prepare) const {
  const auto answer = std::make_shared<msg::Loaded>();
  const auto moves = std::make_shared<CheckpointLoader::Moves>();
  auto work = [answer, moves, window, loader = loader_,
               prepare = std::move(prepare)](const JobFolder& folder) {
    prepare(folder, *answer);
    *moves = loader->read(window == 0 ? UINT64_MAX : window);
    answer->more = loader->has_more();
  };
  restoring(std::move(work), [this, answer, moves] {
    for (auto& [move, values] : *moves) out_.send(coordinator_, move, std::move(values));
    out_.send(coordinator_, std::move(*answer));
  });
}

void ShardCheckpointer::add(const msg::Move& move, Bytes values) {
  expect(loader_ != nullptr, "values were moved out of turn");
  moved_here_.emplace_back(move, std::move(values));
}

std::function<void()> ShardCheckpointer::take_moves() {
  return [loader = loader_, moves = std::exchange(moved_here_, {})] {
    for (const auto& [move, values] : moves) loader->add(move, values);
  };
}

void ShardCheckpointer::seal(std::function<void(LoadedShard)> install) {
  expect(loader_ != nullptr, "nothing was loaded that could be sealed");
  const auto restored = std::make_shared<LoadedShard>();
  auto finish = [restored, loader = loader_, add_moves = take_moves()](const JobFolder&) {
    add_moves();
    *restored = loader->finish();
  };
  loader_.reset();
  restoring(std::move(finish), [this, restored, install = std::move(install)] {
    install(std::move(*restored));
    out_.send(coordinator_, msg::Loaded());
  });
}

// ---- Saving ----

void ShardCheckpointer::save(const msg::Save& request, ShardContents contents,
                             std::shared_ptr<RowSnapshot> rows, Then then,
                             std::function<void(const Error&)> give_up) const {
  expect(request.progress != nullptr, "a checkpoint is to have no progress");
  PartHeader header{.name = name_of(request.name),
                    .shard = layout_.shard,
                    .job_id = request.job_id,
                    .checkpoint_id = request.checkpoint_id,
                    .epoch = request.runs,
                    .time_ms = request.time_ms,
                    .index = request.index ? *request.index : contents.index,
                    .progress = *request.progress};
  const auto lost = std::make_shared<bool>(false);
  auto write = [lost, layout = layout_, header = std::move(header), contents = std::move(contents),
                rows = std::move(rows)](const JobFolder& folder) mutable {
    header.spec = *layout.spec;
    if (contents.worker_state) append_tensors(contents.worker_state->tensors, header);
    PartWriter writer(folder, header);
    write_chunks(writer, layout, contents, header.index);
    if (const auto state = std::exchange(contents.worker_state, nullptr)) {
      for (Run run : state->runs) {
        run.tensor += static_cast<uint32_t>(layout.spec->tensors.size());
        writer.add(run);
      }
    }
    contents.values.clear();  // Steps can use the blocks while the disk syncs.
    try {
      if (rows)
        std::exchange(rows, nullptr)->read_all([&](const RowSpan& span) { writer.add(span); });
    } catch (const DamageError&) {
      *lost = true;
      throw;
    }
    writer.finish();
  };
  io_task(std::move(write), [lost, then = std::move(then),
                             give_up = std::move(give_up)](const IoTask::Outcome& failure) {
    if (failure && *lost) return give_up(*failure);
    then(failure ? failure->what() : "");
  });
}

void ShardCheckpointer::mark(const msg::Mark& request, Then then) const {
  const auto copy = is_replicated(out_.spec()) ? std::optional(layout_.shard) : std::nullopt;
  io_task([request, copy](const JobFolder& folder) { mark_and_prune(folder, request, copy); },
          [then = std::move(then)](const IoTask::Outcome& failure) {
            then(failure ? failure->what() : "");
          });
}

}  // namespace shardstep
