#pragma once

#include <functional>

namespace CLI {
class App;
}

namespace shardstep {

/// The frame of every Shardstep program: adds --version, parses the command line into `app`, runs
/// `body` and returns the exit code. An exception becomes one line on standard error.
int run_program(CLI::App& app, int argc, char** argv, const std::function<int()>& body);

}  // namespace shardstep
