#include <catch2/catch.hpp>
#include <cmath>

#include "conformance/vectors/vectors.hpp"
#include "ref_cpu/base/scratch.hpp"

namespace step5::vectors {

using Catch::Contains;

TEST_CASE("a case depends on its seed and on nothing else") {
  const auto bytes = [](std::uint64_t seed) {
    return make_case("add/small/typical", {.seed = seed}).input("a").bytes;
  };
  CHECK((bytes(5) == bytes(5)));
  CHECK((bytes(5) != bytes(6)));
}

TEST_CASE("every op has cases of both sizes") {
  for (const std::string& op : op_names()) {
    CHECK_FALSE(case_ids({{op}, "small"}).empty());
    CHECK_FALSE(case_ids({{op}, "real"}).empty());
  }
}

TEST_CASE("one bad element fails, and is pointed at") {
  const Case problem = make_case("head-gate/small/typical");
  const Tensor expected = expected_output(problem);
  CHECK(judge(problem, expected).verdict == Verdict::exact);
  CHECK(judge(problem, expected.floats()).verdict == Verdict::exact);
  for (const float bad : {NAN, INFINITY, 5.0F}) {
    std::vector<float> output = expected.floats();
    output[(2 * expected.shape[1] + 3) * expected.shape[2] + 17] = bad;
    const Result result = judge(problem, output);
    CHECK(result.verdict == Verdict::wrong);
    CHECK(result.element == std::vector<Index>{2, 3, 17});
  }
}

TEST_CASE("a list of regions is a set, without repeats or future regions") {
  const Case problem{.op = "select-regions",
                     .settings = {{"region", 8}, {"topk", 2}},
                     .inputs = {{"positions", Tensor::of({1}, std::vector{35})},
                                {"scores", Tensor::of(DType::f32, {1, 1, 6},
                                                      std::vector<float>{1, 5, -2, 3, 9, 9})}}};
  const auto verdict = [&](const std::vector<std::int32_t>& ids) {
    return judge(problem, ids).verdict;
  };
  CHECK(verdict({1, 3, 4}) == Verdict::exact);
  CHECK(verdict({3, 1}) == Verdict::exact);
  CHECK(verdict({-1, 4, 3, -1, 1}) == Verdict::exact);
  for (const std::vector<std::int32_t>& ids :
       {std::vector{1, 1, 3}, {1, 3, 4, 4}, {1, 5}, {1, 0}, {1, -1}, {0, 1, 3}, {1, 3, -2}}) {
    CHECK(verdict(ids) == Verdict::wrong);
  }
}

TEST_CASE("scores of regions that are no candidates are ignored") {
  const Case problem = make_case("region-scores/small/region-edges");
  std::vector<float> output = expected_output(problem).floats();
  output.front() = NAN;
  CHECK(judge(problem, output).verdict == Verdict::exact);
}

TEST_CASE("a case or an output that makes no sense is refused by name") {
  const Case good = make_case("sparse-attention/small/paged");
  const auto with = [&](const std::function<void(Case&)>& change) {
    Case changed = good;
    change(changed);
    return expected_output(changed);
  };
  CHECK_THROWS_WITH(with([](Case& c) { c.op = "sparse"; }), Contains("op \"sparse\" is unknown"));
  CHECK_THROWS_WITH(with([](Case& c) { c.inputs.erase("values"); }),
                    Contains("input values is missing"));
  CHECK_THROWS_WITH(with([](Case& c) { c.settings["window"] = 4; }),
                    Contains("setting window is unknown"));
  CHECK_THROWS_WITH(with([](Case& c) { c.settings["page"] = 0.5; }),
                    Contains("setting page is 0.5"));
  CHECK_THROWS_WITH(with([](Case& c) { c.inputs["q"].bytes.pop_back(); }), Contains("input q has"));
  CHECK_THROWS_WITH(with([](Case& c) { c.inputs["q"].type = DType::f16; }),
                    Contains("expected BF16"));
  CHECK_THROWS_WITH(with([](Case& c) { c.inputs["keys"].extent = 3; }), Contains("input keys is"));
  CHECK_THROWS_WITH(
      with([](Case& c) { std::ranges::fill(c.inputs["page_table"].bytes, std::byte{0xFF}); }),
      Contains("the caches lack position"));
  CHECK_THROWS_WITH(
      with([](Case& c) { std::ranges::fill(c.inputs["regions"].bytes, std::byte{0}); }),
      Contains("input regions is out of order"));
  CHECK_THROWS_WITH(judge(good, std::vector<float>(7)), Contains("expected BF16 [2, 8, 192]"));
  CHECK_THROWS_WITH(judge(good, std::vector<std::int32_t>(2 * 8 * 192)),
                    Contains("another float type"));
  CHECK_THROWS_WITH(make_case("add/small"), Contains("is unknown"));
}

TEST_CASE("a folder holds the cases, and one without an output does not pass") {
  const ScratchFolder scratch;
  const Path cases = scratch.path() / "cases";
  const Path outputs = scratch.path() / "outputs";
  const std::vector<std::string> ids =
      write_vectors({{"embed", "expert-linear/*/fp8-down", "sliding-attention/*/paged"}, "small"},
                    cases, {.raw = GENERATE(false, true), .with_expected = false});
  const Folder folder(cases);
  REQUIRE(folder.ids() == ids);
  for (const std::string& id : ids) {
    CHECK((expected_output(folder.read(id)).bytes == expected_output(make_case(id)).bytes));
  }

  Folder(cases, {"embed"}).answer(backend_kernel("scalar"), outputs);
  const std::vector<Result> results = folder.check(outputs);
  CHECK(results.front().verdict == Verdict::exact);
  CHECK(results.back().status == Result::Status::missing);
  CHECK(verdict_of(results) == Verdict::wrong);
  folder.answer(backend_kernel("cpu"), outputs);
  CHECK(verdict_of(folder.check(outputs)) == Verdict::exact);
  CHECK(verdict_of({}) == Verdict::wrong);
}

TEST_CASE("a stored folder of version 1 still opens, and keeps its verdicts") {
  const Path sample = Path(STEP5_SOURCE_DIR) / "conformance/vectors/tests/sample";
  const Folder folder(sample);
  CHECK(folder.ids().size() == 2);
  CHECK(verdict_of(folder.check(sample)) == Verdict::exact);
}

}  // namespace step5::vectors
