#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "common/base/clock.h"

namespace shardstep {

/// `text` with control characters escaped, so that what a peer or a file says is safe to print.
std::string printable(std::string_view text);

/// printable(), in double quotes.
std::string quote(std::string_view text);

bool is_utf8(std::string_view text);

/// Without the white space and the byte order mark that an editor or a template leaves around it.
std::string_view trim(std::string_view text);

/// "rank 2", "ranks 2 and 3", "ranks 0, 1, 2, 3, 4, 5, 6, 7 and 12 more".
std::string list_ranks(std::span<const uint32_t> ranks);

/// "512 B", "1.5 GiB".
std::string format_bytes(uint64_t bytes);

/// "0.5 s", "60 s".
std::string format_duration(Duration duration);

/// "[64, 3, 7, 7]".
std::string format_shape(std::span<const int64_t> shape);

/// The text for the current errno.
std::string errno_text();

}  // namespace shardstep
