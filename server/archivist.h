#pragma once

#include <functional>
#include <memory>

#include "server/outbox.h"
#include "server/restore/assembler.h"

namespace shardstep {

/// Does on disk what a shard's coordinator asks of it, as errands, and sends the answers.
class Archivist {
 public:
  /// `out` must outlive it.
  Archivist(const Outbox& out, Share share, Peer coordinator);

  void survey() const;
  void load(const msg::Load& request);
  void add(const msg::Move& move, Bytes values);
  /// Hands what was loaded to `install`, if it is whole.
  void seal(std::function<void(Contents)> install);

  void save(const msg::Save& request, Contents contents) const;
  void mark(const msg::Mark& request) const;

 private:
  /// Runs `work` with the job's folder, in the job's lane.
  void errand(std::function<void(const JobFolder&)> work,
              std::function<void(const Errand::Outcome&)> then) const;
  void answer_saved(const Errand::Outcome& failure) const;
  /// Answers with the damage. A failure that no older checkpoint would mend ends the run.
  void answer_unloadable(const Error& failure) const;

  const Outbox& out_;
  Share share_;
  Peer coordinator_;
  /// Between Load and Seal. Only errands use it.
  std::shared_ptr<Assembler> assembler_;
  std::vector<std::pair<msg::Move, Bytes>> moved_here_;
};

}  // namespace shardstep
