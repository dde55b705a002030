#include <algorithm>
#include <array>

#include <fmt/format.h>

#include "common/base/text.h"
#include "storage/tool/numbers.h"
#include "storage/tool/report.h"
#include "storage/tool/selection.h"

namespace shardstep::ckpt {
namespace {

// In the order of TensorKind.
constexpr std::array kKindNames = {"parameter", "frozen", "buffer", "local",
                                   "sparse",    "table",  "state"};

Json element(const Array& array, Number value) {
  return is_integer(array.stored) ? Json(static_cast<int64_t>(value))
                                  : number(static_cast<double>(value));
}

/// The figures are null for a Local tensor, which has no `statistics`.
Json describe_array(const std::string& name, const Array& array,
                    const std::optional<Statistics>& statistics) {
  const Statistics figures = statistics.value_or(Statistics());
  const bool any = figures.finite > 0;
  return {{"name", name},
          {"shape", array.shape},
          {"dtype", dtype_name(array.dtype)},
          {"norm", statistics ? number(static_cast<double>(figures.norm)) : Json()},
          {"mean", any ? number(static_cast<double>(figures.mean)) : Json()},
          {"min", any ? element(array, figures.min) : Json()},
          {"max", any ? element(array, figures.max) : Json()},
          {"non_finite", statistics ? Json(figures.non_finite) : Json()}};
}

Json first_values(const Array& array, size_t count) {
  Json values = Json::array();
  for (const Number value : first_numbers(array, count)) values.push_back(element(array, value));
  return values;
}

Json histogram(const Array& array, const Statistics& statistics, size_t bins) {
  const std::vector<uint64_t> counts = histogram_of(array, statistics, bins);
  const auto edge = [&](size_t i) {
    return static_cast<double>(statistics.min +
                               (statistics.max - statistics.min) * i / counts.size());
  };
  Json rows = Json::array();
  for (size_t i = 0; i < counts.size(); ++i) {
    rows.push_back({{"from", edge(i)}, {"to", edge(i + 1)}, {"count", counts[i]}});
  }
  return rows;
}

/// With --tensor it is described in full.
Json describe_tensor(const CheckpointPtr& checkpoint, uint32_t tensor, const Options& options) {
  const TensorSpec& spec = checkpoint->tensors()[tensor];
  const TensorArrays arrays = arrays_of(checkpoint, tensor);
  std::optional<Statistics> statistics;
  if (arrays.weights.open) statistics = statistics_of(arrays.weights);
  Json report = describe_array(spec.name, arrays.weights, statistics);
  report["kind"] = kKindNames.at(static_cast<size_t>(spec.kind));
  report["aliases"] = spec.aliases;
  report["transient"] = spec.transient;
  if (!options.tensor || !statistics) return report;

  report["values"] = first_values(arrays.weights, options.values);
  if (arrays.ids) report["ids"] = first_values(*arrays.ids, options.values);
  report["histogram"] = histogram(arrays.weights, *statistics, options.bins);
  report["optimizer_steps"] = arrays.steps;
  Json& state = report["optimizer_state"] = Json::array();
  for (const auto& [name, array] : arrays.state) {
    state.push_back(describe_array(name, array, statistics_of(array)));
    state.back()["values"] = first_values(array, options.values);
  }
  return report;
}

uint32_t tensor_named(const CheckpointReader& checkpoint, const std::string& name) {
  for (uint32_t tensor = 0; tensor < checkpoint.tensors().size(); ++tensor) {
    const TensorSpec& spec = checkpoint.tensors()[tensor];
    if (spec.name == name || std::count(spec.aliases.begin(), spec.aliases.end(), name) > 0) {
      return tensor;
    }
  }
  throw UsageError(fmt::format("{} has no tensor {}. Without --tensor, show lists them.",
                               checkpoint.label(), quote(name)));
}

Json describe_job(const CheckpointReader& checkpoint) {
  const PartHeader& header = checkpoint.header();
  Json report = describe(checkpoint);
  report["imported"] = header.imported;
  if (header.imported) return report;
  report["optimizer"] = EnumNameOptimizerKind(header.spec.optimizer);
  const Mode mode = header.spec.mode;
  report["mode"] = mode == Mode::Async ? "async" : mode == Mode::Local ? "local" : "sync";
  report["world_size"] = header.spec.world_size;
  Json groups = Json::array();
  for (const Hyperparameters& settings : header.progress.groups) {
    Json& group = groups.emplace_back();
    for (const auto& [name, value] : fields_of(settings)) group[std::string(name)] = number(value);
  }
  report["groups"] = std::move(groups);
  Json& states = report["states"] = Json::array();
  for (const NamedState& state : header.progress.states) {
    states.push_back({{"name", state.name}, {"rank", state.rank}});
  }
  return report;
}

void print_details(const Json& tensor) {
  if (!tensor["aliases"].empty()) fmt::print("\ntied to: {}\n", cell(tensor["aliases"]));
  if (!tensor.contains("values")) return fmt::print("\nIts values stay on the workers.\n");
  fmt::print("\nfirst values: {}\n", cell(tensor["values"]));
  if (tensor.contains("ids")) fmt::print("first ids: {}\n", cell(tensor["ids"]));

  constexpr uint64_t kLongestBar = 40;
  Json bins = tensor["histogram"];
  uint64_t most = 1;
  for (const Json& bin : bins) most = std::max(most, bin["count"].get<uint64_t>());
  for (Json& bin : bins) {
    bin["share"] = std::string((bin["count"].get<uint64_t>() * kLongestBar + most - 1) / most, '#');
  }
  fmt::print("\n");
  if (!bins.empty()) print_table(bins, {"from", "to", "count", "share"});
  if (tensor["optimizer_state"].empty()) return;
  fmt::print("\noptimizer state after {}:\n", counted(tensor["optimizer_steps"], "update"));
  print_table(tensor["optimizer_state"], {"name", "shape", "norm", "min", "max", "non_finite"});
}

void print_show(const CheckpointReader& checkpoint, const Json& report, bool in_full) {
  fmt::print("{}, saved {} on {}\n", checkpoint.label(), cell(report["time"]),
             counted(report["shards"], "shard"));
  if (report["imported"]) {
    fmt::print("imported, and not yet trained\n\n");
  } else {
    Json rates = Json::array();
    for (const Json& group : report["groups"]) rates.push_back(group["lr"]);
    const bool on_workers = steps_on_workers(checkpoint.header().spec);
    fmt::print(
        "{}, lr {}, {}, {}\n\n", on_workers ? "stepped on the workers" : cell(report["optimizer"]),
        cell(rates), cell(report["mode"]),
        (report["mode"] == "local" ? "up to " : "") + counted(report["world_size"], "worker"));
  }
  print_table(report["tensors"],
              {"name", "shape", "dtype", "kind", "norm", "min", "max", "non_finite"});
  if (in_full) print_details(report["tensors"][0]);
}

}  // namespace

int show(const Options& options) {
  const CheckpointPtr checkpoint = open_checkpoint(options.selection);
  Json report = describe_job(*checkpoint);
  Json& tensors = report["tensors"] = Json::array();
  if (options.tensor) {
    const uint32_t tensor = tensor_named(*checkpoint, *options.tensor);
    tensors.push_back(describe_tensor(checkpoint, tensor, options));
  } else {
    for (uint32_t tensor = 0; tensor < checkpoint->tensors().size(); ++tensor) {
      tensors.push_back(describe_tensor(checkpoint, tensor, options));
    }
  }
  options.json ? print_json(report) : print_show(*checkpoint, report, options.tensor.has_value());
  return 0;
}

}  // namespace shardstep::ckpt
