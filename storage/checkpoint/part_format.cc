#include "storage/checkpoint/part_format.h"

#include <xxhash.h>

#include <bit>

#include <rocksdb/table.h>

#include "common/job/placement.h"

namespace shardstep {
namespace {

static_assert(std::endian::native == std::endian::little);
static_assert(sizeof(Section) == 24, "Sections are stored as they lie in memory.");

void put_big_endian(char* out, uint64_t value, size_t bytes) {
  for (size_t i = bytes; i-- > 0; value >>= 8U) out[i] = static_cast<char>(value);
}

uint64_t big_endian(std::string_view bytes) {
  uint64_t value = 0;
  for (const char byte : bytes) value = value << 8U | static_cast<uint8_t>(byte);
  return value;
}

}  // namespace

Place start_of(uint32_t tensor, int array) {
  if (array == kRows) return {Record::kRows, tensor};
  return {Record::kRun, tensor, static_cast<uint8_t>(array + 1)};
}

Key::Key(const Place& place) {
  bytes_[0] = static_cast<char>(place.record);
  put_big_endian(&bytes_[1], place.item, 4);
  bytes_[5] = static_cast<char>(place.array);
  put_big_endian(&bytes_[6], place.first, 8);
}

Key::Key(const Place& place, std::string_view value, uint64_t salt) : Key(place) {
  const uint64_t seed = XXH3_64bits_withSeed(bytes_.data(), kPlaceBytes, salt);
  put_big_endian(&bytes_[kPlaceBytes], XXH3_64bits_withSeed(value.data(), value.size(), seed), 8);
}

Place Key::place_in(std::string_view bytes) {
  return {static_cast<Record>(bytes[0]), static_cast<uint32_t>(big_endian(bytes.substr(1, 4))),
          static_cast<uint8_t>(bytes[5]), big_endian(bytes.substr(6, 8))};
}

uint64_t Key::checksum() const { return big_endian(bytes().substr(kPlaceBytes)); }

rocksdb::Options table_options(rocksdb::Env& env) {
  rocksdb::BlockBasedTableOptions table;
  table.format_version = 5;
  table.checksum = rocksdb::kXXH3;
  table.no_block_cache = true;
  // Each value has a block to itself and its exact key in the index, so a seek touches no other
  // value, and damage is laid to the right tensor.
  table.block_size = 1;
  table.index_shortening = rocksdb::BlockBasedTableOptions::IndexShorteningMode::kNoShortening;

  rocksdb::Options options;
  options.env = &env;
  options.table_factory.reset(rocksdb::NewBlockBasedTableFactory(table));
  options.compression = rocksdb::kNoCompression;
  options.use_fsync = true;
  options.advise_random_on_open = false;
  options.allow_fallocate = false;
  // Larger blocks skip the buffer, and the disk starts on them while the next are made.
  options.writable_file_max_buffer_size = size_t{64} << 10U;
  options.bytes_per_sync = size_t{4} << 20U;
  return options;
}

bool run_fits(const JobSpec& spec, uint32_t tensor, int array, uint64_t first, uint64_t bytes) {
  return tensor < spec.tensors.size() && array >= kWeights && array < int{kStoredArrays} &&
         run_fits(spec.tensors[tensor], first, bytes);
}

bool run_fits(const TensorSpec& tensor, uint64_t first, uint64_t bytes) {
  if (has_rows(tensor) || tensor.kind == TensorKind::Local) return false;
  const size_t size = dtype_size(wire_dtype(tensor));
  const uint64_t count = bytes / size;
  const uint64_t total = element_count(tensor);
  return count > 0 && bytes % size == 0 && first % kBlockElements == 0 && first < total &&
         count <= total - first && (count % kBlockElements == 0 || first + count == total);
}

}  // namespace shardstep
