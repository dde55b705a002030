#include "server/node/job_admin.h"

#include "storage/checkpoint/catalog.h"
#include "storage/checkpoint/job_folder.h"
#include "storage/transfer/shared_files.h"

namespace shardstep {
void answer_with(ServerContext& server, Peer from, std::string lane,
                 std::function<Message()> work) {
  constexpr int kMostUnanswered = 64;
  if (server.admin_ticket.use_count() > kMostUnanswered) {
    throw UnavailableError("the server has too many requests waiting for its disk. Try again.");
  }
  const auto answer = std::make_shared<Message>(Epoch::kNone, msg::Failure{});
  auto reply = [&server, from, answer,
                ticket = server.admin_ticket](const IoTask::Outcome& failure) {
    server.effects.sends.push_back(
        {from, failure ? Message({}, to_failure(*failure)) : std::move(*answer)});
  };
  server.effects.io_tasks.push_back({std::move(lane),
                                     [answer, work = std::move(work)] { *answer = work(); },
                                     std::move(reply), answer});
}

void list_jobs(ServerContext& server, Peer from, std::map<std::string, msg::JobInfo> running) {
  auto list = [dir = server.data_dir, running = std::move(running), records = server.records] {
    msg::Jobs answer{.jobs = describe_jobs({dir})};
    auto unsaved = running;
    for (msg::JobInfo& job : answer.jobs) {
      const auto live = unsaved.extract(job.name);
      job.running = !live.empty();
      job.in_use = job.running && live.mapped().in_use;
      if (!job.running) continue;
      job.current_step = live.mapped().current_step;
      job.workers = live.mapped().workers;
    }
    for (const auto& [name, job] : unsaved) answer.jobs.push_back(job);
    add_records(answer.jobs, records);
    return Message({}, std::move(answer));
  };
  answer_with(server, from, "listing", std::move(list));
}

void delete_job(ServerContext& server, Peer from, const std::string& name) {
  answer_with(server, from, checkpoint_lane(name), [folder = server.folder_of(name)] {
    return Message({}, msg::Deleted{.found = folder.remove()});
  });
  server.records.erase(name);
  server.damaged_parts.erase(name);
}

void list_files(ServerContext& server, Peer from, const msg::ListFiles& request) {
  answer_with(server, from, "reading", [files = SharedFiles(server.data_dir, server.env), request] {
    return Message({}, files.list(request));
  });
}

void read_file(ServerContext& server, Peer from, const msg::ReadFile& request) {
  answer_with(server, from, "reading", [files = SharedFiles(server.data_dir, server.env), request] {
    const std::optional<Bytes> bytes = files.read(request);
    return Message({}, msg::FileData{.found = bytes.has_value()}, bytes.value_or(Bytes()));
  });
}

}  // namespace shardstep
