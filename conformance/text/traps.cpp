#include "conformance/text/traps.hpp"

namespace step5::text {
namespace {

/// OpenAI's o200k pattern, which starts a new piece at a capital letter.
std::string o200k_split() {
  const std::string lead = R"([^\r\n\p{L}\p{N}]?)";
  const std::string upper = R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])";
  const std::string lower = R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])";
  const std::string contraction = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?";
  return lead + upper + "*" + lower + "+" + contraction + "|" +  //
         lead + upper + "+" + lower + "*" + contraction + "|" +
         R"(\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
}

Encoder with_splits(TokenizerSpec spec, std::vector<std::string> splits) {
  spec.splits = std::move(splits);
  return [tokenizer = Tokenizer(spec)](std::string_view text) { return tokenizer.encode(text); };
}

/// A Llama tokenizer neither splits nor maps bytes. It looks each character up as it stands, and
/// loses those that the byte alphabet lacks: spaces, newlines, CJK.
Encoder as_llama(const TokenizerSpec& spec) {
  return [added = AddedTokens(spec.added), bpe = Bpe(spec)](std::string_view text) {
    std::vector<Token> ids;
    for (auto [rest, token] : added.cut(text)) {
      if (token) {
        ids.push_back(*token);
        continue;
      }
      std::string bytes;
      while (!rest.empty()) {
        const Character character = first_character(rest);
        if (const std::optional<char> byte = byte_spelled_by(character.code)) bytes += *byte;
        rest.remove_prefix(character.size);
      }
      bpe.encode(bytes, ids);
    }
    return ids;
  };
}

Encoder with_extra_bos(const TokenizerSpec& spec) {
  return [tokenizer = Tokenizer(spec)](std::string_view text) {
    std::vector<Token> ids = tokenizer.encode(text);
    ids.insert(ids.begin(), markers::begin.id);
    return ids;
  };
}

}  // namespace

std::vector<Trap> traps_of(const TokenizerSpec& spec) {
  std::vector<Trap> traps;
  if (spec.splits.size() > 1) {
    std::string joined = spec.splits.front();
    for (const std::string& split : std::span(spec.splits).subspan(1)) joined.append("|") += split;
    std::vector<std::string> case_aware = spec.splits;
    case_aware.back() = o200k_split();
    traps = {
        {"splits-joined", "the splits are one alternation; apply each inside the last's pieces",
         with_splits(spec, {joined})},
        {"last-split-only", "digits and CJK are not split off before the last pattern",
         with_splits(spec, {spec.splits.back()})},
        {"o200k-split", "the last split is o200k's pattern, which cuts at capital letters",
         with_splits(spec, case_aware), true}};
  }
  traps.push_back({"llama-class",
                   "loaded as the LlamaTokenizerFast that the checkpoint wrongly declares",
                   as_llama(spec)});
  traps.push_back({"extra-bos", "the tokenizer adds BOS, which the chat format writes itself",
                   with_extra_bos(spec)});
  return traps;
}

}  // namespace step5::text
