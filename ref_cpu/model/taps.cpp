// What is true of a tap in any layer, read off the graph of a model with a layer of each kind.
#include "ref_cpu/model/taps.hpp"

#include <algorithm>
#include <array>
#include <charconv>

#include "ref_cpu/model/graph.hpp"

namespace step5 {
namespace {

#define STEP5_NAME(tap) std::string_view(#tap),
constexpr std::array tap_names{STEP5_TAPS(STEP5_NAME)};
#undef STEP5_NAME

constexpr std::string_view tower_prefix = "vision_";

class ShapesOnly : public WeightSource {
 public:
  bool contains(const std::string& /*name*/) const override { return false; }
  void require(const TensorSpec& /*spec*/) const override {}
  Matrix read(const TensorSpec& spec, Index /*first_row*/, Index /*rows*/) const override {
    throw std::logic_error(spec.name + " has only a shape");
  }
};

/// Its ops cannot be run.
ModelGraph weightless_graph(const Config& config, Index tokens) {
  static const auto shapes = std::make_shared<ShapesOnly>();
  return graph_of(Model("", config, shapes), tokens);
}

struct TapFacts {
  Index rank = -1;
  Stage stage = Stage::layers;
  RowLayout row{{0}};
  bool is_history = false;
  bool is_in_indexer = true;
};

struct TapTable {
  TapTable(const std::vector<Config>& configs, Index tokens) {
    for (const Config& config : configs) add(weightless_graph(abridged(config), tokens));
  }

  static Config abridged(Config config) {
    config.layers = {{.full_attention = config.indexer.region > 0}, {}, {.moe = true}};
    config.parts.stages.assign(1, {});
    config.stages = 1;
    config.parts.tower.blocks = std::ssize(config.layers);
    return config;
  }

  void add(const ModelGraph& graph) {
    for (const ModelNode& node : graph) {
      TapFacts& own = facts[static_cast<int>(node.id.tap)];
      if (node.stage != Stage::prediction) own.stage = node.stage;
      own.row = node.row;
      own.is_in_indexer &= node.stage == Stage::layers && node.id.layer == 0;
      for (std::size_t i = 0; i < node.inputs.size(); ++i) {
        if (!node.reaches[i]) continue;
        const ModelNode& read = graph[node.inputs[i]];
        facts[static_cast<int>(read.id.tap)].is_history = true;
        if (is_move(read.id.tap))
          facts[static_cast<int>(graph[read.inputs[0]].id.tap)].is_history = true;
      }
    }
    put_in_order(graph);
  }

  /// A run of taps that earlier layers lack goes before the next tap that they have.
  void put_in_order(const ModelGraph& graph) {
    Index new_taps = 0;
    for (const ModelNode& node : graph) {
      const auto known = std::ranges::find(order, node.id.tap);
      if (known == order.end()) {
        order.push_back(node.id.tap);
        new_taps = node.stage == Stage::output ? 0 : new_taps + 1;
        continue;
      }
      if (known < order.end() - new_taps) std::rotate(known, order.end() - new_taps, order.end());
      new_taps = 0;
    }
    for (Index i = 0; i < std::ssize(order); ++i) facts[static_cast<int>(order[i])].rank = i;
  }

  const TapFacts& operator[](Tap tap) const { return facts.at(static_cast<int>(tap)); }

