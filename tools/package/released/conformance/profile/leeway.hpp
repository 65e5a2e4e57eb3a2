#include "conformance/profile/permitted.hpp"

namespace step5 {

using Leeway = PermittedVariant;

inline std::vector<Leeway> leeway_of(const Graph& graph, const Profile& profile) {
  return permitted_variants(graph, profile);
}

}  // namespace step5
