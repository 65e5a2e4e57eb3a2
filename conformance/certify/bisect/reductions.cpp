#include "conformance/certify/bisect/reductions.hpp"

#include <fmt/format.h>

#include "conformance/certify/protocol/schedule.hpp"
#include "conformance/report/report.hpp"

namespace step5::certify {
namespace {

/// Cuts each sequence to what the steps feed it, and drops those that get nothing.
void fit_to_steps(Job& job) {
  std::erase_if(job.steps, [](const Step& step) { return step.empty(); });
  std::vector<Index> fed(job.sequences.size());
  for (const Step& step : job.steps) {
    for (const Feed& feed : step) fed[feed.sequence] += feed.tokens;
  }
  std::vector<Sequence> kept;
  std::vector<Index> numbers;
  for (std::size_t i = 0; i < fed.size(); ++i) {
    numbers.push_back(fed[i] > 0 ? std::ssize(kept) : INT32_MAX);
    if (fed[i] == 0) continue;
    Sequence& sequence = kept.emplace_back(job.sequences[i]);
    sequence.tokens.resize(sequence.cached() + fed[i]);
    if (!sequence.rows) continue;
    std::erase_if(*sequence.rows, [&](Index row) { return row >= sequence.length(); });
    sequence.rows = united(*sequence.rows, {sequence.length() - 1});
  }
  for (Sequence& sequence : kept) {
    if (sequence.prefix) sequence.prefix->of = numbers[sequence.prefix->of];
  }
  for (Step& step : job.steps) {
    for (Feed& feed : step) feed.sequence = numbers[feed.sequence];
  }
  job.sequences = std::move(kept);
}

/// A sequence's feeds, in order.
std::vector<Feed*> feeds_of(Job& job, Index sequence) {
  std::vector<Feed*> feeds;
  for (Step& step : job.steps) {
    const auto feed = std::ranges::find(step, sequence, &Feed::sequence);
    if (feed != step.end()) feeds.push_back(&*feed);
  }
  return feeds;
}

/// It computes its prefix itself.
void forgo_hit(Job& job, Index sequence) {
  feeds_of(job, sequence).front()->tokens += job.sequences[sequence].cached();
  job.sequences[sequence].prefix.reset();
}

class Reducer {
 public:
  explicit Reducer(const Job& job) : job_(job) {}

  /// An edit removes a feed by giving it no tokens.
  void add(std::string what, const std::function<void(Job&)>& edit) {
    Job job = job_;
    edit(job);
    for (Step& step : job.steps)
      std::erase_if(step, [](const Feed& feed) { return feed.tokens == 0; });
    fit_to_steps(job);
    if (!flaw_in_schedule(job.sequences, job.steps).empty()) return;
    set_prefills(job.sequences, job.steps);
    if (job_text(job) != job_text(job_)) all.push_back({std::move(what), std::move(job)});
  }

  /// Offers an edit of all `count` things, then of each half, and so on down to single ones.
  void add_by_halves(const std::string& what, Index count,
                     const std::function<void(Job&, Index)>& edit) {
    for (Index size = count; size > 0; size = size == 1 ? 0 : ceil_div(size, 2)) {
      for (Index first = 0; first < count; first += size) {
        const Positions chosen = position_range(first, std::min(count, first + size));
        add(fmt::format("{} {}", what, ranges_text(chosen)), [&](Job& job) {
          for (const Index i : chosen) edit(job, i);
        });
      }
    }
  }

  std::vector<Reduction> all;

 private:
  const Job& job_;
};

}  // namespace

std::vector<Reduction> reductions_of(const Job& job, Index sequence, Index position) {
  Reducer reducer(job);
  reducer.add("no steps after the failure", [&](Job& cut) {
    Index end = cut.sequences[sequence].cached();
    for (Step& step : cut.steps) {
      if (end > position) step.clear();
      for (const Feed& feed : step) end += feed.sequence == sequence ? feed.tokens : 0;
    }
  });
  const Index count = std::ssize(job.sequences);
  reducer.add_by_halves("without others among the sequences", count, [&](Job& cut, Index i) {
    for (Feed* feed : feeds_of(cut, i)) feed->tokens *= i == sequence ? 1 : 0;
  });
  reducer.add_by_halves("no prefix hit in sequences", count, forgo_hit);
  reducer.add_by_halves("no drafts in steps", std::ssize(job.steps), [](Job& cut, Index i) {
    for (Feed& feed : cut.steps[i]) feed.rejected.clear();
  });
  reducer.add_by_halves("joined to the next: steps", std::ssize(job.steps), [](Job& cut, Index i) {
    if (i + 1 == std::ssize(cut.steps)) return;
    for (Feed& feed : cut.steps[i]) {
      Step& next = cut.steps[i + 1];
      const auto later = std::ranges::find(next, feed.sequence, &Feed::sequence);
      if (later != next.end() && feed.rejected.empty())
        later->tokens += std::exchange(feed.tokens, 0);
    }
  });
  reducer.add("one sequence in each pass", [](Job& cut) {
    for (const Step& step : std::exchange(cut.steps, {})) {
      for (const Feed& feed : step) cut.steps.push_back({feed});
    }
  });
  reducer.add("no tokens after the failure", [&](Job& cut) {
    Index left = position + 1 - cut.sequences[sequence].cached();
    for (Feed* feed : feeds_of(cut, sequence))
      left -= feed->tokens = std::clamp<Index>(left, 0, feed->tokens);
  });
  return reducer.all;
}

std::string describe_schedule(const Job& job) {
  std::set<std::string_view> traits;
  std::set<Index> begun;
  for (const Step& step : job.steps) {
    if (step.size() > 1) traits.insert("a shared pass");
    for (const Feed& feed : step) {
      if (!feed.rejected.empty()) traits.insert("rejected drafts");
      if (job.sequences[feed.sequence].cached() > 0) traits.insert("a prefix hit");
      if (!begun.insert(feed.sequence).second) traits.insert(feed.tokens > 1 ? "chunks" : "decode");
    }
  }
  const auto counted = [](std::size_t count, std::string_view noun) {
    return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
  };
  return fmt::format("{} in {}{}{}", counted(job.sequences.size(), "sequence"),
                     counted(job.steps.size(), "step"), traits.empty() ? "" : ", with ",
                     fmt::join(traits, " and "));
}

}  // namespace step5::certify
