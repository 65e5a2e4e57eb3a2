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
  Index drafted = 0;          ///< tokens that the prediction stages proposed
  Index accepted = 0;         ///< those of them that became ids
};

std::string_view name_of(Generation::End end);

/// Hears of each token but a stop token, with the characters that it completes.
using TokenListener = std::function<void(Token id, std::string_view text)>;

/// Feeds `prompt`, then takes the largest logit, the lowest id among equals, again and again.
Generation generate(Engine& engine, const Tokenizer& tokenizer, std::span<const Token> prompt,
                    Index max_tokens, const TokenListener& listen);

/// The same ids and logits by speculative decoding: each pass also checks `drafts` tokens from the
/// prediction stages, and rolls back those from the first wrong one on.
Generation generate(Engine& engine, const Tokenizer& tokenizer, std::span<const Token> prompt,
                    Index max_tokens, const TokenListener& listen, Index drafts);

}  // namespace step5::text
