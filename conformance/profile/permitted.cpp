#include "conformance/profile/permitted.hpp"

#include "ref_cpu/checkpoint/overlay.hpp"

namespace step5 {
namespace {

/// Makes the taps as another profile would.
Variant following(const Graph& graph, const Profile& other, const std::vector<Tap>& taps) {
  return {taps, [&graph, other](oracle::Recipe& recipe, const Site& site) {
            recipe = oracle::recipe_of(graph[graph.find(site.id)].op, site.id.tap, graph.tokens());
            other.adapt(recipe, site);
            return true;
          }};
}

Variant keeping_fp8_inputs(const Overlay& overlay) {
  return {{Tap::expert_gate, Tap::expert_up, Tap::expert_out},
          [&overlay](oracle::Recipe& recipe, const Site& /*site*/) {
            auto& op = std::get<oracle::ops::ExpertLinear>(recipe.op);
            if (op.input || !overlay.replaces_fp8(op.stack.values.spec.name)) return false;
            op.input = oracle::fp8_blocks;
            return true;
          }};
}

}  // namespace

std::vector<OtherReading> other_readings(const Profile& profile) {
  std::vector<OtherReading> readings;
  for (Profile other : profile.either) {
    other.freedoms = profile.freedoms;
    readings.push_back({other, every_tap(), "", true});
  }
  for (Index i = 0; i < std::ssize(profile.accepted); ++i) {
    const auto [fault, supposed] = profile.accepted[i];
    Profile other = profile;
    other.accepted.erase(other.accepted.begin() + i);
    readings.push_back(
        {other, supposed->taps,
         fmt::format("the profile accepts {}, which the port does not show", fault->id)});
    for (const Variant& form : fault->variants) {
      if (&form == supposed) continue;
      other.accepted = profile.accepted;
      other.accepted[i].form = &form;
      std::vector<Tap> taps = form.taps;
      taps.insert(taps.end(), supposed->taps.begin(), supposed->taps.end());
      readings.push_back({other, taps});
    }
  }
  return readings;
}

std::vector<PermittedVariant> permitted_variants(const Graph& graph, const Profile& profile) {
  std::vector<PermittedVariant> permitted;
  if (const Overlay* overlay = overlay_of(graph.model()))
    permitted.push_back({keeping_fp8_inputs(*overlay)});
  for (const OtherReading& other : other_readings(profile)) {
    permitted.push_back(
        {following(graph, other.profile, other.taps), other.remark, other.is_by_row});
  }
  return permitted;
}

}  // namespace step5
