// Kernels written as engines write them, each with a known way to go wrong.
#include <algorithm>
#include <catch2/catch.hpp>
#include <set>

#include "conformance/vectors/vectors.hpp"
#include "ref_cpu/formats/numbers.hpp"

namespace step5::vectors {
namespace {

using Names = std::set<std::string>;

/// The cases that get `verdict`, without their op.
Names cases_judged(Verdict verdict, const Selection& selection, const Kernel& kernel) {
  Names names;
  for (const std::string& id : case_ids(selection)) {
    const Case problem = make_case(id, selection);
    const Result result = judge(problem, kernel(problem));
    INFO(result);
    if (result.verdict == verdict) {
      names.insert(id.substr(id.find('/') + 1));
    } else {
      CHECK(result.passes());
    }
  }
  return names;
}

/// One histogram over the keys' first bits finds the bucket of the cut. Its members go into a
/// buffer, as in a GPU's shared memory, and are sorted there.
struct BucketSelector {
  int first_bits;
  std::size_t capacity;

  std::vector<std::int32_t> top(std::span<const float> scores, Index topk) const {
    const auto bucket_of = [&](float score) {
      const std::uint32_t bits = bits_of(score + 0.0F);
      return (bits >> 31 != 0 ? ~bits : bits | 0x80000000) >> (32 - first_bits);
    };
    std::vector<Index> histogram(Index{1} << first_bits);
    for (const float score : scores) ++histogram[bucket_of(score)];
    auto cut = static_cast<std::uint32_t>(histogram.size() - 1);
    for (Index open = topk; cut > 0 && histogram[cut] < open; --cut) open -= histogram[cut];

    std::vector<std::int32_t> kept;
    std::vector<std::int32_t> buffer;
    for (std::int32_t id = 0; id < std::ssize(scores); ++id) {
      if (bucket_of(scores[id]) > cut) kept.push_back(id);
      if (bucket_of(scores[id]) == cut && buffer.size() < capacity) buffer.push_back(id);
    }
    std::ranges::stable_sort(buffer, [&](int a, int b) { return scores[a] > scores[b]; });
    kept.insert(kept.end(), buffer.begin(), buffer.end());
    kept.resize(topk, -1);
    return kept;
  }

  Tensor operator()(const Case& problem) const {
    const std::vector<float> scores = problem.input("scores").floats();
    const std::vector<Index>& shape = problem.input("scores").shape;
    const std::vector<std::int32_t> positions = problem.input("positions").integers();
    std::vector<std::int32_t> lists;
    for (Index line = 0; line < shape[0] * shape[1]; ++line) {
      const Index candidates = positions[line / shape[1]] / problem.count("region");
      std::ranges::copy(
          top(std::span(scores).subspan(line * shape[2], candidates), problem.count("topk")),
          std::back_inserter(lists));
    }
    return Tensor::of({shape[0], shape[1], problem.count("topk")}, lists);
  }
};

/// Where a head of a pool's slot is, given the elements before it.
using Addressing = const std::uint16_t* (*)(const Buffer& pool, Index elements);

template <class Offset>
const std::uint16_t* by_elements(const Buffer& pool, Index elements) {
  return pool.as<std::uint16_t>() + static_cast<Offset>(elements);
}

template <class Offset>
const std::uint16_t* by_bytes(const Buffer& pool, Index elements) {
  return reinterpret_cast<const std::uint16_t*>(pool.as<char>() +
                                                static_cast<Offset>(2 * elements));
}

/// Attention over gathered regions, a key at a time with a running maximum.
struct PagedGather {
  Addressing address;

  void attend(const Buffer& keys, const Buffer& values, const std::vector<Index>& offsets,
              std::span<const float> query, std::span<float> head) const {
    float top = -infinity();
    float total = 0;
    for (const Index offset : offsets) {
      const std::uint16_t* key = address(keys, offset);
      const std::uint16_t* value = address(values, offset);
      float score = 0;
      for (std::size_t d = 0; d < query.size(); ++d) score += query[d] * decode_bf16(key[d]);
      score /= std::sqrt(static_cast<float>(query.size()));
      const float fade = std::exp(std::min(top - score, 0.0F));
      top = std::max(top, score);
      const float e = std::exp(score - top);
      total = total * fade + e;
      for (std::size_t d = 0; d < head.size(); ++d)
        head[d] = head[d] * fade + e * decode_bf16(value[d]);
    }
    for (float& x : head) x /= total;
  }

