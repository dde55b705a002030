#pragma once

#include <string>
#include <vector>

namespace CLI {
class App;
}

namespace shardstep {

/// Gives `app` the flag --config, for a TOML file whose keys are its other flags' names. A file
/// that is not TOML is read as INI, which needs no quotes. `warnings` must outlive the parsing.
void add_config_flag(CLI::App& app, std::vector<std::string>& warnings);

}  // namespace shardstep
