// The known faults. Each is a replacement for the op that makes a tap.
#pragma once

#include <functional>

#include "conformance/oracle/graph.hpp"
#include "conformance/verdict.hpp"

namespace step5 {

/// Where a replacement is being made.
struct Site {
  const Model& model;
  TapId id;

  const LayerConfig& layer() const { return model.config.layer(id.layer); }
  const LayerWeights& weights() const { return model.layer(id.layer); }
};

/// One way of making a fault.
struct Variant {
  std::vector<Tap> taps;  ///< the first is where the fault is usually seen first
  /// Changes the recipe, or returns false where the fault cannot occur.
  std::function<bool(oracle::Recipe&, const Site&)> edit;

  /// Edits the recipe if the fault can occur at the site, and says whether it did.
  bool apply(oracle::Recipe& recipe, const Site& site) const;
  /// The node's recipe with this fault; empty if the fault leaves the node alone.
  std::optional<oracle::Recipe> recipe_for(const Graph& graph, NodeId node) const;
};

/// A variant that makes these edits one after the other. They must outlive it.
Variant together(const std::vector<const Variant*>& variants);

struct Fault {
  std::string_view id;
  Verdict verdict;
  std::string_view what;  ///< what the port did
  std::string_view fix;
  /// The first is the fault in full. The others are narrower scopes or other constants.
  std::vector<Variant> variants;
};

/// The taps that are a matrix times an input.
std::vector<Tap> product_taps();

/// The text model's in the order of the taps where they are first seen, then those of the
/// prediction stages and of the tower, and last the precisions of a whole port.
const std::vector<Fault>& catalogue();

/// What a conversion of weights can get wrong. These have no variants.
const std::vector<Fault>& conversion_faults();

/// The cause for a selector that differs only among equal scores, in no catalogued way. It stands
/// for any order, so no port can be made to have it, and no trace rules it out.
const Fault& unordered_ties();

/// Any of the above, as a report names it. Null for an unknown id.
const Fault* cause_named(std::string_view id);

/// One of the catalogue. An InputError for an unknown id.
const Fault& fault_named(std::string_view id);

}  // namespace step5
