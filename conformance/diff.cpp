#include "conformance/diff.hpp"

#include <cmath>

#include "conformance/oracle/uncertain.hpp"
#include "golden/raw_taps.hpp"
#include "ref_cpu/base/error.hpp"

namespace step5 {
namespace {

/// Reordering a sum moves a rounded result by one BF16 step at most. Behind a gap that grows, to
/// a few percent over one layer.
constexpr double reordering_error = 0.03;

/// Reordered sums flip a few close choices in a hundred.
constexpr double reordering_flips = 0.25;

/// Those of `after` that are not in `before`, whatever their order.
Index new_ids(std::vector<double> before, std::vector<double> after) {
  std::ranges::sort(before);
  std::ranges::sort(after);
  std::vector<double> added;
  std::ranges::set_difference(after, before, std::back_inserter(added));
  return std::ssize(added);
}

bool has_other_positions(const Digest& a, const Digest& b, TapId id) {
  const auto hash_in = [&](const std::map<TapId, std::string>& hashes) {
    return hashes.contains(id) ? hashes.at(id) : "";
  };
  return a.positions && b.positions && hash_in(*a.positions) != hash_in(*b.positions);
}

std::optional<Movement> measure(const RawTaps::TapRows& before, const RawTaps::TapRows& after) {
  Movement movement;
  double elements = 0;
  double error = 0;
  double size = 0;
  Index flips = 0;
  for (const auto& [position, row] : before) {
    if (!after.contains(position) || after.at(position).width != row.width) return std::nullopt;
    const std::vector<double> a = row.values();
    const std::vector<double> b = after.at(position).values();
    if (!is_float(row.type)) flips += new_ids(a, b);
    for (Index column = 0; column < row.width; ++column) {
      elements += 1;
      size += oracle::square(a[column]);
      if (a[column] == b[column] && std::signbit(a[column]) == std::signbit(b[column])) continue;
      if (movement.positions.empty()) movement = {{}, column, a[column], b[column]};
      if (movement.positions.empty() || movement.positions.back() != position) {
        movement.positions.push_back(position);
      }
      movement.share += 1;
      error += oracle::square(a[column] - b[column]);
    }
  }
  if (before.size() != after.size() || movement.positions.empty()) return std::nullopt;
  movement.share /= elements;
  movement.relative_error = std::sqrt(error / size);
  movement.may_be_reordering = is_float(before.begin()->second.type)
                                   ? movement.relative_error < reordering_error
                                   : static_cast<double>(flips) < reordering_flips * elements;
  return movement;
}

/// A trace or a digest.
struct Side {
  explicit Side(const Path& path) {
    if (!is_digest(path)) trace.emplace(path);
    digest = trace ? trace->digest() : read_digest(path);
  }

  std::optional<RawTaps> trace;
  Digest digest;
};

}  // namespace

bool is_digest(const Path& path) {
  if (!std::filesystem::is_regular_file(path)) return false;
  const MappedFile file(path);
  // A safetensors file starts with a 64-bit length, whose high bytes are zero.
  const auto start = file.bytes().first(std::min<std::size_t>(file.bytes().size(), 8));
  if (start.size() == 8 && start[6] == std::byte{0} && start[7] == std::byte{0}) return false;
  return path.extension() == ".json" || (std::ranges::count(start, std::byte{'{'}) > 0 &&
                                         std::ranges::count(start, std::byte{0}) == 0);
}

Digest digest_of(const Path& path) { return Side(path).digest; }

Difference diff(const Path& before, const Path& after) {
  const Side a(before);
  const Side b(after);
  if (a.digest.tokens_hash != b.digest.tokens_hash) {
    throw InputError("{}: its tokens differ from those of {}, expected two runs of one sequence",
                     after.string(), before.string());
  }

  Difference difference;
  for (const Side* side : {&a, &b}) {
    for (const std::string& origin :
         side->trace ? side->trace->ignored() : std::vector<std::string>()) {
      difference.warnings.push_back(origin + " is not a tap and was not compared");
    }
  }
  for (const auto& [id, hash] : a.digest.taps) {
    if (!b.digest.taps.contains(id)) difference.only_before.push_back(id.name());
  }
  for (const auto& [id, hash] : b.digest.taps) {
    const bool is_new = !a.digest.taps.contains(id);
    is_new ? difference.only_after.push_back(id.name()) : void(++difference.compared);
    const std::string_view flaw =
        b.digest.taps_with_nan.contains(id.name())               ? "holds a NaN or an infinity"
        : !is_new && has_other_positions(a.digest, b.digest, id) ? "has rows at other positions"
                                                                 : "";
    if (flaw.empty() && (is_new || hash == a.digest.taps.at(id))) continue;
    if (difference.moved.empty()) {
      difference.is_flawed = !flaw.empty();
      if (difference.is_flawed)
        difference.warnings.push_back(fmt::format("{}: {} {}", after.string(), id.name(), flaw));
      if (a.trace && b.trace && !is_new)
        difference.first = measure(a.trace->taps().at(id), b.trace->taps().at(id));
    }
    difference.moved.push_back(id.name());
  }
  if (difference.compared == 0) {
    throw InputError("{}: shares no tap with {}, expected at least one", after.string(),
                     before.string());
  }
  // `record` hashes the last logits even when they are not among the taps.
  const bool both_have_logits = !a.digest.logits_hash.empty() && !b.digest.logits_hash.empty();
  if (difference.moved.empty() && both_have_logits &&
      a.digest.logits_hash != b.digest.logits_hash) {
    difference.moved.emplace_back("logits");
  }
  return difference;
}

}  // namespace step5
