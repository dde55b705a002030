#include "server/runtime/config_file.h"

#include <strings.h>

#include <algorithm>
#include <set>
#include <sstream>

#include <fmt/format.h>
#include <toml++/toml.h>
#include <CLI/CLI.hpp>

#include "common/base/text.h"

namespace shardstep {
namespace {

constexpr size_t kLargestConfig = size_t{1} << 20U;
/// Each dot of a key nests a table, and toml++ follows those by recursion.
constexpr int kMostDotsInLine = 1000;

using ConfigItems = std::vector<CLI::ConfigItem>;

[[noreturn]] void reject_config(const std::string& why) {
  throw CLI::ConfigError("the config file " + why);
}

std::string flag_name(std::string key) {
  std::replace(key.begin(), key.end(), '_', '-');
  return key;
}

/// Turns a TOML document into what the command line would have said.
class TomlSettings {
 public:
  /// Throws toml::parse_error.
  explicit TomlSettings(const std::string& text) {
    std::istringstream input(text.starts_with("\xEF\xBB\xBF") ? text.substr(3) : text);
    for (std::string line; std::getline(input, line);) {
      if (std::count(line.begin(), line.end(), '.') > kMostDotsInLine)
        reject_config(fmt::format("has a line with more than {} dots.", kMostDotsInLine));
      lines_.push_back(line);
    }
    add_table(toml::parse(text));
  }

  ConfigItems items;

 private:
  void add_table(const toml::table& table) {
    std::vector<std::pair<std::string, const toml::node*>> entries;
    for (const auto& [key, node] : table) entries.emplace_back(key.str(), &node);
    std::sort(entries.begin(), entries.end(), [](const auto& a, const auto& b) {
      return a.second->source().begin < b.second->source().begin;
    });
    for (const auto& [key, node] : entries) add_entry(key, *node);
  }

  void add_entry(const std::string& key, const toml::node& node) {
    if (const toml::array* list = node.as_array(); list != nullptr && node.is_array_of_tables()) {
      for (const toml::node& table : *list) add_entry(key, table);
    } else if (!node.is_table()) {
      CLI::ConfigItem& item = items.emplace_back();
      item.name = key;
      add_values(node, item);
    } else if (strcasecmp(key.c_str(), "default") == 0) {  // INI's name for the top level.
      add_table(*node.as_table());
    } else {
      items.emplace_back().parents = {key};
    }
  }

  void add_values(const toml::node& node, CLI::ConfigItem& item) const {
    const std::string name = flag_name(item.name);
    const bool is_path = name.ends_with("-dir") || name.ends_with("-file");
    if (const toml::array* list = node.as_array()) {
      for (const toml::node& element : *list) add_values(element, item);
    } else if (const auto* text = node.as_string()) {
      item.inputs.push_back(text->get());
    } else if (const auto* number = node.as_integer(); number != nullptr && !is_path) {
      item.inputs.push_back(std::to_string(number->get()));
    } else {
      item.inputs.push_back(as_written(node));
    }
  }

  /// A folder may be called 2024-06-01 or 1.10.
  std::string as_written(const toml::node& node) const {
    const toml::source_position& place = node.source().begin;
    const std::string rest = lines_.at(place.line - 1).substr(place.column - 1);
    return std::string(trim(rest.substr(0, rest.find_first_of("#,]}"))));
  }

  std::vector<std::string> lines_;
};

class ConfigFile final : public CLI::ConfigTOML {
 public:
  ConfigFile(const CLI::App& app, std::vector<std::string>& warnings)
      : app_(app), warnings_(warnings) {}

  ConfigItems from_config(std::istream& input) const override {
    const std::string text = read_text(input);
    try {
      return checked(TomlSettings(text).items, "");
    } catch (const toml::parse_error& error) {
      const std::string fault =
          fmt::format("not valid TOML (line {}: {})", error.source().begin.line,
                      printable(error.description()));
      std::istringstream lines{std::string(trim(text))};
      ConfigItems items = checked(CLI::ConfigTOML::from_config(lines), " It is " + fault + ".");
      warnings_.push_back(fmt::format("the config file is {}, so it was read as INI.", fault));
      return items;
    }
  }

 private:
  static std::string read_text(std::istream& input) {
    std::string text(kLargestConfig + 1, '\0');
    text.resize(input.read(text.data(), static_cast<std::streamsize>(text.size())).gcount());
    if (text.size() > kLargestConfig)
      reject_config(fmt::format("is larger than {}.", format_bytes(kLargestConfig)));
    if (text.find('\0') != std::string::npos) reject_config("is not UTF-8 text. Save it as UTF-8.");
    if (text.find('\n') == std::string::npos && trim(text).find('\r') != std::string::npos)
      reject_config("ends its lines with CR alone. Save it with LF or CRLF.");
    return text;
  }

  /// `hint` ends every error.
  ConfigItems checked(ConfigItems items, const std::string& hint) const {
    ConfigItems settings;
    std::set<const CLI::Option*> seen;
    for (CLI::ConfigItem& item : items) {
      // CLI11 marks the start of an INI section with "++".
      if (!item.parents.empty() && (item.name.empty() || item.name == "++")) {
        reject_config(fmt::format(
            "has the table [{}]. Put every setting at the top level, with no table above it.{}",
            printable(item.parents.front()), hint));
      }
      const std::string key = quote(item.fullname());
      item.name = flag_name(item.fullname());
      const CLI::Option* flag = app_.get_option_no_throw("--" + item.name);
      if (flag == nullptr) flag = app_.get_option_no_throw(item.name);
      if (flag == nullptr) {
        reject_config(
            fmt::format("has the unknown key {}. The keys are the flags in --help.{}", key, hint));
      }
      if (!seen.insert(flag).second) {
        warnings_.push_back(
            fmt::format("the config file sets {} twice, and the first counts.", key));
        continue;
      }
      // The command line wins, whatever the file says.
      if (flag->count() > 0 && flag->get_configurable()) continue;
      if (item.inputs.size() > 1) {
        reject_config(fmt::format(
            "gives {} {} values. Give it one, in quotes if it has a space or a comma.{}", key,
            item.inputs.size(), hint));
      }
      if (item.inputs.empty()) continue;
      if (item.inputs.front().find('\0') != std::string::npos)
        reject_config(fmt::format("has a null character in the value of {}.", key));
      settings.push_back(std::move(item));
    }
    return settings;
  }

  const CLI::App& app_;
  std::vector<std::string>& warnings_;
};

}  // namespace

void add_config_flag(CLI::App& app, std::vector<std::string>& warnings) {
  app.set_config("--config", "", "A TOML file whose keys are these flags' names");
  app.config_formatter(std::make_shared<ConfigFile>(app, warnings));
}

}  // namespace shardstep
