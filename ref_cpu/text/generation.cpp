#include "ref_cpu/text/generation.hpp"

#include <algorithm>
#include <cmath>

#include "ref_cpu/base/error.hpp"

namespace step5::text {
namespace {

Token most_likely(const std::vector<float>& logits, const Engine& engine) {
  if (std::ranges::any_of(logits, [](float logit) { return std::isnan(logit); })) {
    throw InputError("{}: the logits at position {} hold NaN, expected numbers",
                     engine.model().name, engine.position() - 1);
  }
  return static_cast<Token>(std::ranges::max_element(logits) - logits.begin());
}

}  // namespace

std::string_view name_of(Generation::End end) {
  constexpr std::string_view names[] = {"stop_token", "max_tokens", "context"};
  return names[static_cast<int>(end)];
}

Generation generate(Engine& engine, const Tokenizer& tokenizer, std::span<const Token> prompt,
                    Index max_tokens, const TokenListener& listen) {
  Generation result;
  Utf8Stream characters;
  while (std::ssize(result.ids) < max_tokens) {
    result.logits = engine.feed(result.ids.empty() ? prompt : std::span(result.ids).last(1));
    const Token id = result.ids.emplace_back(most_likely(result.logits, engine));
    if (std::ranges::count(stop_tokens, id) > 0) {
      result.end = Generation::End::stop_token;
      break;
    }
    const std::string text = characters.push(tokenizer.bytes_of(id));
    result.text += text;
    listen(id, text);
    if (engine.position() == engine.model().config.max_positions) {
      result.end = Generation::End::context;
      break;
    }
  }
  result.text += characters.finish();
  return result;
}

}  // namespace step5::text
