#include "deploy/cli/status/status_text.h"

#include <algorithm>

#include <fmt/chrono.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "common/base/text.h"
#include "common/job/staleness.h"

namespace shardstep {
namespace {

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
    words += ", from before this run";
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
  return "only its coordinator knows its steps and workers, and that is not among these servers";
}

std::string copies_words(const Report& job) {
  const Report& copies = job.at("copies");
  std::string words = fmt::format("{} of each shard", text_at(job, "replicas"));
  if (copies.at("missing") == 0) return words;
  words = fmt::format("{} wanted, {} MISSING, {} being rebuilt", words, text_at(copies, "missing"),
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

}  // namespace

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

}  // namespace shardstep
