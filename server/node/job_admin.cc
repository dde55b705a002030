#include "server/node/job_admin.h"

#include "server/node/job_list.h"
#include "storage/job_folder.h"

namespace shardstep {
namespace {

template <typename Answer, typename Work>
void answer_with(Host& host, Peer from, std::string lane, Work work) {
  constexpr int kMostUnanswered = 64;
  if (host.admin_ticket.use_count() > kMostUnanswered) {
    throw UnavailableError("the server has too many requests waiting for its disk. Try again.");
  }
  const auto answer = std::make_shared<Answer>();
  auto reply = [&host, from, answer, ticket = host.admin_ticket](const Errand::Outcome& failure) {
    host.effects.sends.push_back(
        {from, failure ? Message({}, to_failure(*failure)) : Message({}, std::move(*answer))});
  };
  host.effects.errands.push_back(
      {std::move(lane), [answer, work] { *answer = work(); }, std::move(reply), answer});
}

}  // namespace

void list_jobs(Host& host, Peer from, std::map<std::string, msg::JobInfo> running) {
  auto list = [dir = host.data_dir, running = std::move(running)] {
    msg::Jobs answer{.jobs = describe_jobs({dir})};
    auto unsaved = running;
    for (msg::JobInfo& job : answer.jobs) {
      const auto live = unsaved.extract(job.name);
      job.running = !live.empty();
      job.in_use = job.running && live.mapped().in_use;
    }
    for (const auto& [name, job] : unsaved) answer.jobs.push_back(job);
    return answer;
  };
  answer_with<msg::Jobs>(host, from, "listing", std::move(list));
}

void delete_job(Host& host, Peer from, const std::string& name) {
  answer_with<msg::Deleted>(host, from, checkpoint_lane(name),
                            [folder = JobFolder(host.data_dir, name, host.env)] {
                              return msg::Deleted{.found = folder.remove()};
                            });
}

}  // namespace shardstep
