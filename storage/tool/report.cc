#include "storage/tool/report.h"

#include <algorithm>
#include <cmath>
#include <ctime>

#include <fmt/chrono.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "common/base/text.h"

namespace shardstep::ckpt {
namespace {

size_t characters_in(std::string_view text) {
  return std::count_if(text.begin(), text.end(),
                       [](char byte) { return (static_cast<uint8_t>(byte) & 0xc0U) != 0x80; });
}

}  // namespace

void say(const std::string& text) { fmt::print(stderr, "shardstep-ckpt: {}\n", text); }

void warn(const std::string& text) { say("warning: " + text); }

void print_json(const Json& report) {
  fmt::print("{}\n", report.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace));
}

Json number(double value) {
  if (std::isnan(value)) return "nan";
  return std::isfinite(value) ? Json(value) : Json(fmt::to_string(value));
}

std::string format_time(int64_t time_ms) {
  return fmt::format("{:%Y-%m-%dT%H:%M:%S}Z", fmt::gmtime(std::time_t{time_ms / 1000}));
}

Json describe(const CheckpointReader& checkpoint) {
  const PartHeader& header = checkpoint.header();
  return {{"job", header.spec.name},
          {"step", header.name.step},
          {"serial", header.name.serial},
          {"shards", header.name.shards},
          {"time", format_time(header.time_ms)}};
}

std::string cell(const Json& value) {
  if (value.is_null()) return "-";
  if (value.is_string()) return printable(value.get<std::string>());
  if (value.is_number_float()) return fmt::format("{:.6g}", value.get<double>());
  if (!value.is_array()) return value.dump();
  std::vector<std::string> cells;
  for (const Json& element : value) cells.push_back(cell(element));
  return fmt::format("[{}]", fmt::join(cells, ", "));
}

std::string counted(uint64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

void print_table(const Json& rows, const std::vector<std::string>& columns) {
  std::vector<std::vector<std::string>> lines = {columns};
  for (const Json& row : rows) {
    std::vector<std::string>& line = lines.emplace_back();
    for (const std::string& column : columns) line.push_back(cell(row.value(column, Json())));
  }
  std::vector<size_t> widths(columns.size());
  for (const auto& line : lines) {
    for (size_t i = 0; i < line.size(); ++i)
      widths[i] = std::max(widths[i], characters_in(line[i]));
  }
  for (const auto& line : lines) {
    std::string text;
    for (size_t i = 0; i + 1 < line.size(); ++i) {
      text.append(line[i]).append(widths[i] - characters_in(line[i]) + 2, ' ');
    }
    fmt::print("{}{}\n", text, line.back());
  }
}

}  // namespace shardstep::ckpt
