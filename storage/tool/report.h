#pragma once

#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include "storage/checkpoint/checkpoint.h"

// A command builds its report as JSON, and prints that or a text made from it.

namespace shardstep::ckpt {

using Json = nlohmann::ordered_json;

/// A line on standard error.
void say(const std::string& text);
void warn(const std::string& text);

/// In ASCII, so that no name can reach a terminal as a control code.
void print_json(const Json& report);

template <typename T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

/// JSON has no numbers for "nan", "inf" and "-inf", so those are strings.
Json number(double value);

/// "2026-03-01T12:00:00Z".
std::string format_time(int64_t time_ms);

/// Its job, step, serial, shards and time.
Json describe(const CheckpointReader& checkpoint);

/// A value as safe text: "-" for null, and six digits of a float.
std::string cell(const Json& value);

/// "1 tensor", "2 tensors".
std::string counted(uint64_t count, std::string_view noun);

/// Prints one line for each object of `rows`, under `columns`, which are their keys.
void print_table(const Json& rows, const std::vector<std::string>& columns);

}  // namespace shardstep::ckpt
