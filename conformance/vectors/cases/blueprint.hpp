// The bundled cases, as instructions that work for any config and seed.
#pragma once

#include "conformance/vectors/cases/draft.hpp"

namespace step5::vectors {

/// The sizes that have a case.
enum class Sizes {
  both,
  both_quick,  ///< and the real one is in the quick set
  real,        ///< and custom
  real_quick,
};

struct Blueprint {
  std::string op;
  std::string name;
  std::string purpose;
  std::function<void(Draft&)> fill;
  Sizes sizes = Sizes::both;
};

using Blueprints = std::vector<Blueprint>;

Blueprints norm_blueprints();
Blueprints elementwise_blueprints();
Blueprints product_blueprints();
Blueprints routing_blueprints();
Blueprints indexer_blueprints();
Blueprints selector_blueprints();
Blueprints attention_blueprints();
Blueprints part_blueprints();

/// The ids that some pattern names, or all if there is no pattern. A pattern is an op, the start
/// of an id up to a slash, or a glob. One that names nothing in `where` is an InputError.
std::vector<std::string> matching(const std::vector<std::string>& ids,
                                  const std::vector<std::string>& patterns,
                                  const std::string& where);

}  // namespace step5::vectors
