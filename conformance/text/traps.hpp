// Mistakes that ports make in the tokenizer, reproduced so that they can be recognised.
#pragma once

#include "ref_cpu/text/tokenizer.hpp"

namespace step5::text {

using Encoder = std::function<std::vector<Token>(std::string_view)>;

struct Trap {
  std::string_view id;
  std::string_view explanation;
  Encoder encode;
  /// No published encoding rules it out, so only the release's tokenizer.json can condemn it.
  bool is_plausible = false;
};

std::vector<Trap> traps_of(const TokenizerSpec& spec);

}  // namespace step5::text
