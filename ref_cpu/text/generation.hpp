// Greedy decoding.
#pragma once

#include "ref_cpu/model/engine.hpp"
#include "ref_cpu/text/tokenizer.hpp"

namespace step5::text {

/// The end of a turn, and the two ids that the release's config.json gives as `eos_token_id`.
constexpr Token stop_tokens[] = {markers::turn_end.id, 1, 2};

struct Generation {
  enum class End { stop_token, max_tokens, context };

  std::vector<Token> ids;  ///< with the stop token
  std::string text;        ///< without it
  End end = End::max_tokens;
  std::vector<float> logits;  ///< those that chose the last id
};

std::string_view name_of(Generation::End end);

/// Hears of each token but a stop token, with the characters that it completes.
using TokenListener = std::function<void(Token id, std::string_view text)>;

/// Feeds `prompt`, then takes the largest logit, the lowest id among equals, again and again.
Generation generate(Engine& engine, const Tokenizer& tokenizer, std::span<const Token> prompt,
                    Index max_tokens, const TokenListener& listen);

}  // namespace step5::text
