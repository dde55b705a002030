#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdint>
#include <future>
#include <memory>
#include <vector>

#include "common/base/arithmetic.h"
#include "common/memory/bytes.h"
#include "server/embedding/id_index.h"

namespace shardstep {

/// The memory of a TableSet and its snapshots. It only counts: the set evicts when it is over.
/// Thread-safe, and it must outlive its pages and charges.
class RowMemory {
 public:
  /// Each of `maps` may leave most of a page empty.
  RowMemory(uint64_t budget, size_t maps)
      : budget_(budget),
        page_bytes_(std::bit_floor(
            std::clamp<uint64_t>(budget / 32 / std::max<size_t>(maps, 1), 1U << 10U, 1U << 18U))) {}

  /// Counts some bytes for as long as it lives.
  class Charge {
   public:
    explicit Charge(std::atomic<uint64_t>& total) : total_(total) {}
    Charge(const Charge&) = delete;
    Charge& operator=(const Charge&) = delete;
    ~Charge() { set(0); }

    void set(uint64_t bytes) {
      if (bytes != bytes_) total_ += bytes - std::exchange(bytes_, bytes);
    }

   private:
    std::atomic<uint64_t>& total_;
    uint64_t bytes_ = 0;
  };

  uint64_t budget() const { return budget_; }
  /// The same for all tables whose rows fit in it, so that any can reuse a page of another.
  size_t page_bytes() const { return page_bytes_; }

  Bytes take_page(size_t size) {
    struct Page {
      Page(Bytes block, std::atomic<uint64_t>& total) : bytes(std::move(block)), charge(total) {}
      Bytes bytes;
      Charge charge;
    };
    const auto page = std::make_shared<Page>(pool_.take(size), used);
    page->charge.set(size);
    return {page, page->bytes.data(), size};
  }

  /// Has another thread fault in as many pages as `used` has grown by since the last call. A fresh
  /// page costs more than stepping its rows, and one thread does all that. Not thread-safe.
  void prepare_for_growth() {
    constexpr uint64_t kFewest = uint64_t{1} << 20U;
    constexpr uint64_t kMost = uint64_t{64} << 20U;
    const uint64_t now = std::min<uint64_t>(used, budget_);
    const uint64_t growth = now - std::min(now, std::exchange(last_used_, now));
    const uint64_t bytes = std::min({growth, budget_ - now, kMost});
    if (bytes < kFewest) return;
    preparation_ = std::async(std::launch::async, [this, bytes] {
      constexpr size_t kSystemPage = 4096;
      std::vector<Bytes> pages(bytes / page_bytes_);
      for (Bytes& page : pages) {
        page = pool_.take(page_bytes_);
        for (size_t at = 0; at < page.size(); at += kSystemPage) page.data()[at] = {};
      }
    });
  }

  std::atomic<uint64_t> used = 0;
  /// The part of `used` that is copies of rows which changed under a snapshot.
  std::atomic<uint64_t> preserved = 0;

 private:
  uint64_t budget_;
  size_t page_bytes_;
  BytePool pool_;
  uint64_t last_used_ = 0;
  std::future<void> preparation_;
};

/// An array of rows that never moves them. A copy shares the rows.
class RowPages {
 public:
  RowPages(RowMemory& memory, size_t width)
      : memory_(&memory),
        width_(width),
        page_bytes_(round_up(row_bytes(), memory.page_bytes())),
        per_page_(page_bytes_ / row_bytes()) {}

  size_t width() const { return width_; }
  size_t row_bytes() const { return width_ * sizeof(float); }
  size_t rows_per_page() const { return per_page_; }
  size_t capacity() const { return pages_.size() * per_page_; }
  size_t bytes() const { return pages_.size() * page_bytes_; }

  float* operator[](Slot slot) const {
    return pages_[slot / per_page_].at<float>() + slot % per_page_ * width_;
  }

  void grow() { pages_.push_back(memory_->take_page(page_bytes_)); }
  /// Lets go of the pages that the first `rows` do not need.
  void shrink_to(size_t rows) {
    pages_.resize(std::min<size_t>(pages_.size(), divide_up(rows, per_page_)));
  }

 private:
  RowMemory* memory_;
  size_t width_;
  size_t page_bytes_;
  uint32_t per_page_;
  std::vector<Bytes> pages_;
};

}  // namespace shardstep
