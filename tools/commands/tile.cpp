#include <memory>

#include "conformance/text/answers.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/text/tiling.hpp"
#include "tools/cli/lists.hpp"
#include "tools/cli/text_io.hpp"
#include "tools/commands/commands.hpp"

namespace step5::commands {
namespace {

struct TileArguments {
  std::string input;
  bool jsonl = false;
};

ExitStatus run(const TileArguments& arguments) {
  if (arguments.jsonl) {
    text::answer_lines(arguments.input.empty() ? "-" : arguments.input, text::answer_tile);
    return exit_passed;
  }
  const std::string_view size = arguments.input;
  const std::size_t by = size.find('x');
  if (by == size.npos)
    throw InputError("the size is \"{}\", expected WIDTHxHEIGHT or --jsonl", printable(size));
  const Index width = parse_count(size.substr(0, by), 1, text::longest_image_side, "the width");
  const Index height = parse_count(size.substr(by + 1), 1, text::longest_image_side, "the height");
  print_out("{}\n", describe(text::tiling_of(width, height)));
  return exit_passed;
}

}  // namespace

Action tile(Command& command) {
  const auto o = std::make_shared<TileArguments>();
  command.describe("Say how an image is cut into tiles, and how many tokens it takes",
                   "step5 tile 1920x1080");
  command
      .add("size", o->input,
           "WIDTHxHEIGHT in pixels; with --jsonl a file (default: standard input)")
      .value("SIZE");
  command.flag("--jsonl", o->jsonl,
               R"(Answer each line {"width", "height"} with the tiles and their ids)");
  return [o] { return run(*o); };
}

}  // namespace step5::commands
