// shardstep-ckpt: looks inside checkpoints, and converts them.

#include <cstdio>
#include <map>

#include <CLI/CLI.hpp>

#include "common/base/text.h"
#include "common/job/manifest.h"
#include "common/net/server_connection.h"
#include "common/os/program.h"
#include "shardstep/error.h"
#include "storage/tool/commands.h"
#include "storage/tool/selection.h"

namespace shardstep::ckpt {
namespace {

constexpr int kDiffTrouble = 2;

/// CLI11 would read 010 as octal, and -1 as a huge step.
CLI::Validator decimal() {
  return {[](std::string& text) -> std::string {
            if (text.empty() || text.size() > 19 ||
                text.find_first_not_of("0123456789") != std::string::npos) {
              return quote(text) + " is not a whole number of 0 or more";
            }
            text.erase(0, std::min(text.find_first_not_of('0'), text.size() - 1));
            return "";
          },
          ""};
}

class CommandLine {
 public:
  explicit CommandLine(CLI::App& app) : app_(app) {
    app.require_subcommand(1);
    Options& o = options_;
    add_job(add("list", "List jobs and their checkpoints", list));

    CLI::App& show = add_selection(add("show", "Describe a checkpoint's tensors", ckpt::show));
    show.add_option("--tensor", o.tensor, "Give this tensor's values, histogram and state");
    show.add_option("--values", o.values, "How many of its first values to give")
        ->transform(decimal())
        ->check(CLI::Range(0, 1'000'000))
        ->capture_default_str();
    show.add_option("--bins", o.bins, "How many bins its histogram has")
        ->transform(decimal())
        ->check(CLI::Range(1, 10'000))
        ->capture_default_str();

    CLI::App& verify = add_job(add("verify", "Check every checksum", ckpt::verify));
    verify.add_option("--step", o.selection.step, "Only this step")->transform(decimal());

    CLI::App& diff = add_selection(add("diff",
                                       "Compare two models, each in data folders or a safetensors "
                                       "file. Exits 0 if the same, 1 if not, 2 on trouble",
                                       ckpt::diff));
    diff.add_option("--against", o.against.paths, "A safetensors file, or other data folders");
    diff.add_option("--against-job", o.against.job, "The other job");
    diff.add_option("--against-step", o.against.step, "The other step (default: the newest)")
        ->transform(decimal());
    diff.add_option("--atol", o.atol, "Values are the same within atol + rtol * |other value|");
    diff.add_option("--rtol", o.rtol, "See --atol. Both are 0 by default");
    diff.add_flag("--ignore-dtype", o.ignore_dtype, "Let tensors differ in dtype");
    diff.add_flag("--optimizer", o.optimizer, "Compare the optimizer state too");

    CLI::App& out = add_selection(add("export", "Write a safetensors file", export_file));
    out.add_option("--out", o.file, "The file to write")->required();
    out.add_flag("--optimizer", o.optimizer, "Include the optimizer state");
    out.add_flag("--ema", o.ema, "Write the moving average in place of the weights");
    add_servers(out);

    CLI::App& in = add("import", "Start a job from a safetensors file", import_file);
    in.add_option("--job", o.selection.job, "The new job's name")->required();
    in.add_option("--from", o.file, "The file to read")->required();
    add_shards(in, "How many servers will run it (default: one for each data folder)");

    CLI::App& reshard = add_job(add("reshard", "Rewrite a job for other servers", ckpt::reshard));
    add_shards(reshard, "How many servers will run it");
    CLI::Option* copy =
        reshard.add_option("--out", o.out, "Write a copy to these folders, and keep the original");
    reshard.add_option("--step", o.selection.step, "Copy only this step")
        ->transform(decimal())
        ->needs(copy);
  }

  int run() {
    if (options_.selection.paths.empty()) {
      select_servers(options_.selection, servers_to_ask(servers_, "data folders or --servers"),
                     Access::find(token_file_, key_file_));
    }
    const int code = commands_.at(app_.get_subcommands().front())(options_);
    if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) {
      throw DataError("cannot write to standard output.");
    }
    return code;
  }

 private:
  using Command = int (*)(const Options&);

  CLI::App& add(const std::string& name, const std::string& help, Command command) {
    CLI::App* sub = app_.add_subcommand(name, help);
    sub->add_option("DIR", options_.selection.paths, "Data folders, or the folder above them")
        ->required();
    sub->add_flag("--json", options_.json, "Print the report as JSON");
    commands_[sub] = command;
    return *sub;
  }

  void add_servers(CLI::App& sub) {
    sub.add_option("--servers", servers_,
                   "Read from running servers, and not from DIR: host:port,host:port "
                   "[SHARDSTEP_SERVERS]")
        ->excludes(sub.get_option("DIR")->required(false));
    sub.add_option("--token-file", token_file_, "The cluster's token [SHARDSTEP_TOKEN_FILE]");
    sub.add_option("--key-file", key_file_, "A client's key [SHARDSTEP_KEY_FILE]");
  }

  CLI::App& add_job(CLI::App& sub) {
    sub.add_option("--job", options_.selection.job, "The job's name");
    return sub;
  }

  CLI::App& add_selection(CLI::App& sub) {
    add_job(sub)
        .add_option("--step", options_.selection.step,
                    "The checkpoint's step (default: the newest)")
        ->transform(decimal());
    return sub;
  }

  void add_shards(CLI::App& sub, const std::string& help) {
    sub.add_option("--shards", options_.shards, help)
        ->transform(decimal())
        ->check(CLI::Range(size_t{1}, limits::kServers));
  }

  CLI::App& app_;
  Options options_;
  std::string servers_;
  std::optional<std::string> token_file_;
  std::optional<std::string> key_file_;
  std::map<const CLI::App*, Command> commands_;
};

}  // namespace
}  // namespace shardstep::ckpt

int main(int argc, char** argv) {
  CLI::App app("Looks inside Shardstep checkpoints, and converts them.", "shardstep-ckpt");
  shardstep::ckpt::CommandLine command_line(app);
  const int code = shardstep::run_program(app, argc, argv, [&] { return command_line.run(); });
  return code > 1 && app.got_subcommand("diff") ? shardstep::ckpt::kDiffTrouble : code;
}
