#include "deploy/cli/status.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <future>
#include <thread>

#include <fmt/chrono.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "common/base/text.h"
#include "common/job/staleness.h"
#include "common/net/server_connection.h"
#include "common/os/posix.h"
#include "server/monitoring/reports.h"
#include "shardstep/error.h"

namespace shardstep {
namespace {

using Report = nlohmann::ordered_json;

struct ServerAnswer {
  std::string address;
  /// Null unless the code is 0.
  Report report;
  int code = 0;
  std::string error;
};

ServerAnswer ask_one(const Address& server, const AskStatus& ask, bool timeline) {
  ServerAnswer answer = {.address = server.str()};
  try {
    Report report = Report::parse(ask(server, timeline), nullptr, false);
    if (!report.contains(timeline ? "traceEvents" : "jobs") ||
        (!timeline && report["format"] != kStatusFormat)) {
      throw ProtocolError(fmt::format(
          "server {} reports in a format that this command does not know. Use the same version.",
          answer.address));
    }
    answer.report = std::move(report);
  } catch (const Error& error) {
    answer.code = error.exit_code();
    answer.error = error.what();
  }
  return answer;
}

/// All at once, so that servers that are down cost one timeout between them.
std::vector<ServerAnswer> ask_all(const std::vector<Address>& servers, const AskStatus& ask,
                                  bool timeline) {
  std::vector<std::future<ServerAnswer>> pending;
  pending.reserve(servers.size());
  for (const Address& server : servers) {
    pending.push_back(std::async(std::launch::async, ask_one, server, std::cref(ask), timeline));
  }
  std::vector<ServerAnswer> answers;
  answers.reserve(servers.size());
  for (auto& answer : pending) answers.push_back(answer.get());
  return answers;
}

int first_failure(const std::vector<ServerAnswer>& answers) {
  for (const ServerAnswer& answer : answers) {
    if (answer.code != 0) return answer.code;
  }
  return 0;
}

/// False for jobs that only share a name, on servers of different clusters.
bool is_same_job(const Report& a, const Report& b) {
  const Report& seen = a.at("shards_seen");
  const Report& more = b.at("shards_seen");
  return a.at("name") == b.at("name") && a.at("replicas") == b.at("replicas") &&
         !(a.at("coordinator_seen") == true && b.at("coordinator_seen") == true) &&
         std::find_first_of(seen.begin(), seen.end(), more.begin(), more.end()) == seen.end();
}

/// One server's view of a job, with what it does for that job under its address.
Report located(Report view, const std::string& address) {
  // A server of an earlier release has none of these.
  view.emplace("replicas", 1);
  view.emplace("backups", Report::array());
  view.emplace("parked", Report::array());
  view.emplace("election", nullptr);
  const Report role = {{"address", address},
                       {"coordinator", view.at("coordinator_seen")},
                       {"serves", view.at("shards_seen")},
                       {"backups", view.at("backups")},
                       {"parked", view.at("parked")}};
  view["roles"] = Report::array({role});
  return view;
}

void add_view(Report& job, Report view) {
  Report roles = job.at("roles");
  roles.push_back(view.at("roles").front());
  if (view.at("coordinator_seen") == true) std::swap(job, view);
  job["roles"] = std::move(roles);
  // Of two elections, that of the earlier server goes ahead.
  if (job.at("election").is_null()) job["election"] = view.at("election");
  for (const char* field : {"received_bytes", "sent_bytes", "reserved_bytes"}) {
    job[field] = job.at(field).get<uint64_t>() + view.at(field).get<uint64_t>();
  }
  for (const char* field : {"shards_seen", "backups", "parked"}) {
    Report& shards = job.at(field);
    shards.insert(shards.end(), view.at(field).begin(), view.at(field).end());
    std::sort(shards.begin(), shards.end());
  }
  if (const Report& more = view.at("waiting_for"); !more.is_null()) {
    Report& reason = job.at("waiting_for");
    reason = (reason.is_null() ? "" : reason.get<std::string>() + "; ") + more.get<std::string>();
  }
}

Report merge_answers(const std::vector<ServerAnswer>& answers) {
  auto servers = Report::array();
  auto jobs = Report::array();
  for (const ServerAnswer& answer : answers) {
    Report server = answer.report;
    server["address"] = answer.address;
    server["error"] = answer.code == 0 ? Report() : Report(answer.error);
    for (const Report& entry : server["jobs"]) {
      const Report view = located(entry, answer.address);
      const auto job = std::find_if(jobs.begin(), jobs.end(),
                                    [&](const Report& known) { return is_same_job(known, view); });
      job == jobs.end() ? jobs.push_back(view) : add_view(*job, view);
    }
    server.erase("jobs");
    server.erase("format");
    servers.push_back(std::move(server));
  }
  return {{"format", kStatusFormat}, {"servers", std::move(servers)}, {"jobs", std::move(jobs)}};
}

std::string text_at(const Report& entry, const char* field) {
  const Report& value = entry.at(field);
  return printable(value.is_string() ? value.get<std::string>() : value.dump());
}

std::string bytes_at(const Report& entry, const char* field) {
  return format_bytes(entry.at(field).get<uint64_t>());
}

std::string time_span(double seconds) {
  if (seconds < 100) return fmt::format("{:.1f} s", seconds);
  if (seconds < 6000) return fmt::format("{:.1f} min", seconds / 60);
  return fmt::format("{:.1f} h", seconds / 3600);
}

std::string server_lines(const Report& server) {
  const std::string name = "server " + text_at(server, "address");
  if (!server.at("error").is_null()) return fmt::format("{}: {}\n", name, text_at(server, "error"));
  return fmt::format("{}: {} {}, version {}, access {}, memory {} of {}, connections {}\n", name,
                     server.at("stopping") == true ? "stopping after" : "up",
                     time_span(server.at("uptime_seconds")), text_at(server, "version"),
                     text_at(server, "access"), bytes_at(server, "memory_reserved_bytes"),
                     bytes_at(server, "memory_limit_bytes"), text_at(server, "connections"));
}

std::string checkpoint_words(const Report& job) {
  const Report& checkpoint = job.at("checkpoint");
  std::string words = checkpoint.is_null() ? "none yet" : "step " + text_at(checkpoint, "step");
  if (!checkpoint.is_null() && checkpoint.at("time_ms").is_null()) {
    words += ", which the run resumed from";
  } else if (!checkpoint.is_null()) {
    words += fmt::format(", at {:%F %T}, took {}",
                         fmt::localtime(checkpoint.at("time_ms").get<int64_t>() / 1000),
                         time_span(checkpoint.at("duration_seconds")));
  }
  if (job.at("checkpoint_error").is_null()) return words;
  return words + "; the last attempt FAILED: " + text_at(job, "checkpoint_error");
}

std::string step_time_words(const Report& time) {
  const auto milliseconds = [&](const char* field) {
    const double value = 1e3 * time.at(field).get<double>();
    return fmt::format("{:.{}f} ms", value, value < 10 ? 1 : 0);
  };
  std::string others = "other workers";
  if (!time.at("slow_rank").is_null()) {
    const std::string rank = "rank " + text_at(time, "slow_rank");
    others = fmt::format("slow {}:", printable(time.value("slow_worker", rank)));
  }
  return fmt::format("compute {}, link {}, servers {}, {} {}, checkpoints {}",
                     milliseconds("compute_seconds"), milliseconds("link_seconds"),
                     milliseconds("servers_seconds"), others, milliseconds("other_workers_seconds"),
                     milliseconds("checkpoints_seconds"));
}

std::string who(const Report& worker) {
  std::string process = text_at(worker, "process");
  if (worker.value("name", Report()).is_null()) return process;
  const std::string name = text_at(worker, "name");
  return name.starts_with(process) ? name : fmt::format("{} ({})", name, process);
}

std::string worker_table(const Report& workers) {
  if (workers.empty()) return "";
  constexpr std::string_view kColumns = "  {:>4}  {:>4}  {:9}  {:>9}  {:>9}  {:>5}  {:>8}  {}\n";
  std::string table =
      fmt::format(kColumns, "RANK", "SEAT", "NOW", "COMPUTE", "WAIT", "WAIT%", "SILENT", "WORKER");
  for (const Report& worker : workers) {
    const double compute = worker.at("compute_seconds");
    const double wait = worker.at("wait_seconds");
    table += fmt::format(
        kColumns, text_at(worker, "rank"), text_at(worker, "seat"),
        worker.at("waiting") == true ? "waiting" : "computing", time_span(compute), time_span(wait),
        compute + wait > 0 ? fmt::format("{:.0f}%", 100 * wait / (compute + wait)) : "-",
        time_span(worker.at("silent_seconds")), who(worker));
  }
  return table;
}

/// `before` is the job as it was `elapsed` seconds ago, or null.
std::string traffic_words(const Report& job, const Report* before, double elapsed) {
  const auto amount = [&](const char* field) {
    const uint64_t now = job.at(field);
    // A new run counts from zero again.
    if (before == nullptr || before->at(field) > now) return format_bytes(now);
    const auto moved = static_cast<double>(now - before->at(field).get<uint64_t>());
    return fmt::format("{} ({}/s)", format_bytes(now),
                       format_bytes(static_cast<uint64_t>(moved / elapsed)));
  };
  std::string words = fmt::format("received {}, sent {}, reserved {}", amount("received_bytes"),
                                  amount("sent_bytes"), bytes_at(job, "reserved_bytes"));
  const size_t seen = job.at("shards_seen").size();
  if (job.at("shards") == seen) return words;
  return fmt::format("{}, on {} of {} shards", words, seen, text_at(job, "shards"));
}

bool is_parked(const Report& job) {
  return job.at("coordinator_seen") == false && job.at("election").is_null() &&
         !job.at("parked").empty() && job.at("shards_seen").empty() && job.at("backups").empty();
}

std::string state_words(const Report& job) {
  if (job.at("coordinator_seen") == true) return text_at(job, "state");
  if (job.at("replicas") == 1) return "only its first server knows its steps and workers";
  if (!job.at("election").is_null()) return "electing a coordinator";
  if (is_parked(job)) return "parked until its next run";
  return "only its coordinator knows its steps and workers";
}

std::string copies_words(const Report& job) {
  const Report& copies = job.at("copies");
  std::string words = fmt::format("{} of each shard", text_at(job, "replicas"));
  if (copies.at("missing") == 0) return words;
  words = fmt::format("{} MISSING for {}, {} being rebuilt", text_at(copies, "missing"), words,
                      text_at(copies, "rebuilding"));
  return copies.at("shortfall").is_null() ? words : words + ": " + text_at(copies, "shortfall");
}

std::string role_words(const Report& role) {
  std::vector<std::string> duties;
  if (role.at("coordinator") == true) duties.emplace_back("coordinates");
  for (const auto& [field, verb] : {std::pair("serves", "serves"), std::pair("backups", "backs up"),
                                    std::pair("parked", "has parked")}) {
    const auto shards = role.at(field).get<std::vector<uint32_t>>();
    if (!shards.empty()) duties.push_back(fmt::format("{} {}", verb, fmt::join(shards, ", ")));
  }
  if (duties.empty()) duties.emplace_back("has no shard");
  return fmt::format("{} {}", text_at(role, "address"), fmt::join(duties, "; "));
}

std::string job_lines(const Report& job, const Report* before, double elapsed) {
  const bool whole = job.at("coordinator_seen");
  std::string lines = fmt::format("job \"{}\": {}, {}\n", text_at(job, "name"),
                                  text_at(job, "mode"), state_words(job));
  const auto add = [&](std::string_view label, const std::string& words) {
    lines += fmt::format("  {:12}{}\n", label, words);
  };
  if (!whole && !job.at("election").is_null()) add("election:", text_at(job, "election"));
  if (is_parked(job)) {
    add("waiting:", fmt::format("for a worker that can reach {} of its {} servers",
                                job.at("shards").get<size_t>() / 2 + 1, text_at(job, "shards")));
  }
  if (!job.at("waiting_for").is_null()) add("waiting:", text_at(job, "waiting_for"));
  if (whole) {
    add("step:",
        fmt::format("{}, {:.2f} steps/s, the last {} ago, {} skipped", text_at(job, "step"),
                    job.at("steps_per_second").get<double>(),
                    time_span(job.at("seconds_since_step")), text_at(job, "skipped_steps")));
  }
  if (const Report time = job.value("step_time", Report()); !time.is_null()) {
    add("time:", step_time_words(time));
    if (!time.at("advice").is_null()) add("advice:", text_at(time, "advice"));
  }
  if (job.at("replicas") == 1 || !job.at("shards_seen").empty())
    add("bytes:", traffic_words(job, before, elapsed));
  if (const Report copies = job.value("copies", Report()); !copies.is_null()) {
    add("copies:", copies_words(job));
    const auto absent = copies.at("absent_servers").get<std::vector<std::string>>();
    if (!absent.empty()) add("without:", printable(fmt::to_string(fmt::join(absent, ", "))));
  }
  if (job.at("replicas") != 1) {
    std::string_view label = "shards:";
    for (const Report& role : job.at("roles")) add(std::exchange(label, ""), role_words(role));
  }
  if (!whole) return lines;
  if (job.at("mode") == "async") {
    Staleness counts;
    for (const Report& entry : job.at("staleness")) {
      if (entry.at("pushes") > 0) counts[entry.at("staleness")] = entry.at("pushes");
    }
    add("staleness:", describe(counts));
  }
  add("checkpoint:", checkpoint_words(job));
  add("workers:",
      fmt::format("{} present, {} lost", job.at("workers").size(), text_at(job, "workers_lost")));
  return lines + worker_table(job.at("workers"));
}

std::string report_lines(const Report& report, const Report& earlier_jobs, double elapsed) {
  std::string lines;
  size_t answers = 0;
  for (const Report& server : report.at("servers")) {
    lines += server_lines(server);
    answers += server.at("error").is_null() ? 1 : 0;
  }
  if (answers > 0 && report.at("jobs").empty()) {
    lines +=
        answers == report.at("servers").size()
            ? "\nno job is running\n"
            : "\njobs cannot be seen until every server answers. A job without replicas that has "
              "lost a server makes\nno steps, and its workers wait for that server if it is "
              "elastic or asynchronous.\n";
  }
  for (const Report& job : report.at("jobs")) {
    const auto before = std::find_if(earlier_jobs.begin(), earlier_jobs.end(), [&](const auto& j) {
      return j.at("name") == job.at("name") && j.at("shards_seen") == job.at("shards_seen");
    });
    lines += "\n" + job_lines(job, before == earlier_jobs.end() ? nullptr : &*before, elapsed);
  }
  return lines;
}

std::string ascii_json(const Report& report, int indent) {
  return report.dump(indent, ' ', true, Report::error_handler_t::replace) + "\n";
}

int write_timeline(const std::vector<ServerAnswer>& answers, const std::string& path) {
  auto events = Report::array();
  bool answered = false;
  uint64_t highest = 0;
  for (const ServerAnswer& answer : answers) {
    if (answer.code != 0) {
      fmt::print(stderr, "shardstep: error: {}\n", printable(answer.error));
      continue;
    }
    answered = true;
    // Every server numbers its processes and tracks from 1.
    const uint64_t offset = highest;
    for (Report event : answer.report.at("traceEvents")) {
      for (const char* id : {"pid", "tid"}) event[id] = event.at(id).get<uint64_t>() + offset;
      highest = std::max(highest, event["tid"].get<uint64_t>());
      events.push_back(std::move(event));
    }
  }
  if (!answered) return first_failure(answers);
  const size_t count = events.size();
  std::ofstream file(path);
  file << ascii_json({{"displayTimeUnit", "ms"}, {"traceEvents", std::move(events)}}, -1);
  file.close();
  if (!file) throw DataError(fmt::format("cannot write {}: {}.", quote(path), errno_text()));
  fmt::print(stderr, "wrote {} events to {}\n", count, printable(path));
  return first_failure(answers);
}

void check_request(const StatusRequest& request) {
  if (!(request.interval >= 0.01 && request.interval <= 86400)) {
    throw UsageError(
        fmt::format("--interval is {}. Give from 0.01 to 86400 seconds.", request.interval));
  }
  if (!request.timeline.empty() && (request.watch || request.json)) {
    throw UsageError("--timeline writes one file, and does not go with --watch or --json.");
  }
}

}  // namespace

int show_status(const StatusRequest& request, const AskStatus& ask) {
  check_request(request);
  const std::vector<Address> servers = servers_to_ask(request.servers, "--servers");
  if (!request.timeline.empty()) {
    return write_timeline(ask_all(servers, ask, true), request.timeline);
  }

  const bool redraw = isatty(STDOUT_FILENO) != 0 && environment("TERM").value_or("dumb") != "dumb";
  auto earlier_jobs = Report::array();
  for (Time earlier;;) {
    const Time now = Clock::now();
    const std::vector<ServerAnswer> answers = ask_all(servers, ask, false);
    const Report report = merge_answers(answers);
    std::string text = request.json ? ascii_json(report, request.watch ? -1 : 2)
                                    : report_lines(report, earlier_jobs, seconds(now - earlier));
    if (request.watch && !request.json) {
      text = fmt::format("{}{:%F %T}\n{}{}", redraw ? "\x1b[H\x1b[J" : "",
                         fmt::localtime(std::time(nullptr)), text, redraw ? "" : "\n");
    }
    fmt::print("{}", text);
    if (!request.watch) return first_failure(answers);
    earlier_jobs = report.at("jobs");
    earlier = now;
    std::this_thread::sleep_until(now + std::chrono::duration<double>(request.interval));
  }
}

}  // namespace shardstep
