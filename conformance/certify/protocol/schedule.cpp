#include "conformance/certify/protocol/schedule.hpp"

#include <fmt/core.h>

namespace step5::certify {
namespace {

/// `fed` is empty for a sequence that has not begun.
std::string flaw_in_hit(const std::vector<Sequence>& sequences, const Sequence& sequence,
                        const std::vector<std::optional<Index>>& fed) {
  const auto [of, tokens] = *sequence.prefix;
  if (of >= std::ssize(sequences) || !fed[of] || *fed[of] < tokens)
    return fmt::format("has a prefix of {} tokens that sequence {} has not yet been fed", tokens,
                       of);
  if (std::equal(sequence.tokens.begin(), sequence.tokens.begin() + tokens,
                 sequences[of].tokens.begin()))
    return "";
  return fmt::format("has other tokens in its prefix than sequence {}", of);
}

}  // namespace

std::string flaw_in_schedule(const std::vector<Sequence>& sequences,
                             const std::vector<Step>& steps) {
  if (sequences.empty()) return "has no sequences, expected at least one";
  std::vector<std::optional<Index>> fed(sequences.size());
  for (std::size_t i = 0; i < steps.size(); ++i) {
    std::set<Index> present;
    for (const Feed& feed : steps[i]) {
      const std::string place = fmt::format("in steps[{}], sequence {} ", i, feed.sequence);
      if (feed.sequence >= std::ssize(sequences)) return place + "does not exist";
      if (!present.insert(feed.sequence).second) return place + "is fed twice";
      const Sequence& sequence = sequences[feed.sequence];
      if (!fed[feed.sequence] && sequence.prefix) {
        const std::string flaw = flaw_in_hit(sequences, sequence, fed);
        if (!flaw.empty()) return place + flaw;
      }
      fed[feed.sequence] = fed[feed.sequence].value_or(sequence.cached()) + feed.tokens;
      if (fed[feed.sequence] > sequence.length())
        return place + fmt::format("is fed past its {} tokens", sequence.length());
    }
  }
  for (std::size_t i = 0; i < sequences.size(); ++i) {
    if (fed[i] == sequences[i].length()) continue;
    return fmt::format("the steps take sequence {} to {} tokens, expected all {}", i,
                       fed[i].value_or(0), sequences[i].length());
  }
  return "";
}

void set_prefills(std::vector<Sequence>& sequences, const std::vector<Step>& steps) {
  for (Index i = 0; i < std::ssize(sequences); ++i) {
    Index& prefill = sequences[i].prefill;
    prefill = sequences[i].length();
    for (Positions starts = feed_starts(sequences, steps, i);
         starts.size() > 1 && starts.back() == prefill - 1; starts.pop_back())
      --prefill;
  }
}

std::vector<Step> steps_of(const Job& job) {
  if (!job.steps.empty()) return job.steps;
  std::vector<Step> steps;
  for (Index i = 0; i < std::ssize(job.sequences); ++i) {
    const Sequence& sequence = job.sequences[i];
    const std::vector<Index> passes = prefill_then_decode(sequence.length(), sequence.prefill);
    steps.resize(std::max(steps.size(), passes.size()));
    for (std::size_t pass = 0; pass < passes.size(); ++pass)
      steps[pass].push_back({i, passes[pass]});
  }
  return steps;
}

Positions feed_starts(const std::vector<Sequence>& sequences, const std::vector<Step>& steps,
                      Index sequence) {
  Positions starts;
  Index position = sequences[sequence].cached();
  for (const Step& step : steps) {
    const auto feed = std::ranges::find(step, sequence, &Feed::sequence);
    if (feed != step.end()) starts.push_back(std::exchange(position, position + feed->tokens));
  }
  return starts;
}

Prefix origin_of(const std::vector<Sequence>& sequences, Prefix prefix) {
  while (sequences[prefix.of].prefix && sequences[prefix.of].cached() >= prefix.tokens)
    prefix.of = sequences[prefix.of].prefix->of;
  return prefix;
}

}  // namespace step5::certify
