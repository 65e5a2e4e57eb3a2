// Drafts that are rolled back, and sequences that take turns, on any engine.
#pragma once

#include <catch2/catch.hpp>

#include "fixtures/fixtures.hpp"
#include "ref_cpu/model/engine.hpp"

namespace step5::testing {

/// `plain` is fed the tokens and nothing else.
inline void check_detours(Engine& engine, Engine& plain, Index length) {
  const Config& config = engine.model().config;
  const std::vector<Token> tokens = random_tokens(config, 1, length);
  const std::vector<Token> others = random_tokens(config, 2, 19);
  for (Index step = 0; engine.position() < length; ++step) {
    const Index start = engine.position();
    const auto accepted = std::span(tokens).subspan(start, std::min(1 + step % 13, length - start));
    INFO("at position " << start);
    const SavedSequence before = engine.save();
    if (step % 3 == 0) engine.reset();
    engine.feed(others);
    engine.restore(before);

    std::vector<Token> pass(accepted.begin(), accepted.end() - 1);
    pass.insert(pass.end(), others.begin(), others.begin() + 1 + step % 11);
    engine.feed(pass);
    engine.roll_back(start + std::ssize(accepted) - 1);
    REQUIRE(engine.feed(accepted.last(1)) == plain.feed(accepted));
  }
  CHECK_THROWS_WITH(engine.roll_back(length - 2), Catch::Contains("within the last pass"));
  CHECK_THROWS_WITH(engine.restore(plain.save()), Catch::Contains("this engine saved"));
}

}  // namespace step5::testing
