#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "storage/checkpoint/part.h"

// A part's header as JSON. To store one more field, add a line to its fields() in part_header.cc.
// A file that lacks a field gives the field's default, so that needs no new format version.

namespace shardstep {

/// The newest. A part has the oldest format that can hold it, so that older releases read it.
constexpr uint64_t kPartFormat = 4;

/// Of each of `progress.states`, only the value's length is in it.
std::string encode_header(const PartHeader& header);

struct DecodedHeader {
  PartHeader header;
  /// The length of each value of `header.progress.states`, which are left empty.
  std::vector<uint64_t> state_bytes;
};

/// `file` is for messages. Throws NewerFormatError or DataError.
DecodedHeader decode_header(std::string_view text, const std::filesystem::path& file);

}  // namespace shardstep
