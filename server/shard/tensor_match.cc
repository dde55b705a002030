#include "server/shard/tensor_match.h"

#include <unordered_map>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "common/base/half.h"
#include "common/base/text.h"
#include "common/job/run_settings.h"

namespace shardstep {
namespace {

bool is_floating(DType dtype) { return dtype <= DType::Float64; }

/// A parameter may be frozen in one run and trained in the next.
TensorKind family(TensorKind kind) {
  return kind == TensorKind::Frozen ? TensorKind::Parameter : kind;
}

class TensorMatcher {
 public:
  TensorMatcher(const PartHeader& stored, const JobSpec& job) : stored_(stored), job_(job) {}

  std::vector<std::optional<uint32_t>> run() const {
    if (!stored_.imported) compare_jobs();
    std::unordered_map<std::string_view, uint32_t> numbers;
    for (uint32_t i = 0; i < job_.tensors.size(); ++i) {
      numbers[job_.tensors[i].name] = i;
      for (const std::string& alias : job_.tensors[i].aliases) numbers[alias] = i;
    }
    std::vector<std::optional<uint32_t>> places;
    std::vector<bool> found(job_.tensors.size());
    for (const TensorSpec& tensor : stored_.spec.tensors) {
      if (tensor.kind == TensorKind::State) {
        places.emplace_back();
        continue;
      }
      const auto entry = numbers.find(tensor.name);
      if (entry == numbers.end()) differs(quote(tensor.name) + " is", "present", "missing");
      compare_tensors(tensor, job_.tensors[entry->second]);
      places.push_back(found[entry->second] ? std::nullopt : std::optional(entry->second));
      found[entry->second] = true;
    }
    for (size_t i = 0; i < found.size(); ++i) {
      const bool may_be_new =
          job_.tensors[i].transient || job_.tensors[i].kind == TensorKind::Table;
      if (found[i] || (stored_.imported && may_be_new)) continue;
      differs(quote(job_.tensors[i].name) + " is", "missing", "present");
    }
    return places;
  }

 private:
  template <typename T, typename U>
  [[noreturn]] void differs(const std::string& what, const T& there, const U& here) const {
    refuse(difference(what, there, here));
  }

  template <typename T, typename U>
  std::string difference(const std::string& what, const T& there, const U& here) const {
    return fmt::format("{} {} in {} and {} in this run", what, there,
                       stored_.imported
                           ? "the imported weights"
                           : fmt::format("the checkpoint of step {}", stored_.name.step),
                       here);
  }

  [[noreturn]] void refuse(const std::string& differences) const {
    if (stored_.imported) throw MismatchError(differences + ". Import a file that fits the model.");
    throw MismatchError(
        fmt::format("{}. Run it as it was. {} `shardstep-ckpt export` gives its weights.",
                    differences, how_to_start_afresh(job_)));
  }

  template <typename T>
  void require(const std::string& what, const T& there, const T& here) const {
    if (there != here) differs(what, there, here);
  }

  void compare_jobs() const {
    const JobSpec& was = stored_.spec;
    std::vector<std::string> found;
    const auto compare = [&](const std::string& what, const auto& there, const auto& here) {
      if (there != here) found.push_back(difference(what, there, here));
    };
    compare("the job is", mode_name(was.mode), mode_name(job_.mode));
    if (was.mode != Mode::Local && job_.mode != Mode::Local) {
      compare(is_open(was) ? "the number of slots is" : "the world size is", was.world_size,
              job_.world_size);
    }
    compare("the optimizer is", optimizer_phrase(was.optimizer), optimizer_phrase(job_.optimizer));
    // The average would be lost, or left behind by the weights.
    if (was.ema_decay != 0 && job_.ema_decay == 0)
      found.push_back(difference("ema_decay is", was.ema_decay, "unset"));
    if (!found.empty()) refuse(fmt::to_string(fmt::join(found, "; ")));
  }

  void compare_tensors(const TensorSpec& was, const TensorSpec& is) const {
    const std::string it = quote(was.name);
    require(it + " has shape", format_shape(was.shape), format_shape(is.shape));
    if (!stored_.imported || !is_floating(was.dtype) || !is_floating(is.dtype)) {
      require(it + " is", dtype_name(was.dtype), dtype_name(is.dtype));
    }
    if (stored_.imported) {
      if (is.kind != TensorKind::Local && !has_rows(is)) return;
      throw MismatchError(fmt::format(
          "{} is {}, and an import cannot set that. Load the file into the model instead.", it,
          kind_phrase(is.kind)));
    }
    if (family(was.kind) != family(is.kind)) {
      differs(it + " is", kind_phrase(was.kind), kind_phrase(is.kind));
    }
    require<std::string_view>(it + " has the optimizer", EnumNameOptimizerKind(was.row_optimizer),
                              EnumNameOptimizerKind(is.row_optimizer));
    require(it + " has the seed", was.seed, is.seed);
    require(it + " has init_std", was.init_std, is.init_std);
    require(it + " has this many tied names:", was.aliases.size(), is.aliases.size());
    require(it + " is frozen and local, and its hash is", fmt::format("{:016x}", was.hash),
            fmt::format("{:016x}", is.hash));
  }

  const PartHeader& stored_;
  const JobSpec& job_;
};

double read(const Bytes& values, DType dtype, size_t i) {
  if (dtype == DType::Float64) return values.at<double>()[i];
  if (dtype == DType::Float32) return values.at<float>()[i];
  const uint16_t bits = values.at<uint16_t>()[i];
  return dtype == DType::Float16 ? widen_float16(bits) : widen_bfloat16(bits);
}

}  // namespace

std::vector<std::optional<uint32_t>> match_tensors(const PartHeader& stored, const JobSpec& job) {
  return TensorMatcher(stored, job).run();
}

Bytes convert(const Bytes& values, DType from, DType to) {
  if (from == to) return values;
  const Bytes aligned = Bytes::copy_of(values.data(), values.size());
  const size_t count = values.size() / dtype_size(from);
  const auto memory = std::make_shared<std::vector<double>>(count);
  Bytes result(memory, memory->data(), count * dtype_size(to));
  for (size_t i = 0; i < count; ++i) {
    const double value = read(aligned, from, i);
    const auto single = static_cast<float>(value);
    if (to == DType::Float64) {
      result.at<double>()[i] = value;
    } else if (to == DType::Float32) {
      result.at<float>()[i] = single;
    } else {
      result.at<uint16_t>()[i] =
          to == DType::Float16 ? narrow_float16(single) : narrow_bfloat16(single);
    }
  }
  return result;
}

}  // namespace shardstep
