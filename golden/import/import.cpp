#include "golden/import/import.hpp"

#include <fmt/format.h>

#include "golden/import/whole_tap.hpp"
#include "golden/recorder.hpp"
#include "golden/token_file.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/whole_input.hpp"

namespace step5 {
namespace {

std::vector<Token> tokens_of(const Config& config, const ImportRequest& request,
                             const dumps::Map& map, dumps::Dump& dump) {
  if (!request.tokens.empty()) {
    return checked_tokens(config, read_prompt_file(request.tokens), request.tokens.string());
  }
  if (!map.tokens) throw InputError("{}: tokens is missing, expected it or --tokens", map.origin);
  const dumps::Steps steps = steps_in(dump, *map.tokens, dump.find(*map.tokens));
  return checked_tokens(config, joined_ids(dump, *map.tokens, steps), map.tokens->origin);
}

std::vector<std::string> import_warnings(const std::set<std::string_view>& from_rounded_parts,
                                         const std::vector<std::string>& unused) {
  std::vector<std::string> warnings;
  if (!from_rounded_parts.empty()) {
    warnings.push_back(
        fmt::format("{}: the partial sums had been rounded to 16 bits, which the model does not "
                    "do, so expect `approximate` there",
                    fmt::join(from_rounded_parts, ", ")));
  }
  if (!unused.empty()) {
    warnings.push_back(
        fmt::format("the map leaves out {} of the dump's files and tensors, such as {}",
                    unused.size(), unused.front()));
  }
  return warnings;
}

}  // namespace

// Every tap is made twice, since a file's header needs all the shapes first.
Imported import_trace(const Config& config, const ImportRequest& request) {
  refuse_to_overwrite(request.trace, request.map);
  refuse_to_overwrite(request.trace, request.tokens);
  const dumps::Map map = dumps::parse_map(read_document(request.map), request.map.string());
  dumps::Dump dump(request.dump);
  const std::vector<Token> tokens = tokens_of(config, request, map, dump);
  const dumps::ContributionsByTap plan = plan_import(map, config, dump);
  Imported result{std::ssize(tokens)};
  Index made = 0;
  const auto make = [&](TapId id) {
    if (request.progress) request.progress(id.name(), made++, 2 * std::ssize(plan));
    return make_tap(dump, config, result.tokens, id, plan.at(id));
  };

  std::vector<TensorSpec> specs{{"tokens", DType::i32, {result.tokens}}};
  std::set<std::string_view> from_rounded_parts;
  for (const auto& [id, parts] : plan) {
    const dumps::WholeTap tap = make(id);
    specs.push_back(tap.spec);
    if (!tap.positions.empty()) {
      specs.push_back({tap.spec.name + ".positions", DType::i64, {std::ssize(tap.positions)}});
    }
    if (tap.added_rounded_parts) from_rounded_parts.insert(name_of(id.tap));
    result.taps.push_back(tap.spec.name);
  }
  dump.require_unused(request.trace);
  result.warnings = import_warnings(from_rounded_parts,
                                    dump.unused({request.map, request.trace, request.tokens}));

  SafetensorsWriter file(request.trace, specs, {{"step5_trace", std::to_string(trace_version)}});
  file.append("tokens", std::as_bytes(std::span(tokens)));
  for (const auto& [id, parts] : plan) {
    const dumps::WholeTap tap = make(id);
    file.append(tap.spec.name, tap.bytes);
    if (!tap.positions.empty()) {
      file.append(tap.spec.name + ".positions", std::as_bytes(std::span(tap.positions)));
    }
  }
  file.commit();
  return result;
}

}  // namespace step5
