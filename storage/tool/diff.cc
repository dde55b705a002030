#include <algorithm>
#include <cmath>

#include <fmt/format.h>

#include "common/base/text.h"
#include "storage/tool/numbers.h"
#include "storage/tool/report.h"
#include "storage/tool/selection.h"

namespace shardstep::ckpt {
namespace {

struct Side {
  Json description;
  std::string label;
  Arrays arrays;
};

bool is_file(const std::filesystem::path& path) {
  std::error_code ignored;
  return is_regular_file(path, ignored) ||
         (path.extension() == ".safetensors" && !is_directory(path, ignored));
}

bool is_file(const Selection& selection) {
  return selection.paths.size() == 1 && is_file(selection.paths.front());
}

std::pair<Selection, Selection> two_sides(const Options& options) {
  Selection first = options.selection;
  Selection second = options.against;
  if (second.paths.empty() && first.paths.size() > 1 && is_file(first.paths.back())) {
    second.paths = {first.paths.back()};
    first.paths.pop_back();
  }
  if (second.paths.empty() && !second.job && !second.step) {
    throw UsageError(
        "diff needs something to compare with: a safetensors file, --against, "
        "--against-job or --against-step.");
  }
  if (is_file(first) && first.step) throw UsageError("a file has no --step.");
  if (second.paths.empty()) second.paths = first.paths;
  if (is_file(second) && (second.job || second.step)) {
    throw UsageError("a file has no --against-job or --against-step.");
  }
  if (!second.job) second.job = first.job;
  return {first, second};
}

Side open_side(const Selection& selection, Include include) {
  if (is_file(selection)) {
    const std::string file = selection.paths.front().string();
    return {{{"file", file}}, quote(file), arrays_of(file)};
  }
  const CheckpointPtr checkpoint = open_checkpoint(selection);
  return {describe(*checkpoint), checkpoint->label(), arrays_of(checkpoint, include)};
}

/// A file may hold a tied tensor under any of its names, and a Local tensor not at all.
bool may_be_absent(const Array& array, const Side& other) {
  if (!other.description.contains("file")) return false;
  return !array.open || std::any_of(array.tied.begin(), array.tied.end(),
                                    [&](const auto& name) { return other.arrays.contains(name); });
}

bool is_complex(DType dtype) { return dtype == DType::Complex64 || dtype == DType::Complex128; }

class Comparison {
 public:
  Comparison(const Options& options, const Side& first, const Side& second)
      : options_(options), first_(first), second_(second) {
    for (const auto& [name, array] : first.arrays) {
      if (second.arrays.contains(name)) {
        ++compared_;
        compare(name, array, second.arrays.at(name));
      } else if (!may_be_absent(array, second)) {
        note(name, "only_first", "only in " + first.label);
      }
    }
    for (const auto& [name, array] : second.arrays) {
      if (!first.arrays.contains(name) && !may_be_absent(array, first)) {
        note(name, "only_second", "only in " + second.label);
      }
    }
  }

  Json report() const {
    return {{"same", differences_.empty()},
            {"first", first_.description},
            {"second", second_.description},
            {"compared", compared_},
            {"max_abs_diff", number(static_cast<double>(largest_))},
            {"differences", differences_}};
  }

 private:
  Json& note(const std::string& name, std::string_view kind, const std::string& text) {
    return differences_.emplace_back(Json{{"name", name}, {"kind", kind}, {"message", text}});
  }

  void compare(const std::string& name, const Array& a, const Array& b) {
    for (const std::string& ids : {a.ids, b.ids}) {
      if (!ids.empty() && ids_differ(ids)) {
        note(name, "ids", "its rows have different ids");
        return;
      }
    }
    const bool comparable = is_complex(a.dtype) == is_complex(b.dtype);
    if (a.dtype != b.dtype && (!options_.ignore_dtype || !comparable)) {
      note(name, "dtype", fmt::format("{} against {}", dtype_name(a.dtype), dtype_name(b.dtype)));
    }
    if (a.shape != b.shape) {
      note(name, "shape", format_shape(a.shape) + " against " + format_shape(b.shape));
    } else if (!a.open != !b.open) {
      note(name, "not_stored", "it stays on the workers, so it cannot be compared");
    } else if (!a.open) {
      if (a.hash != b.hash) note(name, "hash", "it stays on the workers, and its hashes differ");
    } else if (comparable) {
      compare_values(name, a, b);
    }
  }

  bool ids_differ(const std::string& ids) const {
    if (!first_.arrays.contains(ids) || !second_.arrays.contains(ids)) return false;
    const Array& a = first_.arrays.at(ids);
    const Array& b = second_.arrays.at(ids);
    return a.shape != b.shape || deviation_of(a, b, 0, 0).count > 0;
  }

  void compare_values(const std::string& name, const Array& a, const Array& b) {
    // Against a 16-bit tensor, a master copy counts as what the model would get from it.
    const bool round = a.dtype == b.dtype && a.stored != b.stored;
    const Deviation deviation = deviation_of(round ? as_in_model(a) : a, round ? as_in_model(b) : b,
                                             options_.atol, options_.rtol);
    if (!is_integer(a.dtype)) largest_ = std::max(largest_, deviation.largest);
    if (deviation.count == 0) return;
    const Json largest = number(static_cast<double>(deviation.largest));
    const uint64_t total = element_count(a.shape) * (is_complex(a.dtype) ? 2 : 1);
    note(name, "values",
         fmt::format("{} of {} differ{}, by up to {}", deviation.count, counted(total, "value"),
                     deviation.count == 1 ? "s" : "", cell(largest)))
        .update(Json{{"count", deviation.count},
                     {"first_index", or_null(deviation.first)},
                     {"max_abs_diff", largest}});
  }

  const Options& options_;
  const Side& first_;
  const Side& second_;
  uint64_t compared_ = 0;
  Number largest_ = 0;
  Json differences_ = Json::array();
};

void print_diff(const Json& report, const Side& first, const Side& second) {
  for (const Json& difference : report["differences"]) {
    fmt::print("{}: {}\n", cell(difference["name"]), cell(difference["message"]));
  }
  fmt::print("{} and {} {}: {} compared, largest difference {}\n", first.label, second.label,
             report["same"] ? "are the same" : "differ", counted(report["compared"], "tensor"),
             cell(report["max_abs_diff"]));
}

}  // namespace

int diff(const Options& options) {
  for (const double tolerance : {options.atol, options.rtol}) {
    if (!std::isfinite(tolerance) || tolerance < 0) {
      throw UsageError(fmt::format("a tolerance must be 0 or more, and it is {}.", tolerance));
    }
  }
  const auto [one, other] = two_sides(options);
  const Include include{.transient = !is_file(one) && !is_file(other),
                        .optimizer = options.optimizer};
  const Side first = open_side(one, include);
  const Side second = open_side(other, include);
  const Json report = Comparison(options, first, second).report();
  options.json ? print_json(report) : print_diff(report, first, second);
  return report["same"] ? 0 : 1;
}

}  // namespace shardstep::ckpt
