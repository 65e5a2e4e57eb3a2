#include "ref_cpu/tests/support/parts.hpp"

#include "ref_cuda/tests/runs.hpp"

namespace step5::testing {
namespace {

void check_tower(const Model& model, Index stride = 1) {
  const Rows patches = drawn_patches(model);
  Recorder expected(stride);
  const Rows rows = make_host_engine(model, cpu::evaluator())->encode(patches, &expected);
  for (const cuda::Dot16 mode : both_modes) {
    INFO(model.name << ", a grid of " << model.config.grid << ", " << name_of(mode));
    const auto device = cuda::make_engine(model, mode);
    Recorder found(stride);
    device->encode(patches, &found);
    CHECK_THAT(found.difference_from(expected), Catch::Equals(""));
    CHECK_THAT(difference(device->encode(patches), rows), Catch::Equals(""));
  }
}

}  // namespace

TEST_CASE("every tap of a small tower matches") {
  check_tower(odd_tower(1, 4));
  check_tower(tower_of(open_model("synth:mini-vision:1:vision_config.layers=1"), 168));
}

TEST_CASE("every tap of the tower matches on an overview and a crop", "[slow]") {
  check_tower(odd_tower(1, 12));
  check_tower(tower_of(fixture_model("mini-vision"), 112));
  check_tower(tower_of(fixture_model("lean-vision"), 504), 7);
}

TEST_CASE("the prediction stages match, with image rows and with drafts", "[slow]") {
  const Model model = GENERATE(odd_stages(1), with_stages(fixture_model("mini-mtp")));
  const Passes passes{1, 1, 30, 1, 2};
  const std::vector<Token> tokens = tokens_for(model, passes);
  const Rows images = drawn_rows(2, {0, 5, 6, 32}, model.config.hidden);
  const auto host = make_host_engine(model, cpu::evaluator());
  const auto device = cuda::make_engine(model);
  Recorder expected;
  Recorder found;
  host->reset(images);
  device->reset(images);
  CHECK(same_logits(device->feed(tokens, passes, &found), host->feed(tokens, passes, &expected)));
  CHECK_THAT(found.difference_from(expected), Catch::Equals(""));

  for (Index accepted = 0; accepted <= 3; ++accepted) {
    std::vector<Token> pass = host->draft(tokens[accepted], 3);
    CHECK(device->draft(tokens[accepted], 3) == pass);
    pass.insert(pass.begin(), tokens[accepted]);
    CHECK(same_logits(device->feed(pass), host->feed(pass)));
    for (Engine* engine : {host.get(), device.get()})
      engine->roll_back(engine->position() - 3 + accepted);
  }
}

}  // namespace step5::testing
