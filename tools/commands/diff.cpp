#include "conformance/diff.hpp"

#include <fmt/core.h>

#include "conformance/report/report.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/json.hpp"
#include "tools/cli/status_line.hpp"
#include "tools/commands/commands.hpp"

namespace step5::commands {
namespace {

struct DiffArguments {
  std::string before;
  std::string after;
  std::string json;
  bool accept = false;
};

std::string as_json(const Difference& d) {
  OrderedJson first;
  if (!d.moved.empty()) first = {{"tap", d.moved.front()}, {"position", nullptr}};
  if (d.first) {
    first.update({{"position", d.first->positions.front()},
                  {"column", d.first->column},
                  {"before", d.first->before},
                  {"after", d.first->after},
                  {"share_differing", d.first->share},
                  {"relative_error", d.first->relative_error},
                  {"may_be_reordering", d.first->may_be_reordering},
                  {"positions", d.first->positions}});
  }
  return to_text({{"format", "step5-diff"},
                  {"version", 1},
                  {"same", d.is_same()},
                  {"first", first},
                  {"compared", d.compared},
                  {"moved", d.moved},
                  {"only_before", d.only_before},
                  {"only_after", d.only_after},
                  {"warnings", d.warnings}});
}

std::string as_text(const Difference& d, const DiffArguments& options) {
  std::string text = d.is_same()       ? fmt::format("SAME: {} taps are identical\n", d.compared)
                     : d.moved.empty() ? std::string("CHANGED: taps are missing\n")
                                       : fmt::format("CHANGED: {} of {} taps moved, first {}\n",
                                                     d.moved.size(), d.compared, d.moved.front());
  if (d.first) {
    const Movement& first = *d.first;
    text += fmt::format("  first    position {}, element {}: was {:.7g}, is {:.7g}\n",
                        first.positions.front(), first.column, first.before, first.after);
    text +=
        fmt::format("  extent   {:.3g}% of the elements, at position {}; relative change {:.1e}\n",
                    100 * first.share, ranges_text(first.positions), first.relative_error);
  }
  if (!d.only_before.empty()) {
    text += fmt::format("  missing  {} taps of the baseline, first {}\n", d.only_before.size(),
                        d.only_before.front());
  }
  if (!d.only_after.empty()) {
    text += fmt::format("  new      {} taps that the baseline lacks, first {}\n",
                        d.only_after.size(), d.only_after.front());
  }
  if (d.is_same()) return text;
  if (!d.moved.empty()) {
    text += d.is_flawed || (d.first && !d.first->may_be_reordering)
                ? "That is more than reordered sums explain. `step5 check` on the new trace looks "
                  "for the cause.\n"
                : "This may be mere reordering of sums. `step5 check` on the new trace tells that "
                  "from a fault.\n";
  }
  return is_digest(options.before)
             ? text + "If the change is intended, run this again with --accept.\n"
             : text;
}

/// Only a digest is ever replaced: a trace holds values that its digest could not bring back.
ExitStatus accept(const DiffArguments& options) {
  if (std::filesystem::exists(options.before)) {
    if (!is_digest(options.before)) {
      throw InputError("{}: is not a digest, expected --accept to write a .json baseline",
                       options.before);
    }
    read_digest(options.before);
  }
  const Digest digest = digest_of(options.after);
  if (!digest.taps_with_nan.empty()) {
    throw InputError("{}: {} holds a NaN or an infinity, expected a baseline without one",
                     options.after, *digest.taps_with_nan.begin());
  }
  write_file(options.before, to_text(digest));
  print_out("accepted {} taps of {} as {}\n", digest.taps.size(), options.after, options.before);
  return exit_passed;
}

ExitStatus run(const DiffArguments& options) {
  const StatusLine status;
  status("hashing " + options.after);
  if (options.accept) return accept(options);
  ResultFile json(options.json, {options.before, options.after});
  const Difference difference = step5::diff(options.before, options.after);
  for (const std::string& warning : difference.warnings) warn(warning);
  json.write(as_json(difference), as_text(difference, options));
  return difference.is_same() ? exit_passed : exit_failed;
}

}  // namespace

Action diff(Command& command) {
  const auto o = std::make_shared<DiffArguments>();
  command.describe("Compare two runs of one engine, bit for bit",
                   "step5 diff baseline.json after.safetensors");
  command.add("before", o->before, "The baseline: a trace or a digest").value("A").required();
  command.add("after", o->after, "The new run: a trace or a digest").value("B").required();
  command.flag("--accept", o->accept, "Write B's digest to A, as the new baseline");
  command.add("--json", o->json, "Write the result as JSON; - for standard output").value("FILE");
  return [o] { return run(*o); };
}

}  // namespace step5::commands
