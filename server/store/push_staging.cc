#include "server/store/push_staging.h"

#include <algorithm>

namespace shardstep {
namespace {

uint64_t version_of(uint32_t attempt, uint32_t revision) {
  return revision == 0 ? 0 : uint64_t{attempt} << 32U | revision;
}

}  // namespace

PushStaging::PushStaging(size_t chunks, size_t slots)
    : slots_(slots), entries_(chunks * slots), missing_(chunks) {}

bool PushStaging::add(uint32_t chunk, uint32_t slot, const msg::Push& push, Bytes payload) {
  Entry& staged = entry(chunk, slot);
  const Version version = version_of(push.attempt, push.revision);
  if (version <= staged.held || (staged.wanted != 0 && version != staged.wanted)) return false;
  staged.held = version;
  replace_payload(staged, std::move(payload));
  return staged.wanted != 0 && --missing_[chunk] == 0;
}

Bytes PushStaging::replace_payload(Entry& staged, Bytes payload) {
  bytes_ += payload.size() - staged.payload.size();
  return std::exchange(staged.payload, std::move(payload));
}

std::vector<uint32_t> PushStaging::decide(const msg::Decision& decision) {
  std::vector<uint32_t> complete;
  for (uint32_t chunk = 0; chunk < missing_.size(); ++chunk) {
    for (const msg::Contribution& contribution : decision.contributions) {
      Entry& staged = entry(chunk, contribution.slot);
      if (staged.held == kTaken) continue;
      staged.wanted = version_of(contribution.attempt, contribution.revisions[chunk]);
      if (staged.wanted == 0 || staged.wanted == staged.held) continue;
      expect(staged.held < staged.wanted, "a worker pushed a chunk again after its commit");
      ++missing_[chunk];
    }
    if (missing_[chunk] == 0) complete.push_back(chunk);
  }
  return complete;
}

bool PushStaging::outdates(const msg::Decision& decision) {
  for (uint32_t chunk = 0; chunk < missing_.size(); ++chunk) {
    for (const msg::Contribution& contribution : decision.contributions) {
      const Version held = entry(chunk, contribution.slot).held;
      if (held != kTaken && held > version_of(contribution.attempt, UINT32_MAX)) return true;
    }
  }
  return false;
}

void PushStaging::undecide() {
  for (Entry& staged : entries_) staged.wanted = 0;
  std::fill(missing_.begin(), missing_.end(), 0);
}

std::vector<Bytes> PushStaging::take(uint32_t chunk, const msg::Decision& decision) {
  std::vector<Bytes> payloads;
  for (const msg::Contribution& contribution : decision.contributions) {
    Entry& staged = entry(chunk, contribution.slot);
    payloads.push_back(staged.wanted == 0 ? Bytes() : staged.payload);
    if (!decision.provisional) replace_payload(staged, {});
  }
  return payloads;
}

Bytes PushStaging::take_for_good(uint32_t chunk, const msg::Contribution& contribution) {
  Entry& staged = entry(chunk, contribution.slot);
  const Version wanted = version_of(contribution.attempt, contribution.revisions[chunk]);
  expect(wanted == 0 || wanted == staged.held, "a slot was delivered without its gradient");
  staged.held = kTaken;
  Bytes payload = replace_payload(staged, {});
  return wanted == 0 ? Bytes() : payload;
}

std::optional<uint32_t> PushStaging::late_slot() const {
  const auto late = std::find_if(entries_.begin(), entries_.end(),
                                 [](const Entry& staged) { return staged.wanted > staged.held; });
  if (late == entries_.end()) return std::nullopt;
  return static_cast<uint32_t>((late - entries_.begin()) % slots_);
}

void PushStaging::clear() {
  std::fill(entries_.begin(), entries_.end(), Entry());
  bytes_ = 0;
  std::fill(missing_.begin(), missing_.end(), 0);
}

}  // namespace shardstep
