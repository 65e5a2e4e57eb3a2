#include "conformance/certify/suite/prompts.hpp"

#include <fmt/core.h>

#include "conformance/certify/protocol/wanted.hpp"
#include "fixtures/probes.hpp"

namespace step5::certify {
namespace {

class Prompter {
 public:
  Prompter(std::string part, bool real_widths, Seed seed)
      : part_(std::move(part)),
        config_(parse_config(probe_config(part_, real_widths), part_)),
        seed_(seed) {}

  /// From here on a window slides, or a small topk selects.
  Index turn() const { return part_ == "indexer" ? limit() : config_.window; }
  Index limit() const { return dense_limit(config_); }

  /// Each prompt extends the one before.
  ProbeCase growing(Index rows) {
    const Index length = turn() + rows - 24;
    Prompts prompts = last_of(length, rows - 24);
    prompts.rows = united(prompts.rows, position_range(0, 24));
    return {"growing", part_, {prompts}};
  }

  /// The first request has to compute all of it.
  ProbeCase long_prompt(Index length) {
    return {fmt::format("prompt-{}", length), part_, {last_of(length, 16)}};
  }

  /// They part on the boundary of a page and a region, and off it.
  ProbeCase shared_prefixes() {
    ProbeCase plan{"shared-prefixes", part_, {last_of(turn() + 40, 12)}};
    for (const Index common : {(turn() + 16) / 16 * 16, turn() + 21}) {
      Prompts& branch = plan.sequences.emplace_back(last_of(common + 16, 12));
      std::copy_n(plan.sequences[0].tokens.begin(), common, branch.tokens.begin());
    }
    return plan;
  }

  ProbeCase concurrent() {
    ProbeCase plan{"concurrent", part_, {}, 5};
    for (const Index length : {Index{12}, turn() + 6, turn() + 31, turn() + 270, turn() + 17})
      plan.sequences.push_back(last_of(length, 10));
    return plan;
  }

  ProbeCase decode() {
    ProbeCase plan{"decode", part_, {}, 3, 16};
    for (const Index length : {Index{3}, turn() - 5, turn() + 13})
      plan.sequences.push_back(last_of(length, 1));
    return plan;
  }

 private:
  Prompts last_of(Index length, Index rows) {
    Config ordinary = config_;
    ordinary.vocabulary -= silent_ids;
    Prompts prompts{random_tokens(ordinary, seed_ + (++drawn_ << 32), length),
                    position_range(length - rows, length)};
    for (Token& token : prompts.tokens) token += silent_ids;
    return prompts;
  }

  std::string part_;
  Config config_;
  Seed seed_;
  Seed drawn_ = 0;
};

}  // namespace

std::vector<ProbeCase> probe_cases(const Area& area, bool real_widths, Seed seed) {
  if (area.kind != Area::Kind::probe || (area.name == "indexer" && real_widths)) return {};
  if (area.name == "dense-limit" || area.name == "long-context") {
    Prompter full("full-attention", real_widths, ~seed + Seed(area.tier));
    // One region in 513 is too little to show. One in five is not.
    return {full.long_prompt(area.name == "dense-limit" ? full.limit() : 5120)};
  }
  Prompter ask(std::string(area.name), real_widths, seed);
  if (area.name != "indexer" && !area.name.ends_with("attention"))
    return {ask.growing(64), ask.decode()};
  std::vector<ProbeCase> cases{ask.growing(area.name == "indexer" ? 96 : 64), ask.shared_prefixes(),
                               ask.concurrent(), ask.decode()};
  if (area.name != "indexer") cases.push_back(ask.long_prompt(513));
  return cases;
}

}  // namespace step5::certify
