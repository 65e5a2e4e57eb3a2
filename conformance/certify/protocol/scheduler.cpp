#include "conformance/certify/protocol/scheduler.hpp"

#include <deque>

#include "conformance/certify/protocol/schedule.hpp"
#include "golden/recorder.hpp"

namespace step5::certify {
namespace {

/// Keeps the rows of drafts from a recorder.
class AcceptedRows : public TapSink {
 public:
  AcceptedRows(Recorder& recorder, const Config& config, Index end)
      : recorder_(recorder), config_(config), end_(end) {}

  bool wants(TapId tap, Index position) const override {
    return position < row_count(config_, tap, end_) && recorder_.wants(tap, position);
  }
  bool may_want(TapId tap) const override { return recorder_.may_want(tap); }
  void take(TapId tap, const Rows& rows) override { recorder_.take(tap, rows); }

 private:
  Recorder& recorder_;
  const Config& config_;
  Index end_;
};

class Scheduler {
 public:
  Scheduler(Engine& engine, const std::vector<Sequence>& sequences)
      : engine_(engine), sequences_(sequences), hit_at_(sequences.size()) {
    for (const Sequence& sequence : sequences) {
      recorders_.emplace_back(engine.model().config, sequence.tokens,
                              Selection{.globs = tap_names(sequence.taps),
                                        .rows = sequence.rows,
                                        .whole = sequence.whole,
                                        .last_logits_only = true,
                                        .first_position = sequence.cached()},
                              sequence.out, Path(), sequence.image);
      if (sequence.cached() == 0) continue;
      const auto [of, tokens] = origin_of(sequences, *sequence.prefix);
      hit_at_[of][tokens];
    }
  }

  void run(const Feed& feed) {
    turn_to(feed.sequence);
    const Sequence& sequence = sequences_[feed.sequence];
    const Index end = engine_.position() + feed.tokens;
    std::map<Index, SavedSequence>& hits = hit_at_[feed.sequence];
    AcceptedRows sink(recorders_[feed.sequence], engine_.model().config, end);
    // A window keeps too little to go back to a prefix, so the pass is cut where one ends.
    while (engine_.position() < end) {
      const auto hit = hits.upper_bound(engine_.position());
      const Index stop = hit == hits.end() ? end : std::min(end, hit->first);
      std::vector<Token> pass(sequence.tokens.begin() + engine_.position(),
                              sequence.tokens.begin() + stop);
      if (stop == end) pass.insert(pass.end(), feed.rejected.begin(), feed.rejected.end());
      engine_.feed(pass, &sink);
      if (engine_.position() > stop) engine_.roll_back(stop);
      if (hits.contains(stop)) hits[stop] = engine_.save();
    }
    if (end < sequence.length()) return;
    recorders_[feed.sequence].finish({});
    loaded_.reset();
  }

 private:
  void turn_to(Index index) {
    if (loaded_ == index) return;
    if (loaded_) waiting_[*loaded_] = engine_.save();
    loaded_ = index;
    if (const auto saved = waiting_.extract(index)) {
      engine_.restore(saved.mapped());
    } else if (sequences_[index].cached() > 0) {
      const auto [of, tokens] = origin_of(sequences_, *sequences_[index].prefix);
      engine_.restore(hit_at_[of].at(tokens));
    } else {
      const Sequence& sequence = sequences_[index];
      engine_.reset(sequence.image
                        ? placed(*sequence.image, engine_.model().config, sequence.tokens)
                        : Rows());
    }
  }

  Engine& engine_;
  const std::vector<Sequence>& sequences_;
  std::deque<Recorder> recorders_;
  std::vector<std::map<Index, SavedSequence>> hit_at_;  // by sequence and position
  std::map<Index, SavedSequence> waiting_;
  std::optional<Index> loaded_;
};

}  // namespace

void run_job(Engine& engine, const Job& job) {
  Scheduler scheduler(engine, job.sequences);
  for (const Step& step : steps_of(job)) {
    for (const Feed& feed : step) scheduler.run(feed);
  }
}

}  // namespace step5::certify
