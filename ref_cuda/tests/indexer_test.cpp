#include "ref_cpu/formats/numbers.hpp"
#include "ref_cuda/tests/support.hpp"

namespace step5::testing {
namespace {

constexpr IndexerConfig release{.heads = {16, 4, 256}, .region = 8, .topk = 512};
constexpr IndexerConfig one_group{.heads = {1, 1, 1}, .region = 8, .topk = 512};
constexpr Index all_regions = 131072;

Rows vendor_input(const std::string& name, double deviation, Index first, Index rows, Index width) {
  Rows values(position_range(first, first + rows), width);
  const Matrix matrix =
      draw_matrix(distribution(1, "dsa." + name, 0, deviation), DType::bf16, width, first, rows);
  decode_floats(DType::bf16, matrix.data, values.values());
  return values;
}

/// Row `row` of a tensor's rows, as the only row at `position`.
Rows one_row(std::span<const float> values, Index row, Index width, Index position) {
  Rows result({position}, width);
  std::ranges::copy(part(values, row, width), result[0].begin());
  return result;
}

/// The recordings keep each region's visible tokens in the top byte.
std::vector<float> unpacked(const StoredTensor& packed) {
  std::vector<float> ids;
  for (const Index word : packed.integers()) {
    ids.push_back(static_cast<float>(word < 0 ? -1 : word & 0xFFFFFF));
  }
  return ids;
}

}  // namespace

TEST_CASE("the selector reproduces the vendor's 20 hard rows") {
  const SafetensorsFile golden = vendor_golden("dsa");
  const std::vector<Index> positions = golden.at("select.positions").integers();
  const std::vector<float> scores = golden.at("select.scores").floats();
  const std::vector<float> expected = unpacked(golden.at("select.regions"));
  REQUIRE(positions.size() == 20);
  const Evaluator evaluate = cuda::evaluator();
  for (Index row = 0; row < 20; ++row) {
    const Rows input = one_row(scores, row, 4096, positions[row]);
    CHECK_THAT(difference(evaluate(SelectRegions{one_group}, {&input}),
                          one_row(expected, row, 513, positions[row])),
               Catch::Equals(""));
  }
}

TEST_CASE("the indexer reproduces the vendor's 128 selections", "[slow]") {
  const SafetensorsFile golden = vendor_golden("dsa");
  constexpr Index chunk = 16384;
  const Evaluator evaluate = cuda::evaluator();
  Rows summaries;
  for (Index first = 0; first < all_regions * release.region; first += chunk) {
    const Rows keys = vendor_input("index_k", 1, first, chunk, 256);
    const Rows z = vendor_input("index_z", 1, first, chunk, 256);
    summaries.append(evaluate(Summarize{release.region}, {&keys, &z}));
  }
  REQUIRE(summaries.positions() == position_range(0, all_regions));

  const Positions positions = golden.at("positions").integers();
  REQUIRE(std::ranges::is_sorted(positions));
  const auto placed = [&](std::span<const float> values) {
    Rows rows(positions, std::ssize(values) / std::ssize(positions));
    std::ranges::copy(values, rows.values().begin());
    return rows;
  };
  const Rows q = placed(vendor_input("index_q", 1, 0, 32, 4096).values());
  const Rows weights = placed(vendor_input("index_weights", 0.5, 0, 32, 16).values());
  const Rows scores = check_op(RegionScores{release}, {&q, &weights, &summaries});
  const Rows expected = placed(unpacked(golden.at("regions")));
  REQUIRE(expected.values().size() == std::size_t{128} * 513);
  CHECK_THAT(difference(evaluate(SelectRegions{release}, {&scores}), expected), Catch::Equals(""));
}

TEST_CASE("the selector is exact at 131,072 regions however many scores share a bucket") {
  const Index last = all_regions * release.region - 1;
  Rows scores = drawn("scores", position_range(last - 4, last + 1), all_regions, DType::f32);
  for (Index id = 0; id < all_regions; ++id) {
    scores[0][id] = 1.5F;
    scores[1][id] = id % 2 == 0 ? -0.0F : 0.0F;
    scores[2][id] = float_from(bits_of(-1.0F) + random_bits(1, id) % 256);
    scores[3][id] = id > all_regions - 100 ? 1.0F : -infinity();
  }
  check_op(SelectRegions{one_group}, {&scores});
}

TEST_CASE("summaries and scores match at odd sizes and scattered positions") {
  const IndexerConfig indexer{.heads = GENERATE(Heads{6, 2, 27}, Heads{40, 2, 200}), .region = 4};
  const Positions positions = GENERATE(Positions{1203}, Positions{0, 3, 4, 513, 516, 1200});
  CAPTURE(indexer.heads.count, positions.size());
  const Rows keys = drawn("k", position_range(0, 1204), indexer.heads.dim);
  const Rows z = drawn("z", keys.positions(), keys.width());
  const Rows summaries = check_op(Summarize{indexer.region}, {&keys, &z});
  const Rows broken = keys.select({2, 3, 4, 5, 6, 7, 8, 40, 41, 42, 43});
  CHECK(check_op(Summarize{indexer.region}, {&broken, &z}).positions() == Positions{1, 10});

  const Rows q = drawn("q", positions, indexer.heads.count * indexer.heads.dim);
  const Rows weights = drawn("w", positions, indexer.heads.count, DType::f32);
  check_op(RegionScores{indexer}, {&q, &weights, &summaries});
}

TEST_CASE("more indexer heads in a group than a tile holds are refused by name") {
  const IndexerConfig indexer{.heads = {65, 1, 8}, .region = 1};
  const Rows q({1}, Index{65} * 8);
  const Rows weights({1}, 65);
  const Rows summaries({0}, 8);
  CHECK_THAT(refusal([&] {
               cuda::evaluator()(RegionScores{indexer}, {&q, &weights, &summaries});
             }),
             Catch::Contains("sparse_indexer_num_heads"));
}

}  // namespace step5::testing