  std::array<TapFacts, tap_names.size()> facts;
  std::vector<Tap> order;
};

const TapTable& table_of_any_model() {
  static const TapTable table(
      {{.heads = {1, 1, 1}, .indexer = {{1, 1, 1}, 0, 1, 1}},
       {.heads = {1, 1, 1}, .parts = {.tower = {.width = 1, .patch = 1}}, .grid = 1}},
      0);
  return table;
}

/// Callers go through all the taps of one model, so the last table is kept.
const RowLayout& layout_of(const Config& config, Tap tap, Index tokens) {
  thread_local std::optional<std::tuple<Config, Index, TapTable>> last;
  if (!last || std::get<Config>(*last) != config || std::get<Index>(*last) != tokens) {
    last.emplace(config, tokens, TapTable({config}, tokens));
  }
  return std::get<TapTable>(*last)[tap].row;
}

}  // namespace

const std::vector<Tap>& every_tap() { return table_of_any_model().order; }
Stage stage_of(Tap tap) { return table_of_any_model()[tap].stage; }
DType type_of(Tap tap) { return table_of_any_model()[tap].row.type; }
bool is_history(Tap tap) { return table_of_any_model()[tap].is_history; }
bool follows_slots(Tap tap) { return table_of_any_model()[tap].row.by_slot; }
bool is_in_indexer(Tap tap) { return table_of_any_model()[tap].is_in_indexer; }
bool is_in_tower(Tap tap) { return name_of(tap).starts_with(tower_prefix); }

bool is_layer_output(Tap tap) {
  return role_of(tap) == Tap::out || tap == Tap::final_norm || role_of(tap) == Tap::logits;
}

bool is_move(Tap tap) {
  using enum Tap;
  constexpr std::array moves{next_embed, joined,   vision_patches,  vision_q,
                             vision_k,   vision_v, vision_windows1, vision_windows2};
  return std::ranges::count(moves, tap) > 0;
}

Tap role_of(Tap tap) {
  using enum Tap;
  switch (tap) {
    case vision_attn_norm:
      return attn_norm;
    case vision_attn_heads:
      return attn_heads;
    case vision_attn_residual:
      return attn_residual;
    case vision_ffn_norm:
      return ffn_norm;
    case vision_pre_norm:
    case vision_out:
      return out;
    case vision_image_rows:
      return logits;
    default:
      return tap;
  }
}

Stage stage_of(TapId id) { return id.mtp() ? Stage::prediction : stage_of(id.tap); }

Index depth_of(const Config& config, Index layer) {
  return layer < first_stage_layer ? layer : layer - first_stage_layer + std::ssize(config.layers);
}

Positions depths_of(const Config& config, const Positions& layers) {
  Positions depths;
  for (const Index layer : layers) depths = united(depths, {depth_of(config, layer)});
  return depths;
}

std::vector<Index> layers_of(const Config& config) {
  return united(position_range(0, std::ssize(config.layers)),
                position_range(first_stage_layer, first_stage_layer + config.stages));
}

std::vector<Tap> in_model_order(const std::set<Tap>& taps) {
  std::vector<Tap> ordered = every_tap();
  std::erase_if(ordered, [&](Tap tap) { return !taps.contains(tap); });
  return ordered;
}

std::string_view name_of(Tap tap) { return tap_names.at(static_cast<int>(tap)); }

std::strong_ordering TapId::operator<=>(const TapId& other) const {
  if (layer != other.layer) return layer <=> other.layer;
  return table_of_any_model()[tap].rank <=> table_of_any_model()[other.tap].rank;
}

std::string_view short_name_of(Tap tap) {
  return name_of(tap).substr(is_in_tower(tap) ? tower_prefix.size() : 0);
}

std::string TapId::name() const {
  const std::string own(short_name_of(tap));
  if (mtp()) return "mtp." + std::to_string(*mtp()) + "." + own;
  const std::string number = stage_of(tap) == Stage::layers ? std::to_string(layer) + "." : "";
  return (is_in_tower(tap) ? "vision." : number.empty() ? "" : "layers.") + number + own;
}

std::optional<TapId> parse_tap(std::string_view name, Index layers) {
  const std::string kind = std::string(name.starts_with("vision.") ? tower_prefix : "")
                               .append(name.substr(name.rfind('.') + 1));
  const auto found = std::ranges::find(tap_names, kind);
  if (found == tap_names.end()) return std::nullopt;
  TapId id{layers, static_cast<Tap>(found - tap_names.begin())};
  if (stage_of(id.tap) == Stage::input) id.layer = -1;
  std::int32_t number = 0;
  std::from_chars(name.begin() + (name.find('.') + 1), name.end(), number);
  if (stage_of(id.tap) == Stage::layers) id.layer = number;
  if (name.starts_with("mtp.")) id.layer = first_stage_layer + number;
  return id.name() == name && !is_move(id.tap) ? std::optional(id) : std::nullopt;
}

TapId output_tap(const Config& config, Tap tap) { return {std::ssize(config.layers), tap}; }

std::vector<TapId> taps_of(const Config& config) {
  std::vector<TapId> taps;
  for (const ModelNode& node : weightless_graph(config, 0)) {
    if (!is_move(node.id.tap)) taps.push_back(node.id);
  }
  return taps;
}

Shape row_shape(const Config& config, Tap tap, Index tokens) {
  return layout_of(config, tap, tokens).shape;
}

Index row_width(const Config& config, Tap tap, Index tokens) {
  return layout_of(config, tap, tokens).width();
}

Index row_count(const Config& config, Tap tap, Index tokens) {
  return tokens / layout_of(config, tap, tokens).tokens_per_row;
}

Index row_count(const Config& config, TapId id, Index tokens) {
  return std::max<Index>(row_count(config, id.tap, tokens) - (id.mtp().value_or(-1) + 1), 0);
}

}  // namespace step5
