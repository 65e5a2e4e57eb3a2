// Declares a subcommand. It keeps CLI11's large header out of the subcommands' own files.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ref_cpu/base/index.hpp"
#include "tools/cli/output.hpp"

namespace CLI {
class App;
class Option;
}  // namespace CLI

namespace step5 {

enum ExitStatus { exit_passed = 0, exit_failed = 1, exit_bad_input = 2, exit_environment = 3 };

class Command {
 public:
  struct Argument {
    CLI::Option* option;
    /// `placeholder` stands for the value in --help.
    Argument& value(const std::string& placeholder);
    Argument& required();
  };

  explicit Command(CLI::App& app) : app_(app) {}

  void describe(const std::string& summary, const std::string& example);

  // A name without dashes is positional. The variables must outlive parsing.
  Argument add(const std::string& name, std::string& text, const std::string& help);
  Argument add(const std::string& name, std::vector<std::string>& texts, const std::string& help);
  Argument add(const std::string& name, std::optional<Index>& count, Index least, Index most,
               const std::string& help);
  /// A positional that takes all that follows "--", each word as it stands.
  Argument add_words(const std::string& name, std::vector<std::string>& words,
                     const std::string& help);
  Argument flag(const std::string& name, bool& set, const std::string& help);

  // Options that several subcommands share.
  void add_model(std::string& model);
  void add_threads();

  /// Where add_words() stores; null without one.
  std::vector<std::string>* words() const { return words_; }

 private:
  CLI::App& app_;
  std::vector<std::string>* words_ = nullptr;
};

/// Declares a subcommand's arguments, and returns what to run once they are parsed.
using Action = std::function<ExitStatus()>;
using Declaration = Action (*)(Command&);

struct Subcommand {
  const char* name;
  Declaration declare;
};

/// Parses the arguments, runs the subcommand, and turns errors into one line and an exit status.
ExitStatus run_program(int argc, char** argv, const std::vector<Subcommand>& subcommands);

}  // namespace step5
