#include "worker/core/settings/settings.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>
#include <type_traits>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "common/base/text.h"
#include "common/job/manifest.h"
#include "common/os/posix.h"
#include "shardstep/error.h"

namespace shardstep {
namespace {

constexpr double kDefaultTimeout = 60;
/// Kubernetes, and the clouds with the shortest notice, kill a process 30 s after its SIGTERM.
constexpr double kDefaultGrace = 20;
constexpr double kDefaultCheckpointSeconds = 600;
constexpr int kDefaultCheckpointsKept = 3;
constexpr int kDefaultLocalSlots = 16;
constexpr int kDefaultLocalSteps = 100;
// docs/performance.md has the runs that these come from.
constexpr double kDefaultOuterRate = 0.7;
constexpr double kDefaultOuterMomentum = 0.5;
constexpr int kDefaultFragments = 4;

/// The variable's value without the white space that a Windows file or a template leaves.
std::optional<std::string> trimmed_environment(const char* name) {
  const std::string value(trim(environment(name).value_or("")));
  return value.empty() ? std::nullopt : std::optional(value);
}

/// `argument` if it is given, else the first of `variables` that is set.
template <typename T>
std::optional<T> setting(std::optional<T> argument, const char* name,
                         std::initializer_list<const char*> variables, T lowest, T highest) {
  const auto checked = [&](T value, const char* source) {
    if (value >= lowest && value <= highest) return value;
    throw UsageError(
        fmt::format("{} is {}, and it must be from {} to {}.", source, value, lowest, highest));
  };
  if (argument) return checked(*argument, name);
  for (const char* variable : variables) {
    const auto text = trimmed_environment(variable);
    if (!text) continue;
    T value{};
    const char* end = text->data() + text->size();
    if (const auto read = std::from_chars(text->data(), end, value);
        read.ec != std::errc() || read.ptr != end) {
      throw UsageError(fmt::format("{} is {}, which is not a {}.", variable, quote(*text),
                                   std::is_integral_v<T> ? "whole number" : "plain number"));
    }
    return checked(value, variable);
  }
  return std::nullopt;
}

/// The place in `words` of `argument` if it is given, else of the variable's value, else 0.
size_t choice(const std::optional<std::string>& argument, const char* name, const char* variable,
              std::initializer_list<std::string_view> words) {
  const auto word = argument ? argument : trimmed_environment(variable);
  if (!word) return 0;
  const auto* found = std::find(words.begin(), words.end(), *word);
  if (found != words.end()) return found - words.begin();
  throw UsageError(fmt::format("{} is {}, and it must be one of: {}.", argument ? name : variable,
                               quote(*word), fmt::join(words, ", ")));
}

struct Place {
  int rank;
  int world_size;
};

Place find_place(const Options& options) {
  const auto rank =
      setting<int>(options.rank, "rank", {"RANK", "SLURM_PROCID", "JOB_COMPLETION_INDEX"}, 0,
                   limits::kWorkers - 1);
  const auto world_size =
      setting<int>(options.world_size, "world_size",
                   {"WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"}, 1, limits::kWorkers);
  if (!rank && world_size.value_or(1) > 1) {
    throw UsageError(fmt::format("the world size is {}, and this worker has no rank. Set RANK.",
                                 world_size.value_or(1)));
  }
  const Place place{rank.value_or(0), world_size.value_or(1)};
  if (place.rank >= place.world_size) {
    throw UsageError(fmt::format(
        "rank {} does not fit a world size of {}. Ranks count from 0; check RANK and WORLD_SIZE.",
        place.rank, place.world_size));
  }
  return place;
}

void choose_local_steps(const Options& options, Settings& settings) {
  const auto steps = setting<int>(options.local_steps, "local_steps", {"SHARDSTEP_LOCAL_STEPS"}, 1,
                                  limits::kLocalSteps);
  const auto fragments =
      setting<int>(options.fragments, "fragments", {"SHARDSTEP_FRAGMENTS"}, 1, limits::kFragments);
  const auto delay =
      setting<int>(options.delay, "delay", {"SHARDSTEP_DELAY"}, 0, limits::kLocalSteps);
  const auto rate = setting<double>(options.outer_lr, "outer_lr", {"SHARDSTEP_OUTER_LR"}, 0, 1000);
  const auto momentum =
      setting<double>(options.outer_momentum, "outer_momentum", {"SHARDSTEP_OUTER_MOMENTUM"}, 0, 1);
  if (settings.mode != Mode::Local) {
    if (!steps && !fragments && !delay && !rate && !momentum) return;
    throw UsageError(
        "local_steps, outer_lr, outer_momentum, fragments and delay are only for the mode "
        "\"local\".");
  }
  settings.local_steps = steps.value_or(kDefaultLocalSteps);
  settings.fragments =
      fragments.value_or(std::min<int>(kDefaultFragments, steps.value_or(kDefaultLocalSteps)));
  settings.outer_lr = rate.value_or(kDefaultOuterRate);
  settings.outer_momentum = momentum.value_or(kDefaultOuterMomentum);
  const auto between_rounds = static_cast<int>(settings.local_steps / settings.fragments);
  if (between_rounds == 0 || delay > between_rounds) {
    throw UsageError(
        fmt::format("with local_steps={} and fragments={} a round comes every {} steps. That must "
                    "be at least 1, "
                    "and at least the delay, which is {}.",
                    settings.local_steps, settings.fragments, between_rounds, delay.value_or(0)));
  }
  settings.delay = delay.value_or(0);
}

void choose_mode(const Options& options, Settings& settings) {
  const size_t word = choice(options.mode, "mode", "SHARDSTEP_MODE", {"sync", "async", "local"});
  const bool is_async = word == 1;
  const bool is_local = word == 2;
  const auto slots = setting<int>(options.slots, "slots", {"SHARDSTEP_SLOTS"}, 1, limits::kWorkers);
  const auto bound = setting<int>(options.max_staleness, "max_staleness",
                                  {"SHARDSTEP_MAX_STALENESS"}, 0, INT32_MAX);
  if (is_async && slots) {
    throw UsageError(
        "slots are for synchronous jobs. An asynchronous one takes any number of workers as it "
        "is.");
  }
  if (!is_async && (bound || options.scale_by_staleness)) {
    throw UsageError("max_staleness and scale_by_staleness are only for the mode \"async\".");
  }
  settings.mode = is_async   ? Mode::Async
                  : is_local ? Mode::Local
                  : slots    ? Mode::Elastic
                             : Mode::Sync;
  settings.slots =
      is_async ? 1 : slots.value_or(is_local ? kDefaultLocalSlots : settings.world_size);
  choose_local_steps(options, settings);
  settings.max_staleness = bound.value_or(-1);
  settings.scale_by_staleness = options.scale_by_staleness;
  settings.seed = options.seed;
  const auto decay = setting<double>(options.ema_decay, "ema_decay", {"SHARDSTEP_EMA_DECAY"}, 0, 1);
  if (decay == 0) throw UsageError("ema_decay is 0. Leave it out to keep no average.");
  settings.ema_decay = decay.value_or(0);
  settings.grace_seconds =
      setting<double>(options.grace, "grace", {"SHARDSTEP_GRACE"}, 0, UINT32_MAX)
          .value_or(kDefaultGrace);
}

std::string choose_name(const Options& options, const Settings& settings) {
  if (settings.mode == Mode::Sync) return {};
  const std::string usual =
      process_name() + (settings.world_size > 1 ? fmt::format("/rank{}", settings.rank) : "");
  std::string name =
      options.worker_name.value_or(trimmed_environment("SHARDSTEP_WORKER_NAME").value_or(usual));
  validate_name("worker", name);
  return name;
}

void choose_transport(const Options& options, Settings& settings) {
  settings.is_local = std::all_of(settings.servers.begin(), settings.servers.end(),
                                  [](const Address& server) { return is_loopback(server.host); });
  settings.chunk_bytes =
      setting<int64_t>(options.chunk_bytes, "chunk_bytes", {"SHARDSTEP_CHUNK_BYTES"},
                       limits::kMinChunkBytes, limits::kMaxChunkBytes);
  settings.access = Access::find(options.token_file, options.key_file);
  static const uint64_t host_memory = usable_memory();
  settings.shared_memory = setting<int64_t>(options.shared_memory, "shared_memory",
                                            {"SHARDSTEP_SHARED_MEMORY"}, 0, INT64_MAX)
                               .value_or(host_memory / 2);
  settings.connections = setting<int>(options.connections, "connections", {"SHARDSTEP_CONNECTIONS"},
                                      1, limits::kConnections)
                             .value_or(1);
  if (const size_t word =
          choice(options.host_sums, "host_sums", "SHARDSTEP_HOST_SUMS", {"auto", "on", "off"}))
    settings.host_sums = word == 1;
  const size_t wire = choice(options.wire, "wire", "SHARDSTEP_WIRE",
                             {"fp32", "bf16-gradients", "bf16-weights", "bf16", "int8", "int4"});
  settings.bf16_gradients = wire == 1 || wire == 3;
  settings.bf16_weights = wire == 2 || wire == 3;
  settings.codec = wire == 4 ? Codec::Int8 : wire == 5 ? Codec::Int4 : Codec::None;
}

}  // namespace

// A link idles while the first chunk goes up and the last comes down, so each shard should have
// many.
uint32_t Settings::chunk_bytes_for(uint64_t model_bytes) const {
  constexpr uint32_t kOnLoopback = 1U << 20U;
  constexpr uint64_t kLargest = 256U << 10U;
  constexpr uint64_t kSmallest = 64U << 10U;
  constexpr uint64_t kChunksPerShard = 96;
  if (chunk_bytes || is_local) return chunk_bytes.value_or(kOnLoopback);
  const uint64_t share =
      model_bytes == 0 ? kLargest : model_bytes / servers.size() / kChunksPerShard;
  // A quantised chunk is a far smaller message, and a message costs as much as any other.
  const uint64_t factor = codec == Codec::None ? 1 : 2;
  return static_cast<uint32_t>(factor * std::clamp(std::bit_floor(share), kSmallest, kLargest));
}

int rank() { return find_place({}).rank; }

int world_size() { return find_place({}).world_size; }

Settings::Settings(const Options& options) {
  const auto list = options.servers ? options.servers : trimmed_environment("SHARDSTEP_SERVERS");
  if (!list) {
    throw UsageError(
        "no servers are given. Start this program with `shardstep run --servers 1 --workers 2 -- "
        "PROGRAM`, or set SHARDSTEP_SERVERS to host:port,host:port.");
  }
  servers = parse_server_list(*list);
  job = run = options.job.value_or(trimmed_environment("SHARDSTEP_JOB").value_or("default"));
  if (!options.name.empty()) job += "/" + options.name;

  const Place place = find_place(options);
  rank = place.rank;
  world_size = place.world_size;
  choose_mode(options, *this);
  worker_name = choose_name(options, *this);
  if (options.step_on || trimmed_environment("SHARDSTEP_STEP_ON")) {
    steps_on_workers =
        choice(options.step_on, "step_on", "SHARDSTEP_STEP_ON", {"servers", "workers"}) == 1;
  }
  const double timeout = setting<double>(options.timeout, "timeout", {"SHARDSTEP_TIMEOUT"},
                                         limits::kMinTimeoutMs / 1000.0, UINT32_MAX / 1000)
                             .value_or(kDefaultTimeout);
  timeout_ms = static_cast<uint32_t>(std::llround(timeout * 1000));
  choose_transport(options, *this);
  resume = static_cast<Resume>(
      choice(options.resume, "resume", "SHARDSTEP_RESUME", {"allow", "never", "must"}));
  job_is_given = options.job.has_value();
  resume_is_given = options.resume || trimmed_environment("SHARDSTEP_RESUME");
  checkpoint_every = setting<int64_t>(options.checkpoint_every, "checkpoint_every",
                                      {"SHARDSTEP_CHECKPOINT_EVERY"}, 0, INT64_MAX)
                         .value_or(0);
  checkpoint_seconds = setting<double>(options.checkpoint_seconds, "checkpoint_seconds",
                                       {"SHARDSTEP_CHECKPOINT_SECONDS"}, 0, UINT32_MAX)
                           .value_or(kDefaultCheckpointSeconds);
  checkpoint_keep = setting<int>(options.checkpoint_keep, "checkpoint_keep",
                                 {"SHARDSTEP_CHECKPOINT_KEEP"}, 1, limits::kCheckpointsKept)
                        .value_or(kDefaultCheckpointsKept);
  replicas = setting<int>(options.replicas, "replicas", {"SHARDSTEP_REPLICAS"}, 1, limits::kServers)
                 .value_or(1);
  local_rank = setting<int>({}, "", {"LOCAL_RANK", "SLURM_LOCALID"}, 0, INT32_MAX).value_or(0);
  test_device_seed = setting<int>({}, "", {"SHARDSTEP_TEST_DEVICE"}, 0, INT32_MAX);
}

}  // namespace shardstep
