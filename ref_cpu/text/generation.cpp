#include "ref_cpu/text/generation.hpp"

#include <algorithm>
#include <cmath>

#include "ref_cpu/base/error.hpp"

namespace step5::text {
namespace {

/// Gives the logits after each token, ahead of time where a draft was right.
class Decoder {
 public:
  Decoder(Engine& engine, Generation& counts) : engine_(engine), counts_(counts) {}

  /// `token` is at `position`. A pass may take `drafts` more.
  std::vector<float> after(Token token, Index position, Index drafts) {
    if (!ahead_.empty() && ahead_.front() == token) {
      ahead_.erase(ahead_.begin());
      ++counts_.accepted;
    } else {
      if (engine_.position() > position) engine_.roll_back(position);
      ahead_ = drafts > 0 ? engine_.draft(token, drafts) : std::vector<Token>();
      if (ahead_.empty()) return engine_.feed({&token, 1});
      counts_.drafted += drafts;
      std::vector<Token> pass = ahead_;
      pass.insert(pass.begin(), token);
      TapCopy all(output_tap(engine_.model().config, Tap::logits), position, nullptr);
      engine_.feed(pass, &all);
      logits_ = std::move(all.rows());
    }
    return {logits_.at(position).begin(), logits_.at(position).end()};
  }

 private:
  Engine& engine_;
  Generation& counts_;
  std::vector<Token> ahead_;  // fed, and not yet confirmed
  Rows logits_;
};

Token most_likely(const std::vector<float>& logits, const Model& model, Index position) {
  if (std::ranges::any_of(logits, [](float logit) { return std::isnan(logit); })) {
    throw InputError("{}: the logits at position {} hold NaN, expected numbers", model.name,
                     position);
  }
  return greedy_token(logits);
}

}  // namespace

std::string_view name_of(Generation::End end) {
  constexpr std::string_view names[] = {"stop_token", "max_tokens", "context"};
  return names[static_cast<int>(end)];
}

Generation generate(Engine& engine, const Tokenizer& tokenizer, std::span<const Token> prompt,
                    Index max_tokens, const TokenListener& listen) {
  return generate(engine, tokenizer, prompt, max_tokens, listen, 0);
}

Generation generate(Engine& engine, const Tokenizer& tokenizer, std::span<const Token> prompt,
                    Index max_tokens, const TokenListener& listen, Index drafts) {
  const Index context = engine.model().config.max_positions;
  Generation result;
  Decoder decoder(engine, result);
  Utf8Stream characters;
  Index position = engine.position() + std::ssize(prompt) - 1;  // of the last token that is fed
  while (std::ssize(result.ids) < max_tokens) {
    if (result.ids.empty()) {
      result.logits = engine.feed(prompt);
    } else {
      ++position;
      const Index room = std::min(max_tokens - std::ssize(result.ids), context - position) - 1;
      result.logits = decoder.after(result.ids.back(), position, std::min(drafts, room));
    }
    const Token id = result.ids.emplace_back(most_likely(result.logits, engine.model(), position));
    if (std::ranges::count(stop_tokens, id) > 0) {
      result.end = Generation::End::stop_token;
      break;
    }
    const std::string text = characters.push(tokenizer.bytes_of(id));
    result.text += text;
    listen(id, text);
    if (position + 1 == context) {
      result.end = Generation::End::context;
      break;
    }
  }
  if (engine.position() > position + 1) engine.roll_back(position + 1);
  result.text += characters.finish();
  return result;
}

}  // namespace step5::text
