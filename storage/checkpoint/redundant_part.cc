#include "storage/checkpoint/redundant_part.h"

#include <algorithm>
#include <exception>

#include <fmt/format.h>

#include "common/base/text.h"

namespace shardstep {

template <typename Read>
auto RedundantPart::with_fallback(size_t& copy, Read read) const {
  std::exception_ptr failure;
  std::vector<std::pair<std::filesystem::path, std::string>> faults;
  for (;; copy = (copy + 1) % copies_.size()) {
    const std::filesystem::path& folder = copies_[copy].folder.path();
    try {
      auto result = read();
      for (const auto& [faulty, text] : faults) {
        if (warn_ && reported_.insert(faulty).second)
          warn_(fmt::format("{} The copy in {} is read instead.", text, quote(folder.string())));
      }
      return result;
    } catch (const DataError& error) {
      if (!failure || dynamic_cast<const DamageError*>(&error) == nullptr)
        failure = std::current_exception();
      faults.emplace_back(folder, error.what());
      if (faults.size() == copies_.size()) std::rethrow_exception(failure);
    }
  }
}

template <typename Piece>
Stream<Piece> RedundantPart::stream(std::function<Stream<Piece>(const PartReader&)> open) const {
  return [this, open = std::move(open), next = Stream<Piece>(), copy = size_t{0},
          given = uint64_t{0}]() mutable {
    return with_fallback(copy, [&] {
      Stream<Piece> source = std::exchange(next, nullptr);
      if (!source) {
        // Copies have the same bytes, and so the same pieces.
        source = open(*reader_of(copy));
        for (uint64_t i = 0; i < given; ++i) source();
      }
      std::optional<Piece> piece = source();
      next = std::move(source);
      ++given;
      return piece;
    });
  };
}

RedundantPart::RedundantPart(const CheckpointName& name, std::vector<Copy> copies,
                             const std::function<void(const Copy&, const PartHeader&)>& check,
                             Warn warn)
    : name_(name), copies_(std::move(copies)), warn_(std::move(warn)) {
  size_t first = 0;
  open_ = with_fallback(first, [&] { return reader_of(first); });
  std::swap(copies_.front(), copies_[first]);
  check(copies_.front(), open_->header());
  for (size_t copy = first + 1; copy < copies_.size(); ++copy) {
    std::shared_ptr<const PartReader> spare;
    try {
      spare = reader_of(copy);
    } catch (const DataError&) {
      continue;  // It matters only if the first fails too.
    }
    check(copies_[copy], spare->header());
  }
}

std::shared_ptr<const PartReader> RedundantPart::reader_of(size_t copy) const {
  if (copy == 0 && open_) return open_;
  return std::make_shared<const PartReader>(copies_[copy].folder, name_, copies_[copy].shard,
                                            PartReader::States::kSkip);
}

Stream<Run> RedundantPart::runs(uint32_t tensor, int array) const {
  return stream<Run>([=](const PartReader& reader) { return reader.runs(tensor, array); });
}

Stream<StoredRows> RedundantPart::rows(uint32_t tensor) const {
  return stream<StoredRows>([=](const PartReader& reader) { return reader.rows(tensor); });
}

std::string RedundantPart::state_value(size_t index) const {
  size_t copy = 0;
  return with_fallback(copy, [&] { return reader_of(copy)->state_value(index); });
}

}  // namespace shardstep
