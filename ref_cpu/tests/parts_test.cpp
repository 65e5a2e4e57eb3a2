#include "ref_cpu/tests/support/parts.hpp"

#include <catch2/catch.hpp>

#include "fixtures/text/bundled.hpp"
#include "ref_cpu/scalar/scalar.hpp"
#include "ref_cpu/text/generation.hpp"
#include "ref_cpu/vector/cpu.hpp"

namespace step5::testing {

TEST_CASE("the prediction stages give the same bits on both back ends, for any split") {
  const Model model = odd_stages(1);
  const std::vector<Token> tokens = random_tokens(model.config, 1, 19);
  const Rows images = drawn_rows(2, {0, 5, 6, 18}, model.config.hidden);
  AllTaps expected;
  make_host_engine(model, scalar::evaluate)
      ->run_whole(tokens, std::vector<Index>{19}, &expected, {}, images);
  CHECK(expected.bits.at({first_stage_layer + 2, Tap::out}).size() == 16 * 150);

  const auto engine = make_host_engine(model, cpu::evaluator());
  for (const std::vector<Index>& passes : {std::vector<Index>{19}, {1, 1, 1, 13, 1, 2}}) {
    AllTaps found;
    engine->reset(images);
    engine->feed(tokens, passes, &found);
    CHECK_THAT(found.first_difference(expected), Catch::Equals(""));
  }
}

TEST_CASE("an image row takes the place of its token's embedding, and of no other") {
  const Model model = odd_stages(1);
  const Rows images = drawn_rows(2, {1}, model.config.hidden);
  const auto engine = make_host_engine(model, cpu::evaluator());
  TapCopy embedded({-1, Tap::embed}, 0, nullptr);
  engine->reset(images);
  engine->feed(std::vector<Token>{7, 7}, &embedded);
  CHECK(std::ranges::equal(embedded.rows()[0], model.embedding.read(7, 1).floats()));
  CHECK(std::ranges::equal(embedded.rows()[1], images[0]));
}

TEST_CASE("speculative decoding gives the tokens and logits of plain decoding") {
  const text::Tokenizer tokenizer(text::synthetic_tokenizer().spec());
  Index drafted = 0;
  Index accepted = 0;
  for (Seed seed = 1; seed <= 6; ++seed) {
    const Model model = odd_stages(seed, 8);
    const auto engine = make_host_engine(model, cpu::evaluator());
    const auto generate = [&](Index drafts) {
      engine->reset();
      return text::generate(
          *engine, tokenizer, std::vector<Token>{3, 4}, 14, [](Token, std::string_view) {}, drafts);
    };
    const text::Generation plain = generate(0);
    for (const Index drafts : {1, 3}) {
      const text::Generation found = generate(drafts);
      CHECK(found.ids == plain.ids);
      CHECK(found.logits == plain.logits);
      drafted += found.drafted;
      accepted += found.accepted;
    }
  }
  CHECK(accepted > 0);
  CHECK(accepted < drafted);
}

TEST_CASE("drafts are what the stages give for the same tokens when they are fed") {
  const Model model = odd_stages(2);
  std::vector<Token> tokens = random_tokens(model.config, 2, 15);
  const auto engine = make_host_engine(model, cpu::evaluator());
  engine->feed(std::span(tokens).first(14));
  const std::vector<Token> drafts = engine->draft(tokens.back(), 3);
  for (Index stage = 0; stage < 3; ++stage) {
    TapCopy logits({first_stage_layer + stage, Tap::logits}, 13, nullptr);
    engine->reset();
    engine->feed(tokens, &logits);
    CHECK(greedy_token(logits.rows().at(13)) == drafts[stage]);
    tokens.push_back(drafts[stage]);
  }
}

TEST_CASE("the tower gives the same bits on both back ends") {
  const Model model = odd_tower(1, GENERATE(4, 12));
  AllTaps expected;
  AllTaps found;
  const Rows rows =
      make_host_engine(model, scalar::evaluate)->encode(drawn_patches(model), &expected);
  make_host_engine(model, cpu::evaluator())->encode(drawn_patches(model), &found);
  CHECK(rows.size() * 16 == model.config.max_positions);
  CHECK_THAT(found.first_difference(expected), Catch::Equals(""));
}

}  // namespace step5::testing
