// What a program may count on when it derives from Recorder.
#include "golden/recorder.hpp"

#include <catch2/catch.hpp>

#include "fixtures/fixtures.hpp"
#include "ref_cpu/tests/support/tiny.hpp"
#include "ref_cpu/vector/cpu.hpp"

namespace step5 {
namespace {

using RowsTaken = std::map<std::string, Positions>;

constexpr TapId selected_tap{0, Tap::out};
constexpr TapId other_tap{1, Tap::q_proj};

class NotingRecorder : public Recorder {
 public:
  using Recorder::Recorder;
  void take(TapId tap, const Rows& rows) override { taken[tap.name()] = rows.positions(); }

  RowsTaken taken;
};

class WantsOtherRows : public NotingRecorder {
 public:
  using NotingRecorder::NotingRecorder;
  bool wants(TapId tap, Index position) const override {
    return position == 1 ? tap == other_tap : Recorder::wants(tap, position);
  }
};

class WantsThroughWantedAmong : public NotingRecorder {
 public:
  using NotingRecorder::NotingRecorder;
  bool wants(TapId tap, Index position) const override {
    return !wanted_among(tap, {position}).empty();
  }
  Positions wanted_among(TapId tap, const Positions& positions) const override {
    return without(Recorder::wanted_among(tap, positions), {0});
  }
};

}  // namespace

TEST_CASE("engines follow a Recorder's subclass, whichever questions it overrides") {
  const Model model = synthetic_model("odd", testing::odd_config(), 2);
  const std::vector<Token> tokens{5, 77, 3};
  const Selection selection{.globs = {selected_tap.name()}};
  const auto taken_by = [&](auto&& recorder) {
    make_host_engine(model, cpu::evaluator())->feed(tokens, &recorder);
    return recorder.taken;
  };
  CHECK(taken_by(NotingRecorder(model.config, tokens, selection)) ==
        RowsTaken{{selected_tap.name(), {0, 1, 2}}});
  CHECK(taken_by(WantsOtherRows(model.config, tokens, selection)) ==
        RowsTaken{{selected_tap.name(), {0, 2}}, {other_tap.name(), {1}}});
  CHECK(taken_by(WantsThroughWantedAmong(model.config, tokens, selection)) ==
        RowsTaken{{selected_tap.name(), {1, 2}}});

  // The cuda engine asks this first.
  CHECK(WantsOtherRows(model.config, tokens, selection).may_want(other_tap));
  CHECK_FALSE(Recorder(model.config, tokens, selection).may_want(other_tap));
}

}  // namespace step5
