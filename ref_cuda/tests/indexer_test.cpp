#include "ref_cpu/formats/numbers.hpp"
#include "ref_cpu/vector/cpu.hpp"
#include "ref_cuda/engine/device.hpp"
#include "ref_cuda/engine/device_ops.hpp"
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

/// A row for each way in which scores could defeat a radix pass, a sample or the runs' maxima.
void check_selection(Index regions, Index topk) {
  CAPTURE(regions, topk);
  const auto real = [](auto value) { return static_cast<float>(value); };
  const std::vector<std::function<float(Index)>> patterns{
      [](Index) { return 1.5F; }, [](Index) { return -infinity(); },
      [](Index id) { return id % 2 == 0 ? -0.0F : 0.0F; },
      [](Index id) { return float_from(bits_of(-1.0F) + random_bits(1, id) % 256); },
      [](Index id) { return float_from(random_bits(2, id) & 0xFF7FFFFF); },
      [&](Index id) { return real(id); }, [&](Index id) { return real(-id); },
      [&](Index id) { return real(id % 16); },
      [&](Index id) { return real(random_bits(3, id) % 50); },
      [&](Index id) { return id > regions - 100 ? 1.0F : -infinity(); },
      [&](Index id) { return real(random_bits(4, id / 16) % 1000); },
      // Ties at the cut in early runs, which later runs with one greater score displace.
      [&](Index id) { return id > regions / 2 && id % 320 == 5 ? 2.0F : real(id % 100 == 0); }};

  const Index region = std::ssize(patterns);  // so that all rows have the same candidates
  Rows scores(position_range(regions * region, (regions + 1) * region), regions);
  for (Index row = 0; row < scores.size(); ++row) {
    for (Index id = 0; id < regions; ++id) scores[row][id] = patterns[row](id);
  }
  check_op(SelectRegions{{.heads = one_group.heads, .region = region, .topk = topk}}, {&scores});
}

struct Queries {
  Rows q, weights, summaries;

  Queries(const Positions& positions, Index regions, const Heads& heads = release.heads)
      : q(drawn("q", positions, heads.count * heads.dim)),
        weights(drawn("w", positions, heads.count, DType::f32)),
        summaries(drawn("s", position_range(0, regions), heads.dim)) {}

  Rows expected(const IndexerConfig& indexer) const {
    const Rows scores = cpu::evaluator()(RegionScores{indexer}, {&q, &weights, &summaries});
    return cpu::evaluator()(SelectRegions{indexer}, {&scores});
  }

  Rows chosen(const IndexerConfig& indexer, Index tile_bytes = Index{1} << 30) const {
    cuda::DeviceOps ops(cuda::needs_emulation(cuda::Dot16::probed));
    const cuda::Stream& stream = ops.stream();
    const cuda::Tensor y = ops.choose(RegionScores{indexer}, upload(stream, q, DType::bf16),
                                      upload(stream, weights, DType::f32),
                                      upload(stream, summaries, DType::bf16), tile_bytes);
    ops.watch().raise();
    return download(stream, y);
  }
};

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

TEST_CASE("the selector is exact on every distribution") {
  // One round; two, with whole and with ragged runs; and what only the general selector takes.
  const auto [regions, topk] = GENERATE(table<Index, Index>(
      {{513, 512}, {16384, 3}, {16385, 1024}, {all_regions, 512}, {20011, 1025}}));
  check_selection(regions, topk);
}

TEST_CASE("the selector is exact at the ends of its kernels' ranges", "[slow]") {
  const Index regions = GENERATE(262144, 262145);
  check_selection(regions, GENERATE(1, 512));
}

TEST_CASE("short and long lists are selected in one call") {
  const Rows scores = drawn("scores", {0, 7, 4103, 4104, 65543, 65544, 159999}, 20000, DType::f32);
  check_op(SelectRegions{one_group}, {&scores});
}

TEST_CASE("scores of the release's shape match, from one query to several blocks of them") {
  const Positions positions =
      GENERATE(Positions{5}, Positions{3999}, Positions{0, 8, 519, 3999}, position_range(500, 537));
  CAPTURE(positions.size());
  const Queries in(positions, 501);
  check_op(RegionScores{release}, {&in.q, &in.weights, &in.summaries});
}

TEST_CASE("queries are rounded to E4M3 as on the host, whatever their value") {
  // Every BF16 value but the NaNs, four to a score. A summary picks one dimension out.
  Queries in(position_range(2048, 2064), 258);
  std::ranges::fill(in.summaries.values(), 0.0F);
  const float sign = GENERATE(1.0F, -1.0F);
  for (Index d = 0; d < 256; ++d) in.summaries[d][d] = sign;
  for (Index code = 0; code < 65536; ++code) {
    const float value = decode_bf16(static_cast<std::uint16_t>(code));
    in.q.values()[code] = is_nan(value) ? 0 : value;
  }
  check_op(RegionScores{release}, {&in.q, &in.weights, &in.summaries});
}

TEST_CASE("choosing a tile at a time gives the selection of all the scores") {
  const IndexerConfig indexer{
      .heads = GENERATE(Heads{16, 4, 256}, Heads{6, 2, 24}), .region = 8, .topk = 20};
  const Positions positions =
      GENERATE(position_range(150, 190), Positions{0, 9, 170, 171, 900, 1599});
  const Index tile_bytes = GENERATE(1, 9000);
  CAPTURE(indexer.heads.count, positions.size(), tile_bytes);
  const Queries in(positions, 200, indexer.heads);
  CHECK_THAT(difference(in.chosen(indexer, tile_bytes), in.expected(indexer)), Catch::Equals(""));
}

TEST_CASE("blocks that stream many steps of summaries choose the right regions", "[slow]") {
  const Index rows = GENERATE(1, 40);
  const Index regions = all_regions / (rows == 1 ? 1 : 4);
  const Queries in(position_range(regions * 8 - rows, regions * 8), regions);
  CHECK_THAT(difference(in.chosen(release), in.expected(release)), Catch::Equals(""));
}

TEST_CASE("the first position with a score that is not finite is named, though all are kept") {
  Queries in(position_range(600, 640), 80);
  const Index tile_bytes = GENERATE(1, 1 << 20);
  in.summaries[79][0] = canonical_nan();  // nobody's candidate
  CHECK(refusal([&] { in.chosen(release, tile_bytes); }).empty());
  in.summaries[78][255] = canonical_nan();
  CHECK_THAT(refusal([&] { in.chosen(release, tile_bytes); }), Catch::Contains("position 632 "));
  in.weights.at(621)[15] = infinity();
  CHECK_THAT(refusal([&] { in.chosen(release, tile_bytes); }), Catch::Contains("position 621 "));
  in.q.at(618)[1234] = canonical_nan();
  CHECK_THAT(refusal([&] { in.chosen(release, tile_bytes); }), Catch::Contains("position 618 "));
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
