#include "common/os/program.h"

#include <fcntl.h>
#include <unistd.h>

#include <charconv>
#include <cstdio>

#include <fmt/format.h>
#include <CLI/CLI.hpp>

#include "common/base/text.h"
#include "shardstep/error.h"

namespace shardstep {

int run_program(CLI::App& app, int argc, char** argv, const std::function<int()>& body) {
  // A stream that was closed, as by `2>&-`, would give its number to the next file that is opened.
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDWR);
  }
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

std::string plain_seconds(const std::string& text) {
  constexpr int kWeek = 7 * 24 * 3600;
  std::string_view number = trim(text);
  if (number.ends_with('s')) number = trim(number.substr(0, number.size() - 1));
  double value = 0;
  const auto read = std::from_chars(number.begin(), number.end(), value);
  if (read.ec == std::errc() && read.ptr == number.end() && value >= 0 && value <= kWeek)
    return std::string(number);
  throw CLI::ValidationError(
      fmt::format("{} is not a number of seconds from 0 to {}.", quote(text), kWeek));
}

}  // namespace shardstep
