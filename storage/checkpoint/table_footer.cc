#include "storage/checkpoint/table_footer.h"

#include <xxhash.h>

#include <cstring>
#include <memory>
#include <string>

#include <rocksdb/table.h>

#include "storage/checkpoint/env_files.h"

// In RocksDB's format_version 5 the footer is a checksum type, the handles of the metaindex and the
// index, padding, the version and a magic number. A block is followed by its compression type and
// its checksum.

namespace shardstep {
namespace {

constexpr size_t kFooterBytes = 53;
constexpr std::string_view kVersionAndMagic("\x05\0\0\0\xf7\xcf\xf4\x85\xb7\x41\xe2\x88", 12);
constexpr size_t kBlockTrailerBytes = 5;
constexpr uint64_t kLargestMetaBlock = uint64_t{1} << 20U;
constexpr std::string_view kPropertiesKey = "rocksdb.properties";

/// Gives UINT64_MAX for one that does not end.
uint64_t take_varint(std::string_view& bytes) {
  uint64_t value = 0;
  for (unsigned shift = 0; shift < 64 && !bytes.empty(); shift += 7) {
    const auto byte = static_cast<uint8_t>(bytes.front());
    bytes.remove_prefix(1);
    value |= uint64_t{byte & 0x7fU} << shift;
    if (byte < 0x80) return value;
  }
  return UINT64_MAX;
}

struct Handle {
  /// Takes it off the front of `bytes`.
  explicit Handle(std::string_view& bytes) : offset(take_varint(bytes)), size(take_varint(bytes)) {}

  bool ends_by(uint64_t end) const {
    return offset <= end && size <= end - offset && kBlockTrailerBytes <= end - offset - size;
  }

  uint64_t offset;
  uint64_t size;
};

}  // namespace

std::optional<std::string_view> footer_fault(rocksdb::Env& env, const std::filesystem::path& path) {
  uint64_t size = 0;
  require_ok(env.GetFileSize(path, &size), "read", path);
  if (size == 0) return "the file is empty";
  if (size < kFooterBytes) return "the file is cut short";
  const uint64_t end = size - kFooterBytes;

  std::unique_ptr<rocksdb::RandomAccessFile> file;
  require_ok(env.NewRandomAccessFile(path, &file, {}), "read", path);
  const auto read = [&](uint64_t offset, size_t count) {
    std::string scratch(count, '\0');
    rocksdb::Slice result;
    require_ok(file->Read(offset, count, &result, scratch.data()), "read", path);
    return result.ToString().append(count - result.size(), '\0');
  };
  // Empty unless it is whole.
  const auto read_block = [&](const Handle& handle) -> std::string {
    if (!handle.ends_by(end) || handle.size > kLargestMetaBlock) return {};
    const std::string block = read(handle.offset, handle.size + kBlockTrailerBytes);
    uint32_t checksum = 0;
    std::memcpy(&checksum, &block[handle.size + 1], sizeof checksum);
    const bool whole = block[handle.size] == rocksdb::kNoCompression &&
                       checksum == static_cast<uint32_t>(XXH3_64bits(block.data(), handle.size));
    return whole ? block.substr(0, handle.size) : "";
  };

  const std::string footer = read(end, kFooterBytes);
  if (!footer.ends_with(kVersionAndMagic) || footer.front() != rocksdb::kXXH3) {
    return "the file is cut short, or does not end as a part does";
  }
  std::string_view handles = std::string_view(footer).substr(1);
  const std::string metaindex = read_block(Handle(handles));
  const size_t key = metaindex.find(kPropertiesKey);
  if (!Handle(handles).ends_by(end)) return "it has an impossible length";
  if (key != std::string::npos) {
    std::string_view value = std::string_view(metaindex).substr(key + kPropertiesKey.size());
    if (!read_block(Handle(value)).empty()) return std::nullopt;
  }
  return "a checksum does not match";
}

}  // namespace shardstep
