#pragma once

#include "shardstep/error.h"

// The reasons for which stored data cannot be used. Only a DamageError lets a caller give it up.

namespace shardstep {

/// A checksum fails, or a file is malformed or gone. Trying again would not help.
class DamageError : public DataError {
 public:
  using DataError::DataError;
};

/// The system refused or failed an operation, which says nothing about the file's contents.
class IoError : public DataError {
 public:
  using DataError::DataError;
};

/// A file is whole, but a later release wrote it.
class NewerFormatError : public DataError {
 public:
  using DataError::DataError;
};

}  // namespace shardstep
