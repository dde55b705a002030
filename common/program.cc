#include "common/program.h"

#include <cstdio>

#include <fmt/format.h>
#include <CLI/CLI.hpp>

#include "shardstep/error.h"

namespace shardstep {

int run_program(CLI::App& app, int argc, char** argv, const std::function<int()>& body) {
  // Output is often a pipe or a log file, where whole lines should still appear as they happen.
  static_cast<void>(std::setvbuf(stdout, nullptr, _IOLBF, 0));
  const auto report = [&](const char* text, ExitCode code) {
    fmt::print(stderr, "{}: error: {}\n", app.get_name(), text);
    return static_cast<int>(code);
  };
  try {
    app.set_version_flag("--version", app.get_name() + " " SHARDSTEP_VERSION);
    app.parse(argc, argv);
    return body();
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : static_cast<int>(ExitCode::kUsage);
  } catch (const Error& error) {
    return report(error.what(), error.code());
  } catch (const std::exception& error) {
    return report(error.what(), ExitCode::kInternal);
  }
}

}  // namespace shardstep
