#include "ref_cpu/formats/numbers.hpp"
#include "ref_cpu/scalar/scalar.hpp"
#include "ref_cuda/tests/support.hpp"

namespace step5::testing {
namespace {

/// Queries at some positions, and a history from 0 to the last of them.
struct Scene {
  Scene(Heads heads, const Positions& positions)
      : q(drawn("q", positions, heads.count * heads.dim)),
        keys(drawn("k", position_range(0, positions.back() + 1), heads.groups * heads.dim)),
        values(drawn("v", keys.positions(), keys.width())) {}

  Rows q, keys, values;
};

Rows random_selection(const IndexerConfig& indexer, const Positions& positions) {
  const Rows scores = drawn("scores", positions,
                            indexer.heads.groups * (positions.back() / indexer.region), DType::f32);
  return scalar::apply(SelectRegions{indexer}, scores);
}

/// One query and a few, which are spread over blocks, then many neighbours and many strangers.
Positions query_positions(int which) {
  if (which == 0) return {300};
  if (which == 1) return {0, 127, 128, 299};
  Positions many = position_range(230, 301);
  if (which == 3) many.front() = 2;
  return many;
}

}  // namespace

TEST_CASE("attention matches for any shape of heads and any way of filling the device") {
  const Heads heads = GENERATE(Heads{32, 2, 192}, Heads{38, 2, 21}, Heads{2, 2, 264});
  const int which = GENERATE(range(0, 4));
  CAPTURE(heads.count, heads.dim, which);
  const Scene s(heads, query_positions(which));
  check_op(SlidingAttention{heads, 130}, {&s.q, &s.keys, &s.values});

  const IndexerConfig indexer{.heads = heads, .region = 4, .topk = 35};
  const Rows regions = random_selection(indexer, s.q.positions());
  check_op(SparseAttention{heads, indexer.region}, {&s.q, &s.keys, &s.values, &regions});
}

TEST_CASE("NaN and infinity behind a mask stay there") {
  const Heads heads{4, 2, 64};
  const int which = GENERATE(range(0, 4));
  const float poison = GENERATE(canonical_nan(), infinity());
  CAPTURE(which, poison);
  Scene s(heads, query_positions(which));
  // Of the many queries, some see these and their neighbours do not.
  for (const Index position : {225, 251}) {
    std::ranges::fill(s.values.at(position), poison);
    std::ranges::fill(s.keys.at(position + 1), poison);
  }
  const auto finite_at_end = [](const Rows& y) {
    return std::ranges::all_of(y[y.size() - 1], is_finite);
  };
  CHECK(finite_at_end(
      check_op(SlidingAttention{heads, 10}, {&s.q, &s.keys, &s.values}, Nans::must_match)));

  const IndexerConfig indexer{.heads = heads, .region = 8, .topk = 2};
  const Rows regions = random_selection(indexer, s.q.positions());
  check_op(SparseAttention{heads, indexer.region}, {&s.q, &s.keys, &s.values, &regions},
           Nans::must_match);
}

TEST_CASE("a history may have gaps where nothing is attended to") {
  const Heads heads{2, 1, 16};
  const Scene s(heads, {12, 200});
  const Positions seen{10, 11, 12, 198, 199, 200};
  const Rows keys = s.keys.select(seen);
  const Rows values = s.values.select(seen);
  check_op(SlidingAttention{heads, 3}, {&s.q, &keys, &values});
  CHECK_THAT(refusal([&] {
               cuda::evaluator()(SlidingAttention{heads, 4}, {&s.q, &keys, &values});
             }),
             Catch::Contains("lacks position 9"));
}

}  // namespace step5::testing
