#include "tools/cli/command.hpp"

#include <CLI/CLI.hpp>
#include <map>
#include <sstream>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/parallel.hpp"
#include "ref_cpu/base/spelling.hpp"
#include "ref_cpu/checkpoint/safetensors.hpp"
#include "tools/cli/lists.hpp"
#include "tools/cli/process_setup.hpp"
#include "tools/cli/status_line.hpp"

namespace step5 {
namespace {

ExitStatus report(ExitStatus status, std::string_view message) {
  std::fflush(stdout);
  StatusLine::clear();
  write_error(fmt::format("step5: {}\n", printable(message)));
  return status;
}

void require_subcommand(const std::string& word, const std::vector<Subcommand>& subcommands) {
  std::vector<std::string> names(subcommands.size());
  std::ranges::transform(subcommands, names.begin(), &Subcommand::name);
  if (std::ranges::count(names, word) > 0) return;
  throw InputError("\"{}\" is no subcommand; the nearest is {} (see --help)", word,
                   nearest_spelling(word, names));
}

ExitStatus parse_and_run(int argc, char** argv, const std::vector<Subcommand>& subcommands) {
  CLI::App app("Reference implementation and conformance harness for Step-5-Preview.", "step5");
  app.set_version_flag("--version", "step5 " STEP5_VERSION);
  app.require_subcommand(0, 1);
  app.footer("Exit status: 0 passed, 1 did not pass, 2 unusable input, 3 the environment failed.");
  std::map<const CLI::App*, Action> actions;
  std::vector<std::string>* words = nullptr;
  for (const auto& [name, declare] : subcommands) {
    CLI::App* parser = app.add_subcommand(name);
    Command command(*parser);
    actions[parser] = declare(command);
    if (argc > 1 && std::string_view(argv[1]) == name) words = command.words();
  }
  if (argc > 1 && argv[1][0] != '-') require_subcommand(argv[1], subcommands);
  // CLI11 would read another program's words as its own: it splits "[a,b]", for one.
  char** const end = argv + argc;
  char** const dashes = words != nullptr ? std::find(argv, end, std::string_view("--")) : end;
  try {
    app.parse(static_cast<int>(dashes - argv), argv);
  } catch (const CLI::Success& request) {
    std::ostringstream text;
    app.exit(request, text);
    write_out(text.str());
    return exit_passed;
  } catch (const CLI::ParseError& error) {
    throw InputError("{} (see --help)", error.what());
  }
  if (app.get_subcommands().empty()) throw InputError("expected a subcommand (see --help)");
  if (dashes != end) {
    if (!words->empty()) {
      throw InputError("\"{}\" is before --, expected an option (see --help)", words->front());
    }
    words->assign(dashes + 1, end);
  }
  return actions.at(app.get_subcommands().front())();
}

}  // namespace

Command::Argument& Command::Argument::value(const std::string& placeholder) {
  option->type_name(placeholder);
  return *this;
}

Command::Argument& Command::Argument::required() {
  option->required();
  return *this;
}

void Command::describe(const std::string& summary, const std::string& example) {
  app_.description(summary);
  app_.footer("Example:\n  " + example);
}

Command::Argument Command::add(const std::string& name, std::string& text,
                               const std::string& help) {
  // An unset shell variable must not pass for an option that was left out.
  const auto not_empty = [](const std::string& value) {
    return std::string(value.empty() ? "is empty, expected a value" : "");
  };
  return {app_.add_option(name, text, help)->check(not_empty)};
}

Command::Argument Command::add(const std::string& name, std::vector<std::string>& texts,
                               const std::string& help) {
  return {app_.add_option(name, texts, help)->delimiter(',')->allow_extra_args(false)};
}

Command::Argument Command::add(const std::string& name, std::optional<Index>& count, Index least,
                               Index most, const std::string& help) {
  const auto store = [=, &count](const std::string& text) {
    count = parse_count(text, least, most, name);
  };
  return {app_.add_option_function<std::string>(name, store, help)->type_name("N")};
}

Command::Argument Command::add_words(const std::string& name, std::vector<std::string>& words,
                                     const std::string& help) {
  words_ = &words;
  return {app_.add_option(name, words, help)};
}

Command::Argument Command::flag(const std::string& name, bool& set, const std::string& help) {
  return {app_.add_flag(name, set, help)};
}

void Command::add_model(std::string& model) {
  add("--model", model, "A checkpoint folder, or synth:FIXTURE[:SEED]").value("MODEL").required();
}

void Command::add_threads() {
  const auto apply = [](const std::string& text) {
    set_thread_count(static_cast<int>(parse_count(text, 1, 1024, "--threads")));
  };
  app_.add_option_function<std::string>("--threads", apply, "CPU threads (default: all)")
      ->type_name("N");
}

ExitStatus run_program(int argc, char** argv, const std::vector<Subcommand>& subcommands) {
  reserve_standard_streams();
  handle_signals();
  const ForeignExitGuard guard;
  try {
    const ExitStatus status = parse_and_run(argc, argv, subcommands);
    write_out("");  // output that was lost must not pass
    return status;
  } catch (const InputError& error) {
    return report(exit_bad_input, error.what());
  } catch (const std::bad_alloc&) {
    return report(exit_environment, "out of memory");
  } catch (const std::runtime_error& error) {
    return report(exit_environment, error.what());
  } catch (const std::exception& error) {
    return report(exit_environment, std::string("internal error: ") + error.what());
  }
}

}  // namespace step5
