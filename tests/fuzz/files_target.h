#pragma once

#include <string>

namespace shardstep::fuzz {

/// The first byte of an input of kFiles.
enum class FileKind : char {
  /// A part's places and values, which are then written with the right checksums.
  kRecords,
  /// The same for shard 0 of 2, beside a sound shard 1.
  kRecordsOfTwo,
  /// A part as it is on disk.
  kPart,
  /// Its JSON, a zero byte and its data. The length in front is filled in.
  kSafetensorsTable,
  kSafetensors,
  kServerJson,
  /// Gzipped or not.
  kIdx,
  kCount
};

/// Valid inputs of kind kRecords.
std::string records_of_a_job();
std::string records_of_an_import();

}  // namespace shardstep::fuzz
