#include "conformance/certify/suite/areas.hpp"

#include <fmt/format.h>

#include <array>

#include "conformance/certify/protocol/wanted.hpp"
#include "conformance/certify/suite/schedules.hpp"
#include "fixtures/fixtures.hpp"
#include "ref_cpu/base/error.hpp"

namespace step5::certify {
namespace {

using Kind = Area::Kind;

constexpr std::array<std::string_view, 4> tier_names{"none", "short", "dense", "sparse"};

// clang-format off
constexpr Area port_areas[] = {
    {"bf16",          Kind::format, Tier::brief,  false, "BF16 experts"},
    {"fp8",           Kind::format, Tier::brief,  false, "FP8 experts, as in the release"},
    {"nvfp4",         Kind::format, Tier::brief,  false, "Experts converted to NVFP4"},
    {"boundaries",    Kind::model,  Tier::brief,  true,  "Lengths around a region and the window"},
    {"decode",        Kind::model,  Tier::brief,  false, "Decode against prefill"},
    {"batch",         Kind::model,  Tier::brief,  false, "Batched requests against single ones"},
    {"repeatability", Kind::model,  Tier::none,   false, "The same bits later, and in a new process"},
    {"dense-limit",   Kind::model,  Tier::dense,  true,  "4,104 tokens, the most that need no selection"},
    {"long-context",  Kind::model,  Tier::sparse, true,  "Past 4,104 tokens"},
    {"selection",     Kind::model,  Tier::sparse, false, "The indexer in every row, with a small topk"},
    {"sparse-decode", Kind::model,  Tier::sparse, false, "Decode steps that complete and select regions"},
    {"prefix",        Kind::serving, Tier::none,  false, "Prefix-cache hits"},
    {"drafts",        Kind::serving, Tier::none,  false, "Rejected drafts, rolled back"},
    {"chunks",        Kind::serving, Tier::none,  false, "Chunked prefill, in dictated sizes"},
    {"crowd",         Kind::serving, Tier::none,  false, "Staggered requests that share passes"},
    {"harsh",         Kind::serving, Tier::none,  false, "Weights with the traits of trained ones"},
    {"very-long",     Kind::serving, Tier::none,  false, "Past 131,072 tokens"},
    {"mtp",           Kind::part,   Tier::none,   false, "The stages of multi-token prediction"},
    {"images",        Kind::part,   Tier::none,   false, "The text model on a prompt with image rows"},
    {"vision",        Kind::part,   Tier::none,   false, "The vision tower, on an overview and a crop"},
    {"tile",          Kind::text,   Tier::none,   false, "Tiling images, and their placeholders"},
    {"ops",           Kind::ops,    Tier::none,   false, "Single kernels, on the op vectors"},
    {"detokenize",    Kind::text,   Tier::none,   false, "Decoding token by token"},
    {"tokenize",      Kind::text,   Tier::none,   false, "The tokenizer"},
    {"frame",         Kind::text,   Tier::none,   false, "Chat framing"},
    {"parse",         Kind::text,   Tier::none,   false, "Reasoning and tool calls"},
};

constexpr Area server_areas[] = {
    {"dense-mlp",      Kind::probe, Tier::brief,  true,  "The norms, the dense MLP and the head"},
    {"attention",      Kind::probe, Tier::brief,  true,  "Sliding-window attention"},
    {"router",         Kind::probe, Tier::brief,  true,  "The choice and the weights of experts"},
    {"experts",        Kind::probe, Tier::brief,  true,  "Routed and shared experts in BF16"},
    {"fp8",            Kind::probe, Tier::brief,  false, "FP8 experts, as in the release"},
    {"full-attention", Kind::probe, Tier::brief,  true,  "Full attention"},
    {"dense-limit",    Kind::probe, Tier::dense,  true,  "4,104 tokens, the most that need no selection"},
    {"long-context",   Kind::probe, Tier::sparse, true,  "Past 4,104 tokens"},
    {"indexer",        Kind::probe, Tier::sparse, false, "The indexer, with a small topk"},
};
// clang-format on

/// The most for which `mini` needs no selection. It passes that fixture's window.
constexpr Index brief_length = 40;

std::vector<ModelCase> boundary_cases(const Geometry& small, const Geometry& large) {
  std::vector<ModelCase> cases{{small.name, {{1}}}};
  const auto around = [&](const Geometry& fixture, Index length) {
    for (const Index step : {-1, 0, 1}) cases.push_back({fixture.name, {{length + step}}});
  };
  around(small, small.region);
  if (small.name != large.name) around(small, small.window);
  around(large, large.window);
  return cases;
}

std::vector<ModelCase> part_cases(std::string_view area, const std::string& fixture) {
  using enum ModelCase::Part;
  if (area == "vision") {
    return {{.fixture = fixture + "-vision", .title = "overview", .part = overview},
            {.fixture = fixture + "-vision", .title = "crop", .part = crop}};
  }
  const ModelCase::Part part = area == "mtp" ? stages : image_rows;
  const std::string name = fixture + (part == stages ? "-mtp" : "-vision");
  return {{.fixture = name, .lengths = {{brief_length}}, .part = part},
          {.fixture = name, .lengths = {{brief_length - 1, 6}}, .part = part}};
}

}  // namespace

Geometry::Geometry(std::string fixture) : name(std::move(fixture)) {
  const Config config = parse_config(fixture_config(name), name);
  region = config.indexer.region;
  window = config.window;
  limit = dense_limit(config);
  first_full =
      std::ranges::find(config.layers, true, &LayerConfig::full_attention) - config.layers.begin();
}

std::string_view name_of(Tier tier) { return tier_names.at(static_cast<int>(tier)); }

std::string_view reach_of(Tier tier) {
  constexpr std::array<std::string_view, 4> reaches{"for no length", "up to 513 tokens",
                                                    "up to 4,104 tokens", "past 4,104 tokens"};
  return reaches.at(static_cast<int>(tier));
}

Tier tier_named(std::string_view name) {
  const auto* found = std::find(tier_names.begin() + 1, tier_names.end(), name);
  if (found != tier_names.end()) return static_cast<Tier>(found - tier_names.begin());
  throw InputError("tier \"{}\" is unknown, expected short, dense or sparse", name);
}

std::span<const Area> areas(Subject subject) {
  if (subject == Subject::server) return server_areas;
  return port_areas;
}

const Area& area_named(std::string_view name, Subject subject) {
  std::vector<std::string_view> names;
  for (const Area& area : areas(subject)) {
    if (area.name == name) return area;
    names.push_back(area.name);
  }
  throw InputError("area \"{}\" is unknown, expected one of {}", name, fmt::join(names, ", "));
}

bool must_rule_out(const Area& area, const Fault& fault) {
  if (fault.verdict != Verdict::wrong || area.kind == Kind::probe) return false;
  if (area.kind == Kind::part) return fault.id.starts_with(std::string(area.name) + "-");
  const bool ignores_selection = fault.id == "dense-past-topk";
  const bool needs_selection =
      ignores_selection || is_in_indexer(fault.variants.front().taps.front());
  if (area.kind == Kind::format) return !needs_selection;
  if (area.name == "selection") return needs_selection;
  if (area.name == "boundaries") return fault.id == "window-off-by-one";
  return area.name == "long-context" && (ignores_selection || fault.id == "window-on-full-layers");
}

std::string ModelCase::name() const {
  if (!title.empty()) return fixture + "-" + title;
  std::string name = fixture;
  for (const auto& [tokens, decoded, prefix] : lengths) {
    name += fmt::format("-{}", tokens - decoded);
    if (decoded > 0) name += fmt::format("+{}", decoded);
  }
  return name;
}

std::vector<ModelCase> cases_of(const Area& area, bool real_widths) {
  if (area.kind == Kind::serving) return serving_cases(area.name, real_widths);
  if (area.kind == Kind::probe) return {};
  using enum ModelCase::Twin;
  const Geometry small(real_widths ? "lean" : "mini");
  const Geometry large(real_widths ? "lean" : "long");
  // Only the selection is new past the limit, so those runs may stop after the first that has one.
  const auto past_limit = [&](Length length) {
    return ModelCase{large.name, {length}, none, true, large.first_full};
  };

  if (area.kind == Kind::format) return {{small.name, {{brief_length}}}};
  if (area.kind == Kind::part) return part_cases(area.name, small.name);
  if (area.name == "boundaries") return boundary_cases(small, large);
  if (area.name == "decode") {
    return {{small.name, {{10, 9}}, prefilled},
            {small.name, {{brief_length, 20}}, prefilled},
            {large.name, {{large.window + 1, 6}}, prefilled}};
  }
  if (area.name == "batch") return {{small.name, {{33}, {7, 3}, {26, 5}}, singles}};
  if (area.name == "repeatability") return {{small.name, {{26}}, repeats}};
  if (area.name == "dense-limit") return {{large.name, {{large.limit}}}};
  // One region in 513 is too little to show in a layer's output. One in five is not.
  if (area.name == "long-context") return {past_limit({large.limit + 1}), past_limit({5120})};

  std::vector<ModelCase> cases;
  if (area.name == "selection" && !real_widths) {
    for (const Index tokens : {small.limit + 1, small.limit + small.region, Index{100}}) {
      cases.push_back({small.name, {{tokens}}, none, true});
    }
  } else if (area.name == "sparse-decode") {
    if (!real_widths) cases.push_back({small.name, {{70, 35}}, prefilled, true});
    cases.push_back(past_limit({large.limit + large.region + 2, large.region + 5}));
  }
  return cases;
}

}  // namespace step5::certify
