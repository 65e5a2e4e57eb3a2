// What a port does differently on purpose. docs/profiles.md describes the file.
#pragma once

#include "conformance/profile/freedoms.hpp"

namespace step5 {

/// A catalogued fault that the port is allowed, in one of its forms.
struct Accepted {
  const Fault* fault;
  const Variant* form;
};

/// The default is the specification.
struct Profile {
  std::string name;
  oracle::Format activations = oracle::bf16;
  oracle::Format indexer = oracle::e4m3;  ///< of the summaries, and of the query that scores them
  std::map<Tap, oracle::Format> tap_types;
  oracle::Coding keys, values, queries;
  std::map<Tap, oracle::Coding> product_inputs;
  oracle::AllReduce all_reduce;
  std::vector<Accepted> accepted;
  /// By weight_format(). They take the place of `product_inputs`.
  std::map<std::string, oracle::Coding, std::less<>> inputs_by_weights;
  oracle::Format attention_weights = oracle::bf16;
  oracle::Format attention_accumulator = oracle::f32;
  bool iterates_rope = false;
  bool has_free_ties = false;
  Index logits = 0;  ///< the port computes only the first so many; zero for all

  // These are whole profiles, without lists of their own.
  std::vector<Profile> either;  ///< a row may follow any of them, in place of this one
  std::vector<Profile> by_layer;
  Positions layers;  ///< of an entry of `by_layer`: where it takes this one's place

  Freedoms freedoms;  ///< not in the file: a check finds them

  /// The model with as many logits as the port has. Open the trace with its config.
  Model cut(const Model& model) const;
  /// Turns the specification's recipe into the port's.
  void adapt(oracle::Recipe& recipe, const Site& site) const;
  /// The model as this port computes it.
  Graph graph(const Model& model, Index tokens) const;
};

/// Products that a profile can name together.
struct ProductGroup {
  std::string_view name;
  std::vector<Tap> taps;
};

/// The first is "all".
const std::vector<ProductGroup>& product_groups();

/// Refuses an unknown key or value with an InputError that starts with `origin`.
Profile parse_profile(std::string_view text, const std::string& origin);
/// A file, or else the name of a profile that comes with the project.
Profile read_profile(const Path& path);

/// The file, with only what departs from the specification.
std::string profile_text(const Profile& profile);
/// The same departures, as a line of "key: value" each.
std::vector<std::string> declarations(const Profile& profile);

}  // namespace step5
