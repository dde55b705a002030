#include "server/protocol/decision.h"

#include <algorithm>
#include <array>

#include <fmt/format.h>

#include "common/base/text.h"
#include "common/job/host_group.h"
#include "common/job/metrics.h"
#include "server/protocol/message_checks.h"

namespace shardstep {
namespace {

bool sends_gradients(Operation operation) {
  return operation == Operation::Step || operation == Operation::Average;
}

std::string_view slot_word(const JobSpec& spec) {
  return spec.mode == Mode::Elastic ? "slot" : "rank";
}

/// Compares the commits of two ranks. Under DDP, ranks that differ in any of this drift apart.
class Comparison {
 public:
  Comparison(const JobSpec& spec, std::span<const msg::Commit> commits, size_t first, size_t second)
      : spec_(spec), a_(commits[first]), b_(commits[second]), first_(first), second_(second) {}

  void require_agreement() const {
    if (!is_active(b_) && sends_gradients(a_.operation)) return;
    if (a_.operation != b_.operation || a_.array != b_.array) {
      throw MismatchError(fmt::format(
          "rank {} called {} where rank {} called {}. Every rank must make these calls in the "
          "same order.",
          first_, call_name(a_.operation), second_, call_name(b_.operation)));
    }
    if (!sends_gradients(a_.operation)) return;
    require("the loader", loader(a_), loader(b_));
    require("the loss scale", a_.loss_scale, b_.loss_scale);
    require("samples=", given(a_.samples >= 0), given(b_.samples >= 0));
    if (a_.operation == Operation::Average) return;
    require("max_norm of clip_grad_norm_", max_norm(a_), max_norm(b_));
    require("the number of parameter groups", a_.groups.size(), b_.groups.size());
    for (size_t group = 0; group < a_.groups.size(); ++group) {
      if (const auto field = first_difference(a_.groups[group], b_.groups[group])) {
        fail(fmt::format("{} of parameter group {}", field->name, group), field->first,
             field->second);
      }
    }
    const auto [in_a, in_b] = std::mismatch(a_.group_of.begin(), a_.group_of.end(),  //
                                            b_.group_of.begin());
    if (in_a != a_.group_of.end()) {
      fail("the parameter group of " + quote(spec_.tensors[in_a - a_.group_of.begin()].name),
           group_name(*in_a), group_name(*in_b));
    }
  }

 private:
  static std::string_view given(bool is_given) { return is_given ? "given" : "not given"; }
  static std::string loader(const msg::Commit& commit) {
    return commit.batching.empty() ? "none" : "for " + printable(commit.batching);
  }
  static std::string max_norm(const msg::Commit& commit) {
    return commit.max_norm < 0 ? "not given" : fmt::to_string(commit.max_norm);
  }
  static std::string group_name(int group) { return group < 0 ? "none" : fmt::to_string(group); }

  template <typename T>
  void require(std::string_view what, const T& in_a, const T& in_b) const {
    if (in_a != in_b) fail(what, fmt::to_string(in_a), fmt::to_string(in_b));
  }

  [[noreturn]] void fail(std::string_view what, std::string_view in_a,
                         std::string_view in_b) const {
    throw MismatchError(
        fmt::format("{0} is {1} on {5} {2} and {3} on {5} {4}. It must be the same on every {5}.",
                    what, in_a, first_, in_b, second_, slot_word(spec_)));
  }

