#include "ref_cpu/formats/numbers.hpp"
#include "ref_cpu/scalar/scalar.hpp"
#include "ref_cpu/vector/cpu.hpp"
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

/// What Hopper's kernels must not stumble over, each in a few of the queries or keys.
void add_special_values(Scene& s) {
  const auto scale = [](std::span<float> row, float factor) {
    for (float& value : row) value = bf(value * factor);
  };
  const Index last = s.q.positions().back();
  scale(s.q[0], 64);  // most e are zero
  for (Index row = 0; row < s.values.size(); ++row) {
    scale(s.values[row].subspan(40, 1), 0x1p-125F);  // subnormal sums and quotients
    scale(s.values[row].subspan(100, 1), 0x1p100F);
    s.values[row][160] = 0;
  }
  s.values.at(last)[0] = canonical_nan();  // masked for all but the last query
  s.values.at(last)[1] = infinity();
  s.keys.at(last)[s.keys.width() - 1] = infinity();
}

/// On the tensor cores alone, since emulation takes the general path.
void check_fast_path(const Op& op, const Inputs& inputs) {
  const Rows expected = cpu::evaluator()(op, inputs);
  CHECK(std::ranges::count_if(expected.values(), is_finite) * 2 > std::ssize(expected.values()));
  CHECK_THAT(difference(cuda::evaluator()(op, inputs), expected, Nans::must_match),
             Catch::Equals(""));
}

struct FastCase {
  const char* name;
  Heads heads;
  Index first;
  Index rows;
  Index reach;  ///< the window, or how many regions are chosen
};

void check_windows(const FastCase& c) {
  INFO(c.name);
  Scene s(c.heads, position_range(c.first, c.first + c.rows));
  add_special_values(s);
  const Positions seen =
      position_range(std::max<Index>(c.first - c.reach + 1, 0), c.first + c.rows);
  const Rows keys = s.keys.select(seen);
  const Rows values = s.values.select(seen);
  check_fast_path(SlidingAttention{c.heads, c.reach}, {&s.q, &keys, &values});
}

void check_lists(const FastCase& c) {
  INFO(c.name);
  Scene s(c.heads, position_range(c.first, c.first + c.rows));
  add_special_values(s);
  const IndexerConfig indexer{.heads = c.heads, .region = 8, .topk = c.reach};
  Rows regions = random_selection(indexer, s.q.positions());
  // The selector makes none of these, but an op's lists may be anything.
  std::ranges::reverse(regions[0].first(c.reach));
  if (c.rows > 4) {
    regions[1][c.reach / 2] = -1;
    regions[2][0] = -1;
    std::rotate(regions[3].begin(), regions[3].begin() + 2, regions[3].begin() + c.reach + 1);
    const Index latest = c.first / indexer.region - 1;
    regions[4][0] = 0;  // far from its neighbour
    regions[4][1] = static_cast<float>(latest);
  }
  check_fast_path(SparseAttention{c.heads, indexer.region}, {&s.q, &s.keys, &s.values, &regions});
}

}  // namespace

TEST_CASE("attention to windows matches at the release's head size") {
  check_windows(GENERATE(FastCase{"a cluster, with an empty segment", {32, 2, 192}, 510, 3, 384},
                         FastCase{"a cluster of one", {10, 2, 192}, 0, 5, 512},
                         FastCase{"the largest cluster", {32, 2, 192}, 1000, 1, 2000},
                         FastCase{"too long for a cluster", {6, 2, 192}, 1151, 2, 2000},
                         FastCase{"many queries", {32, 2, 192}, 347, 67, 300},
                         FastCase{"many narrow windows", {6, 2, 192}, 61, 70, 2}));
}

TEST_CASE("attention to lists matches at the release's head size") {
  check_lists(GENERATE(FastCase{"a few queries", {32, 2, 192}, 700, 6, 40},
                       FastCase{"the release's list", {6, 2, 192}, 4300, 1, 512},
                       FastCase{"a sweep", {32, 2, 192}, 1400, 67, 34},
                       FastCase{"a sweep of lists that are not full", {6, 2, 192}, 100, 70, 17}));
}

TEST_CASE("attention matches when there is more than one round of blocks", "[slow]") {
  check_windows({"windows", {8, 4, 192}, 0, 601, 260});
  check_lists({"two launches of a sweep", {4, 4, 192}, 1200, 1201, 20});
}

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
