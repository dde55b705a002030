#pragma once

#include <functional>
#include <string>

namespace CLI {
class App;
}

namespace shardstep {

/// The frame of every Shardstep program: adds --version, parses the command line into `app`, runs
/// `body` and returns the exit code. An exception becomes one line on standard error.
int run_program(CLI::App& app, int argc, char** argv, const std::function<int()>& body);

/// A CLI11 transform for a time from 0 to a week: "90", "2.5" or "90s". Throws
/// CLI::ValidationError.
std::string plain_seconds(const std::string& text);

}  // namespace shardstep
