#include "conformance/vectors/vectors.hpp"

#include "ref_cpu/base/error.hpp"
#include "tools/cli/status_line.hpp"
#include "tools/commands/commands.hpp"

namespace step5::commands {
namespace {

struct VectorsArguments {
  std::vector<std::string> ops;
  std::string out;
  std::string size;
  std::string model;
  std::optional<Index> seed;
  bool raw = false;
  bool no_expected = false;
  bool list = false;
};

ExitStatus write_or_list(const VectorsArguments& arguments) {
  if (arguments.list != arguments.out.empty())
    throw InputError("expected either --out DIR or --list");
  if (!arguments.size.empty() && !arguments.model.empty()) {
    throw InputError("--size and --model both give the shapes, expected one of them");
  }
  vectors::Selection selection{.patterns = arguments.ops, .model = arguments.model};
  if (!arguments.size.empty()) selection.size = arguments.size;
  if (arguments.seed) selection.seed = *arguments.seed;

  if (arguments.list) {
    for (const std::string& id : vectors::case_ids(selection)) {
      print_out("{:<42}{}\n", id, vectors::purpose_of(id));
    }
    return exit_passed;
  }
  if (arguments.ops.empty()) throw InputError("expected an op, or all (see --list)");
  const StatusLine status;
  const std::size_t cases =
      write_vectors(selection, arguments.out,
                    {arguments.raw, !arguments.no_expected, std::cref(status)})
          .size();
  print_out("wrote {} case{} to {}\n", cases, cases == 1 ? "" : "s", arguments.out);
  return exit_passed;
}

}  // namespace

Action vectors(Command& command) {
  const auto o = std::make_shared<VectorsArguments>();
  command.describe("Write inputs and expected outputs for single ops, with the hard cases",
                   "step5 vectors select-regions,sparse-attention --out vectors");
  command
      .add("ops", o->ops,
           "all, or ops or case ids with commas between them; ids may hold *. rope-table and "
           "nvfp4-* must be named")
      .value("OP");
  command.add("--out", o->out, "The folder to write").value("DIR");
  command.flag("--list", o->list, "Print the cases instead");
  command.add("--size", o->size, "small, real, all (default), or quick: the small and a few real")
      .value("SIZE");
  command.add("--model", o->model, "Take the shapes from this model or config.json").value("MODEL");
  command.add("--seed", o->seed, 0, INT64_MAX, "The seed of the inputs (default: 1)");
  command.flag("--raw", o->raw, "Write a .bin file for each tensor, in place of safetensors");
  command.flag("--no-expected", o->no_expected, "Leave out the expected outputs");
  command.add_threads();
  return [o] { return write_or_list(*o); };
}

}  // namespace step5::commands