  const JobSpec& spec_;
  const msg::Commit& a_;
  const msg::Commit& b_;
  size_t first_;
  size_t second_;
};

/// Under DDP a script sees the averaged gradient, so all its ranks keep it or all discard it.
void require_same_discards(const JobSpec& spec, std::span<const msg::Commit> commits) {
  constexpr std::string_view kWayOut =
      "Under DDP every rank decides that from the same averaged gradient, and here .grad is only "
      "the rank's own. Call optimizer.average_gradients() before looking at it, or pass "
      "step_on=\"workers\". Run a backward that only some ranks make inside optimizer.no_sync().";
  std::vector<size_t> ranks;
  for (size_t rank = 0; rank < commits.size(); ++rank) {
    if (is_active(commits[rank]) && !commits[rank].fates.empty()) ranks.push_back(rank);
  }
  const auto batches = [&](size_t rank) { return commits[rank].discarded_batches; };
  for (const size_t rank : ranks) {
    if (batches(rank) == batches(ranks[0])) continue;
    const bool has_more = batches(rank) > batches(ranks[0]);
    const size_t more = has_more ? rank : ranks[0];
    const size_t fewer = has_more ? ranks[0] : rank;
    throw MismatchError(
        fmt::format("rank {} has discarded the gradients of more backward passes than rank {}: {} "
                    "against {}. {}",
                    more, fewer, batches(more), batches(fewer), kWayOut));
  }
  for (size_t tensor = 0; tensor < spec.tensors.size(); ++tensor) {
    const auto first_with = [&](GradientFate fate) {
      return std::find_if(ranks.begin(), ranks.end(),
                          [&](size_t rank) { return commits[rank].fates[tensor] == fate; });
    };
    const auto discarder = first_with(GradientFate::Discarded);
    if (discarder == ranks.end()) continue;
    if (const auto other = first_with(GradientFate::Kept); other != ranks.end()) {
      throw MismatchError(
          fmt::format("rank {} has discarded the gradient of {}, and rank {} has not. {}",
                      *discarder, quote(spec.tensors[tensor].name), *other, kWayOut));
    }
  }
}

/// Sets what the sum is divided by, and whether the step is skipped.
void weigh(const JobSpec& spec, std::span<const msg::Commit> commits, const msg::Commit& lead,
           msg::Decision& decision) {
  double samples = 0;
  double active = 0;
  for (size_t slot = 0; slot < commits.size(); ++slot) {
    const msg::Commit& commit = commits[slot];
    if (!is_active(commit)) continue;
    active += 1;
    samples += static_cast<double>(commit.samples);
    if (commit.non_finite >= 0 && decision.skip.empty() && lead.operation == Operation::Step) {
      decision.skip =
          fmt::format("the gradient of {} on {} {} is not finite",
                      quote(spec.tensors[commit.non_finite].name), slot_word(spec), slot);
    }
  }
  double divisor = lead.samples >= 0 ? samples : spec.world_size;
  // Each active slot holds the same mean over all slots, so it is sent `active` times over.
  if (lead.averaged) divisor *= active / spec.world_size;
  if (divisor == 0 && lead.operation == Operation::Step) decision.skip = "no rank had any samples";
  // Samples are counted after the sum, so that slots can be summed before the last has told its
  // own.
  const bool counts_later = lead.samples >= 0 && divisor != 0 && spec.mode != Mode::Async;
  const double before_sum = counts_later ? spec.world_size : divisor;
  decision.slot_scale = divisor == 0 ? 0 : static_cast<float>(1 / before_sum);
  decision.unscale =
      static_cast<float>((counts_later ? before_sum / divisor : 1) / lead.loss_scale);
  if (spec.mode == Mode::Async) decision.unscale *= lead.clip_factor;
}

}  // namespace

msg::Decision decide(const JobSpec& spec, const Placement& placement,
                     std::span<const msg::Commit> commits) {
  msg::Decision decision;
  decision.round = commits.front().round;
  for (const msg::Commit& commit : commits) add_metrics(decision.metrics, commit.metrics);
  const size_t first = std::find_if(commits.begin(), commits.end(), is_active) - commits.begin();
  if (first == commits.size()) {
    const bool all_close = std::all_of(commits.begin(), commits.end(), [](const auto& commit) {
      return commit.operation == Operation::Close;
    });
    decision.operation = all_close ? Operation::Close : Operation::Join;
    return decision;
  }
  for (size_t slot = 0; slot < commits.size(); ++slot) {
    Comparison(spec, commits, first, slot).require_agreement();
  }
  require_same_discards(spec, commits);

  const msg::Commit& lead = commits[first];
  decision.operation = lead.operation;
  decision.group_of = lead.group_of;
  decision.groups = lead.groups;
  decision.max_norm = lead.max_norm;
  decision.may_guess =
      std::all_of(commits.begin(), commits.end(), std::mem_fn(&msg::Commit::takes_guesses));
  decision.array = lead.array;
  decision.ends_epoch = lead.ends_epoch;
  decision.resized_buffers = lead.resized_buffers;
  if (lead.index) decision.index = std::make_unique<StateIndex>(*lead.index);
  if (sends_gradients(lead.operation)) weigh(spec, commits, lead, decision);

  const size_t end = sends_gradients(lead.operation) ? commits.size() : first + 1;
  for (size_t slot = first; slot < end; ++slot) {
    const msg::Commit& commit = commits[slot];
    if (!is_active(commit)) continue;
    add_contribution(placement, static_cast<uint32_t>(slot), commit, decision);
  }
  return decision;
}

msg::Contribution& add_contribution(const Placement& placement, uint32_t slot,
                                    const msg::Commit& commit, msg::Decision& decision) {
  const bool is_first = decision.contributions.empty();
  msg::Contribution contribution{.slot = slot,
                                 .attempt = commit.attempt,
                                 .revisions = commit.revisions,
                                 .present = commit.present};
  for (size_t chunk = 0; chunk < placement.chunks().size(); ++chunk) {
    const bool used = placement.chunks()[chunk].is_buffer ? is_first : decision.skip.empty();
    if (!used) contribution.revisions[chunk] = 0;
  }
  return decision.contributions.emplace_back(std::move(contribution));
}

void use_host_sums(const Placement& placement, std::span<const uint32_t> host_sizes,
                   std::span<const msg::Commit> commits, msg::Decision& decision) {
  if (host_sizes.empty() || !sends_gradients(decision.operation)) return;
  decision.host_sizes.assign(host_sizes.begin(), host_sizes.end());
  const std::vector<Chunk>& chunks = placement.chunks();
  const auto world_size = static_cast<uint32_t>(commits.size());
  const size_t tensors = decision.contributions.front().present.size();
  std::vector<msg::Contribution> sums;
  auto own = decision.contributions.begin();
  for (const HostGroup& host : host_groups(host_sizes, world_size)) {
    msg::Contribution sum{.slot = world_size + host.index,
                          .attempt = 1,
                          .revisions = std::vector<uint32_t>(chunks.size()),
                          .present = std::vector<uint8_t>(tensors)};
    uint32_t all_void = 0;
    for (const msg::Commit& commit : commits.subspan(host.first, host.size))
      all_void += commit.void_revision;
    for (; own != decision.contributions.end() && host.has(own->slot); ++own) {
      for (size_t i = 0; i < sum.present.size(); ++i) sum.present[i] |= own->present[i];
      for (size_t i = 0; i < chunks.size(); ++i) {
        if (chunks[i].is_buffer || own->revisions[i] == 0) continue;
        if (sum.revisions[i] == 0) sum.revisions[i] = all_void;
        sum.revisions[i] -= commits[own->slot].void_revision - std::exchange(own->revisions[i], 0);
      }
    }
    sums.push_back(std::move(sum));
  }
  std::move(sums.begin(), sums.end(), std::back_inserter(decision.contributions));
}

msg::Contribution narrow_to_shard(const msg::Contribution& whole, const Placement& placement,
                                  uint32_t shard) {
  msg::Contribution narrowed{.slot = whole.slot,
                             .attempt = whole.attempt,
                             .present = whole.present,
                             .weight = whole.weight};
  narrowed.revisions.reserve(placement.of_shard(shard).size());
  for (const uint32_t chunk : placement.of_shard(shard))
    narrowed.revisions.push_back(whole.revisions[chunk]);
  return narrowed;
}

std::vector<std::vector<msg::Contribution>> split_by_shard(std::span<const msg::Contribution> all,
                                                           const Placement& placement,
                                                           uint32_t shards) {
  std::vector<std::vector<msg::Contribution>> split(shards);
  for (const msg::Contribution& whole : all) {
    for (uint32_t shard = 0; shard < shards; ++shard)
      split[shard].push_back(narrow_to_shard(whole, placement, shard));
  }
  return split;
}

const Hyperparameters* settings_for(const msg::Decision& decision, size_t tensor) {
  if (decision.operation != Operation::Step || !decision.skip.empty() ||
      decision.group_of[tensor] < 0) {
    return nullptr;
  }
  const bool has_gradient =
      std::any_of(decision.contributions.begin(), decision.contributions.end(),
                  [&](const msg::Contribution& slot) { return slot.present[tensor] != 0; });
  return has_gradient ? &decision.groups[decision.group_of[tensor]] : nullptr;
}

void count_updates(const JobSpec& spec, const msg::Decision& decision, StateIndex& index) {
  for (size_t tensor = 0; tensor < spec.tensors.size(); ++tensor) {
    if (const Hyperparameters* settings = settings_for(decision, tensor)) {
      ++index.steps[tensor];
      index.arrays[tensor] |= state_arrays_used(optimizer_of(spec, tensor), *settings);
    }
  }
}

const char* call_name(Operation operation) {
  constexpr std::array kCalls = {
      "step()", "average_gradients()", "push_weights()", "load_state_dict()", "join()", "close()"};
  return kCalls.at(static_cast<size_t>(operation));
}

}  // namespace shardstep
