#include "server/shard/archivist.h"

#include <algorithm>

#include <fmt/format.h>

#include "common/base/text.h"
#include "server/protocol/checkpoint_ref.h"

namespace shardstep {
namespace {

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

void write_chunks(PartWriter& writer, const Share& share, const Contents& contents,
                  const StateIndex& index) {
  const auto& tensors = share.spec->tensors;
  for (uint32_t tensor = 0; tensor < tensors.size(); ++tensor) {
    const size_t width = dtype_size(wire_dtype(tensors[tensor]));
    for (int array = kWeights; array < static_cast<int>(kStateArrays); ++array) {
      if (array != kWeights && !has_array(index.arrays[tensor], array)) continue;
      for (const uint32_t id : share.placement->of_tensor(tensor)) {
        const Chunk& chunk = share.placement->chunks()[id];
        if (chunk.shard != share.shard) continue;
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

Archivist::Archivist(const Outbox& out, Share share, Peer coordinator)
    : out_(out), share_(std::move(share)), coordinator_(coordinator) {}

void Archivist::errand(std::function<void(const JobFolder&)> work,
                       std::function<void(const Errand::Outcome&)> then) const {
  const JobFolder folder(out_.host().data_dir, out_.spec().name, out_.host().env);
  out_.errand(
      checkpoint_lane(out_.spec().name), [folder, work = std::move(work)] { work(folder); },
      std::move(then));
}

// ---- Restoring ----

void Archivist::restoring(std::function<void(const JobFolder&)> work,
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
  errand(std::move(classify), [this, damaged,
                               then = std::move(then)](const Errand::Outcome& failure) {
    if (!failure) return then();
    if (*damaged) {
      msg::Loaded answer;
      answer.damage = failure->what();
      return out_.send(coordinator_, std::move(answer));
    }
    const std::string text =
        fmt::format("server {} cannot restore it: {}",
                    printable(out_.spec().addresses[share_.shard]), failure->what());
    out_.send(coordinator_, msg::Abort{.code = failure->exit_code(), .text = out_.labelled(text)});
  });
}

void Archivist::survey() const {
  const auto answer = std::make_shared<msg::Surveyed>();
  restoring([answer](const JobFolder& folder) { *answer = survey_of(folder); },
            [this, answer] { out_.send(coordinator_, std::move(*answer)); });
}

void Archivist::load(const msg::Load& request, std::shared_ptr<RowEngine> rows) {
  assembler_ = std::make_shared<Assembler>(share_, std::move(rows));
  moved_here_.clear();
  read(request.window, [assembler = assembler_, name = name_of(request.name), shard = share_.shard](
                           const JobFolder& folder, msg::Loaded& answer) {
    const auto part = std::make_shared<const PartReader>(folder, name, shard);
    assembler->open(part);
    const PartHeader& header = part->header();
    answer.job_id = header.job_id;
    answer.checkpoint_id = header.checkpoint_id;
    answer.runs = header.epoch;
    answer.imported = header.imported;
    if (shard != 0) return;
    answer.progress = std::make_unique<Progress>(header.progress);
    answer.index = std::make_unique<StateIndex>(assembler->index());
  });
}

void Archivist::load_more(const msg::Load& request) {
  expect(assembler_ != nullptr, "a load is to go on that has not begun");
  read(request.window, [add_moves = take_moves()](const JobFolder&, msg::Loaded&) { add_moves(); });
}

void Archivist::read(uint64_t window,
                     std::function<void(const JobFolder&, msg::Loaded&)> prepare) const {
  const auto answer = std::make_shared<msg::Loaded>();
  const auto moves = std::make_shared<Assembler::Moves>();
  auto work = [answer, moves, window, assembler = assembler_,
               prepare = std::move(prepare)](const JobFolder& folder) {
    prepare(folder, *answer);
    *moves = assembler->read(window == 0 ? UINT64_MAX : window);
    answer->more = assembler->has_more();
  };
  restoring(std::move(work), [this, answer, moves] {
    for (auto& [move, values] : *moves) out_.send(coordinator_, move, std::move(values));
    out_.send(coordinator_, std::move(*answer));
  });
}

void Archivist::add(const msg::Move& move, Bytes values) {
  expect(assembler_ != nullptr, "values were moved out of turn");
  moved_here_.emplace_back(move, std::move(values));
}

std::function<void()> Archivist::take_moves() {
  return [assembler = assembler_, moves = std::exchange(moved_here_, {})] {
    for (const auto& [move, values] : moves) assembler->add(move, values);
  };
}

void Archivist::seal(std::function<void(Restored)> install) {
  expect(assembler_ != nullptr, "nothing was loaded that could be sealed");
  const auto restored = std::make_shared<Restored>();
  auto finish = [restored, assembler = assembler_, add_moves = take_moves()](const JobFolder&) {
    add_moves();
    *restored = assembler->finish();
  };
  assembler_.reset();
  restoring(std::move(finish), [this, restored, install = std::move(install)] {
    install(std::move(*restored));
    out_.send(coordinator_, msg::Loaded());
  });
}

// ---- Saving ----

void Archivist::save(const msg::Save& request, Contents contents, std::shared_ptr<RowSnapshot> rows,
                     std::function<void(const Error&)> give_up) const {
  expect(request.progress != nullptr, "a checkpoint is to have no progress");
  PartHeader header{.name = name_of(request.name),
                    .shard = share_.shard,
                    .job_id = request.job_id,
                    .checkpoint_id = request.checkpoint_id,
                    .epoch = request.runs,
                    .time_ms = request.time_ms,
                    .index = request.index ? *request.index : contents.index,
                    .progress = *request.progress};
  const auto lost = std::make_shared<bool>(false);
  auto write = [lost, share = share_, header = std::move(header), contents = std::move(contents),
                rows = std::move(rows)](const JobFolder& folder) mutable {
    header.spec = *share.spec;
    PartWriter writer(folder, header);
    write_chunks(writer, share, contents, header.index);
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
  errand(std::move(write),
         [this, lost, give_up = std::move(give_up)](const Errand::Outcome& failure) {
           failure&&* lost ? give_up(*failure) : answer_saved(failure);
         });
}

void Archivist::mark(const msg::Mark& request) const {
  auto tidy = [request](const JobFolder& folder) {
    if (request.name) folder.mark(name_of(request.name));
    std::vector<CheckpointName> keep;
    for (const auto& ref : request.keep) keep.push_back(name_of(ref));
    if (request.newest > 0) folder.prune(keep, request.newest);
  };
  errand(std::move(tidy), [this](const Errand::Outcome& failure) { answer_saved(failure); });
}

void Archivist::answer_saved(const Errand::Outcome& failure) const {
  out_.send(coordinator_, msg::Saved{.error = failure ? failure->what() : ""});
}

}  // namespace shardstep
