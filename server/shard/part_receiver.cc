#include "server/shard/part_receiver.h"

#include "server/protocol/checkpoint_ref.h"

namespace shardstep {

void answer_written(ServerContext& server, const std::string& job, Peer to, Epoch epoch,
                    const std::shared_ptr<const void>& owner, FolderWork work) {
  const auto answer = std::make_shared<msg::Written>();
  auto run = [answer, folder = server.folder_of(job), work = std::move(work)] {
    *answer = work(folder);
  };
  auto reply = [&server, to, epoch, answer](const IoTask::Outcome& failure) {
    if (failure) answer->error = failure->what();
    server.effects.sends.push_back({to, Message(epoch, std::move(*answer))});
  };
  server.effects.io_tasks.push_back(
      {checkpoint_lane(job), std::move(run), std::move(reply), owner});
}

FolderWork PartReceiver::write(const msg::WritePart& request, Bytes piece) const {
  const CheckpointName name = name_of(request.name);
  expect(request.shard < name.shards && name.shards <= limits::kServers, "a part cannot exist");
  return [parts = parts_, request, name, piece = std::move(piece)](const JobFolder& folder) {
    std::optional<IncomingPart>& part = (*parts)[request.shard];
    try {
      if (request.offset == 0) {
        part.reset();
        if (request.unless_present && has_part(folder, name, request.shard))
          return msg::Written{.is_present = true};
        part.emplace(folder, name, request.shard);
      }
      expect(part && part->continues_with(name, request.shard, request.offset),
             "a piece of a part is out of turn");
      part->append(piece);
      if (!request.is_last) return msg::Written();
      part->finish();
    } catch (...) {
      part.reset();
      throw;
    }
    part.reset();
    return msg::Written();
  };
}

std::function<void()> PartReceiver::discard() const {
  return [parts = parts_] { parts->clear(); };
}

}  // namespace shardstep
