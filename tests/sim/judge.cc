#include "tests/sim/judge.h"

#include <algorithm>
#include <cmath>

#include <fmt/format.h>

namespace shardstep::sim {
namespace {

std::optional<int64_t> number_after(const std::string& text, std::string_view phrase) {
  const size_t place = text.find(phrase);
  if (place == std::string::npos) return std::nullopt;
  return std::stoll(text.substr(place + phrase.size()));
}

}  // namespace

Judge::Judge(const Plan& plan) : plan_(plan), expected_{0} {
  for (int64_t step = 0; step < plan.steps; ++step) {
    float next = expected_.back();
    for (uint32_t slot = 0; slot < plan.slots; ++slot)
      next += increment(step, static_cast<int>(slot), expected_.back());
    expected_.push_back(next);
  }
}

float Judge::increment(int64_t step, int slot, float weight) {
  return static_cast<float>(1 + mix_bits(step * 1000 + slot) % 50 +
                            static_cast<uint64_t>(std::abs(weight)) % 7);
}

std::optional<int64_t> Judge::rounds_for(float weight) {
  const double rounds = std::log2(weight + 1.0);
  return std::abs(rounds - std::round(rounds)) < 1e-3 ? std::optional(std::llround(rounds))
                                                      : std::nullopt;
}

size_t Judge::next_push() {
  require(pushes_ < kElements, "the job does not get on, however much its workers push");
  return pushes_++ % kElements;
}

void Judge::require(bool condition, const std::string& complaint) {
  if (!condition && violation_.empty()) violation_ = complaint;
}

bool Judge::is_sound(int64_t step, std::span<const float> weights) const {
  if (plan_.mode == Mode::Async) {
    return std::all_of(weights.begin(), weights.end(),
                       [](float count) { return count == 0 || count == 1; });
  }
  if (plan_.mode == Mode::Local) {
    const auto [least, most] = std::ranges::minmax(weights);
    return std::ranges::none_of(weights, [](float weight) { return std::isnan(weight); }) &&
           rounds_for(least) == step && rounds_for(most) == step;
  }
  return step <= plan_.steps &&
         std::count(weights.begin(), weights.end(), expected_[step]) == std::ssize(weights);
}

void Judge::check_read(int64_t step, std::span<const float> weights, const char* what) {
  if (!is_sound(step, weights))
    require(false, fmt::format("a worker has wrong {} at step {}", what, step));
}

void Judge::check_shards(const Node& node) {
  node.inspect([&](Epoch epoch, const ShardLayout& share, const ShardContents& contents) {
    for (size_t index = 0; index < contents.values.size(); ++index) {
      const Bytes& block = contents.values[index].weights;
      const Chunk& chunk = share.chunk(index);
      if (block.empty() || chunk.is_buffer) continue;
      // A snapshot does not count updates. A worker that resumes from it checks the step.
      const uint64_t step =
          plan_.steps_on_workers
              ? std::ranges::find(expected_, *block.at<float>()) - expected_.begin()
              : contents.index.steps[chunk.segments[0].tensor];
      auto& [sound_block, sound_step] = checked_[{epoch, share.chunk_ids()[index]}];
      if (block.data() == sound_block.data() && step == sound_step) continue;
      if (!is_sound(static_cast<int64_t>(step), {block.at<float>(), kElements})) {
        require(false, fmt::format("shard {} has lost, doubled or made up a gradient by step {}",
                                   share.shard, step));
      }
      sound_block = block;
      sound_step = step;
    }
  });
}

void Judge::check_applied(const Node& node, Epoch epoch, uint32_t shard, size_t push) {
  node.inspect([&](Epoch its_epoch, const ShardLayout& share, const ShardContents& contents) {
    if (its_epoch != epoch || share.shard != shard) return;
    for (size_t index = 0; index < contents.values.size(); ++index) {
      if (share.chunk(index).is_buffer || contents.values[index].weights.at<float>()[push] == 1)
        continue;
      require(false, fmt::format("shard {} has answered for push {} and not applied it once",
                                 share.shard, push));
    }
  });
}

void Judge::check_has(const std::set<size_t>& pushes, std::span<const float> weights) {
  for (const size_t push : pushes) {
    if (push < weights.size() && weights[push] != 1)
      require(false, fmt::format("push {} was durable, and is gone", push));
  }
}

void Judge::check_disk(const Disk& disk, uint32_t server) {
  if (durable_step_ < 0 || disk.has_part_from(durable_step_)) return;
  require(false, fmt::format("step {} was durable, and server {} no longer has it", durable_step_,
                             server));
}

void Judge::check_copies(const std::multiset<std::string>& files) {
  for (uint32_t shard = 0; shard < plan_.servers; ++shard) {
    const std::string part = fmt::format("-step-{}.shard-{}-", durable_step_, shard);
    const auto copies = std::ranges::count_if(files, [&](const std::string& file) {
      return file.find(part) != std::string::npos && file.ends_with(".sst");
    });
    // A disk may have been lost since it answered.
    require(
        copies >= (has_all_servers_ ? 2 : 1),
        fmt::format("step {} is durable with {} copies of shard {}", durable_step_, copies, shard));
  }
}

void Judge::on_server_message(const Message& message) {
  const Epoch epoch = message.epoch();
  if (const auto* admitted = message.as<msg::Admitted>(); admitted != nullptr && admitted->map)
    terms_[epoch] = admitted->map->term;
  if (!terms_.contains(epoch)) return;
  if (message.as<msg::Started>() != nullptr) {
    require(started_.try_emplace(terms_[epoch], epoch).first->second == epoch,
            "two runs of the job have one term");
  }
  const auto* done = message.as<msg::Done>();
  if (done == nullptr || started_.empty() || terms_[epoch] >= started_.rbegin()->first ||
      plan_.mode == Mode::Async)
    return;
  // The round that all its copies had may still be told, and some shards may end the next.
  late_rounds_[epoch].insert(done->round);
  require(late_rounds_[epoch].size() <= 2, "two runs of the job go on at once");
}

bool Judge::on_server_note(uint32_t server, const Effects::Note& note) {
  const std::string& text = note.text;
  const auto has = [&](const char* phrase) { return text.find(phrase) != std::string::npos; };
  require(!has("protocol error") && !has("damaged"), "a server says: " + text);
  if (const auto term = number_after(text, "coordinating term ")) {
    coordinated_[server] = *term;
    is_whole_ = false;
    has_all_servers_ = !has("without");
  }
  // A coordinator that was paused reads its old answers before it learns that it is deposed. It may
  // tell of the start or the checkpoint that they complete, and of no more.
  if (const int64_t term = coordinated_[server]; term < begun_term_) {
    require(!has("is durable, after") || ++late_checkpoints_[term] == 1,
            "two runs of the job take checkpoints at once");
    return false;
  }
  if (has(": started") || has("resumed at step ")) begun_term_ = coordinated_[server];
  is_whole_ = is_whole_ || (has_all_servers_ && has("every shard has its"));
  failed_first_save_ = failed_first_save_ || (durable_step_ < 0 && tells_of_failed_save(text));
  if (const auto step = number_after(text, "checkpoint of step "); step && has("is durable")) {
    durable_step_ = *step;
  }
  if (const auto step =
          has(": started") ? std::optional<int64_t>(-1) : number_after(text, "resumed at step ")) {
    require(*step >= durable_step_,
            fmt::format("step {} was durable, and then: {}", durable_step_, text));
    require(!plan_.is_survivable || std::max<int64_t>(*step, 0) >= seen_step_,
            fmt::format("a script had step {}, and then: {}", seen_step_, text));
  }
  return true;
}

}  // namespace shardstep::sim
