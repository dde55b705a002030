// first_difference(), of manifest.h.

#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "common/base/text.h"
#include "common/job/manifest.h"

namespace shardstep {

std::optional<std::string> first_difference(const JobSpec& a, std::string_view worker_a,
                                            const JobSpec& b, std::string_view worker_b) {
  const auto differs = [&](std::string_view what, const auto& in_a, const auto& in_b) {
    return fmt::format("{} {} on {} and {} on {}.", what, in_a, worker_a, in_b, worker_b);
  };
  if (a.mode != b.mode) return differs("the job is", mode_name(a.mode), mode_name(b.mode));
  if (a.world_size != b.world_size) {
    return differs(is_open(a) ? "the number of slots is" : "the world size is", a.world_size,
                   b.world_size);
  }
  if (a.replicas != b.replicas) return differs("replicas is", a.replicas, b.replicas);
  if (a.server_ids != b.server_ids || cut_count(a) != cut_count(b)) {
    const auto list = [](const JobSpec& spec) {
      return printable(fmt::format("{}", fmt::join(spec.addresses, ",")));
    };
    return differs("the server list is", list(a), list(b)) +
           " Every rank needs the same servers in the same order.";
  }
  if (a.optimizer != b.optimizer) {
    return differs("the optimizer is", optimizer_phrase(a.optimizer),
                   optimizer_phrase(b.optimizer));
  }
  std::optional<std::string> setting;
  const auto compare = [&](std::string_view what, const auto& in_a, const auto& in_b) {
    if (!setting && in_a != in_b) setting = differs(what, in_a, in_b);
  };
  compare("chunk_bytes is", a.chunk_bytes, b.chunk_bytes);
  compare("checkpoint_every is", a.checkpoint_every, b.checkpoint_every);
  compare("checkpoint_seconds is", a.checkpoint_seconds, b.checkpoint_seconds);
  compare("checkpoint_keep is", a.checkpoint_keep, b.checkpoint_keep);
  compare("max_staleness is", a.max_staleness, b.max_staleness);
  compare("scale_by_staleness is", a.scale_by_staleness, b.scale_by_staleness);
  compare("the seed is", a.seed, b.seed);
  compare("ema_decay is", a.ema_decay, b.ema_decay);
  compare("sending gradients as bf16 is", a.bf16_gradients, b.bf16_gradients);
  compare("sending weights as bf16 is", a.bf16_weights, b.bf16_weights);
  compare("the wire is", wire_name(a), wire_name(b));
  compare("local_steps is", a.local_steps, b.local_steps);
  compare("fragments is", a.fragments, b.fragments);
  compare("outer_lr is", a.outer_lr, b.outer_lr);
  compare("outer_momentum is", a.outer_momentum, b.outer_momentum);
  compare("grace is", a.grace_ms / 1000.0, b.grace_ms / 1000.0);
  if (setting) return setting;

  for (size_t i = 0; i < std::max(a.tensors.size(), b.tensors.size()); ++i) {
    if (i >= a.tensors.size() || i >= b.tensors.size() || a.tensors[i].name != b.tensors[i].name) {
      const auto describe = [i](const JobSpec& spec) -> std::string {
        if (i >= spec.tensors.size()) return "missing";
        return quote(spec.tensors[i].name) + " " + format_shape(spec.tensors[i].shape);
      };
      return differs(fmt::format("the models differ: tensor {} is", i), describe(a), describe(b));
    }
    const TensorSpec& x = a.tensors[i];
    const TensorSpec& y = b.tensors[i];
    if (x == y) continue;
    const std::string it = "the models differ: " + quote(x.name);
    if (x.shape != y.shape) {
      return differs(it + " has shape", format_shape(x.shape), format_shape(y.shape));
    }
    if (x.dtype != y.dtype) return differs(it + " is", dtype_name(x.dtype), dtype_name(y.dtype));
    if (x.kind != y.kind) return differs(it + " is", kind_phrase(x.kind), kind_phrase(y.kind));
    if (x.host != y.host) {
      const auto owner = [](const TensorSpec& t) {
        return t.host.empty() ? "local" : "in the remote module " + quote(t.host);
      };
      return differs(it + " is", owner(x), owner(y));
    }
    if (x.aliases != y.aliases) {
      return differs(it + " is tied to", printable(fmt::format("[{}]", fmt::join(x.aliases, ", "))),
                     printable(fmt::format("[{}]", fmt::join(y.aliases, ", "))));
    }
    if (has_rows(x)) {
      const auto describe = [](const TensorSpec& t) {
        return fmt::format("({}, {}, {}, {})", EnumNameOptimizerKind(t.row_optimizer), t.seed,
                           t.init_std, t.initial_accumulator);
      };
      return differs(it + " has the optimizer, seed, init_std and initial accumulator", describe(x),
                     describe(y));
    }
    if (x.transient != y.transient) {
      return differs(it + " has persistent", !x.transient, !y.transient);
    }
    return differs(it + " is frozen and local, and its hash is", fmt::format("{:016x}", x.hash),
                   fmt::format("{:016x}", y.hash)) +
           " Load the same values on every rank, or turn local_frozen off.";
  }
  return std::nullopt;
}

}  // namespace shardstep