  Tensor operator()(const Case& problem) const {
    const Buffer keys(problem.input("keys"));
    const Buffer values(problem.input("values"));
    const std::vector<float> q = problem.input("q").floats();
    const std::vector<std::int32_t> positions = problem.input("positions").integers();
    const std::vector<std::int32_t> pages = problem.input("page_table").integers();
    const std::vector<std::int32_t> regions = problem.input("regions").integers();
    const std::vector<Index>& shape = problem.input("q").shape;
    const Index groups = problem.input("regions").shape[1];
    const Index places = problem.input("regions").shape[2];
    const Index page = problem.count("page");
    const Index region = problem.count("region");

    std::vector<float> out(q.size());
    for (Index head = 0; head < shape[0] * shape[1]; ++head) {
      const Index line = head / (shape[1] / groups);
      std::vector<Index> offsets;
      for (Index i = 0; i < places * region; ++i) {
        const Index key = regions[line * places + i / region] * region + i % region;
        if (key < 0 || key > positions[line / groups]) break;
        offsets.push_back(((pages[key / page] * page + key % page) * groups + line % groups) *
                          shape[2]);
      }
      attend(keys, values, offsets, std::span(q).subspan(head * shape[2], shape[2]),
             std::span(out).subspan(head * shape[2], shape[2]));
    }
    return Tensor::of(DType::bf16, shape, out);
  }
};

/// Takes the tokens pass by pass, and keeps the open region's sums in between.
struct StreamingSummarizer {
  bool forgets_prefill_tail;

  Tensor operator()(const Case& problem) const {
    const std::vector<float> keys = problem.input("keys").floats();
    const std::vector<float> z = problem.input("z").floats();
    const std::vector<std::int32_t> positions = problem.input("positions").integers();
    const Index dim = problem.input("keys").shape[1];
    struct Open {
      float top = -infinity();
      float total = 0;
      float weighted = 0;
    };
    std::vector<Open> open(dim);
    std::vector<float> out;
    Index token = 0;
    for (const std::int32_t pass : problem.input("passes").integers()) {
      for (const Index end = token + pass; token < end; ++token) {
        const bool completes = (positions[token] + 1) % problem.count("region") == 0;
        for (Index d = 0; d < dim; ++d) {
          const float top = std::max(open[d].top, z[token * dim + d]);
          const float fade = std::exp(open[d].top - top);
          const float e = std::exp(z[token * dim + d] - top);
          open[d] = {top, open[d].total * fade + e,
                     open[d].weighted * fade + e * keys[token * dim + d]};
          if (completes) out.push_back(bf(open[d].weighted / open[d].total));
        }
        if (completes) open.assign(dim, {});
      }
      if (forgets_prefill_tail && pass > 1) open.assign(dim, {});
    }
    return Tensor::of(DType::e4m3, {std::ssize(out) / dim, dim}, out);
  }
};

}  // namespace

TEST_CASE("a selector with a bounded buffer of candidates is caught") {
  const Selection ordinary{{"select-regions/real/typical", "select-regions/real/longest"}};
  const Selection crowded{{"select-regions/real/one-bucket-12"}};
  CHECK(cases_judged(Verdict::wrong, {{"select-regions"}}, BucketSelector{11, SIZE_MAX}).empty());
  for (const BucketSelector bounded : {BucketSelector{11, 4096}, {12, 2048}, {8, 65536}}) {
    CHECK(cases_judged(Verdict::wrong, ordinary, bounded).empty());
    CHECK(cases_judged(Verdict::wrong, crowded, bounded) == Names{"real/one-bucket-12"});
  }
}

TEST_CASE("a bounded buffer for scores that BF16 cannot tell apart does not pass") {
  const Selection finest{
      {"select-regions/small/one-bucket-16", "select-regions/small/one-bucket-24"}};
  CHECK(cases_judged(Verdict::approximate, finest, BucketSelector{16, 1024}).size() == 2);
}

TEST_CASE("a gather with 32-bit offsets is caught, from the size at which they wrap") {
  const auto wrong = [](Addressing address) {
    return cases_judged(Verdict::wrong,
                        {{"sparse-attention/real/offsets-*", "sparse-attention/real/paged"}},
                        PagedGather{address});
  };
  CHECK(wrong(by_bytes<std::int32_t>) ==
        Names{"real/offsets-2gib", "real/offsets-4gib", "real/offsets-8gib"});
  CHECK(wrong(by_bytes<std::uint32_t>) == Names{"real/offsets-4gib", "real/offsets-8gib"});
  CHECK(wrong(by_elements<std::int32_t>) == Names{"real/offsets-4gib", "real/offsets-8gib"});
  CHECK(wrong(by_elements<std::uint32_t>) == Names{"real/offsets-8gib"});
  CHECK(
      cases_judged(Verdict::wrong, {{"sparse-attention"}, "quick"}, PagedGather{by_elements<Index>})
          .empty());
}

TEST_CASE("a summarizer that loses the open region after prefill is caught") {
  const Selection small{{"summarize/small"}};
  CHECK(cases_judged(Verdict::wrong, {{"summarize"}}, StreamingSummarizer{false}).empty());
  CHECK(cases_judged(Verdict::wrong, small, StreamingSummarizer{true}) ==
        Names{"small/chunks", "small/decode", "small/long-positions"});
}

}  // namespace step5::vectors
