#include "ref_cpu/text/bpe.hpp"

#include <algorithm>
#include <bit>
#include <functional>
#include <map>

#include "ref_cpu/base/error.hpp"

namespace step5::text {
namespace {

constexpr std::size_t longest_scanned = 256;

using Position = std::int32_t;

}  // namespace

Bpe::Bpe(const TokenizerSpec& spec)
    : origin_(spec.origin), slots_(std::bit_ceil(2 * spec.merges.size() + 1)) {
  byte_tokens_.fill(no_token);
  for (const auto& [bytes, id] : spec.vocabulary) {
    if (bytes.size() == 1) byte_tokens_[static_cast<unsigned char>(bytes[0])] = id;
    if (spec.ignore_merges) whole_pieces_.emplace(bytes, id);
  }
  Rank rank = 0;
  for (const auto& [left, right, merged] : spec.merges) {
    slots_[slot_index(left, right)] = {left, right, rank++, merged};
  }
}

std::size_t Bpe::slot_index(Token left, Token right) const {
  const std::uint64_t pair = static_cast<std::uint64_t>(left) * (largest_token + 1) + right;
  for (std::size_t at = pair * 0x9E3779B97F4A7C15 >> 40;; ++at) {
    at &= slots_.size() - 1;
    const Slot& slot = slots_[at];
    if (slot.rank == no_rank || (slot.left == left && slot.right == right)) return at;
  }
}

Token Bpe::token_of(char byte) const {
  const auto code = static_cast<unsigned char>(byte);
  if (byte_tokens_[code] != no_token) return byte_tokens_[code];
  throw InputError("{}: model.vocab lacks the byte 0x{:02X}, which the text holds", origin_, code);
}

void Bpe::encode(std::string_view piece, std::vector<Token>& ids) const {
  if (!whole_pieces_.empty()) {
    const auto whole = whole_pieces_.find(std::string(piece));
    if (whole != whole_pieces_.end()) return ids.push_back(whole->second);
  }
  if (piece.size() <= longest_scanned) return merge_by_scanning(piece, ids);
  merge_by_rank(piece, ids);
}

void Bpe::merge_by_scanning(std::string_view piece, std::vector<Token>& ids) const {
  struct Part {
    Token token;
    Rank rank = no_rank;  // of the pair that starts here
    Token merged = no_token;
  };
  thread_local std::vector<Part> parts;  // kept, to spare an allocation for each word
  const auto rate = [&](std::size_t at) {
    const Slot pair = at + 1 < parts.size() ? lookup(parts[at].token, parts[at + 1].token) : Slot{};
    parts[at].rank = pair.rank;
    parts[at].merged = pair.merged;
  };

  parts.clear();
  for (const char byte : piece) parts.push_back({token_of(byte)});
  for (std::size_t at = 0; at < parts.size(); ++at) rate(at);
  while (parts.size() > 1) {
    const auto best = std::ranges::min_element(parts, {}, &Part::rank);
    if (best->rank == no_rank) break;
    const std::size_t at = best - parts.begin();
    best->token = best->merged;
    parts.erase(best + 1);
    rate(at);
    if (at > 0) rate(at - 1);
  }
  for (const Part& part : parts) ids.push_back(part.token);
}

void Bpe::merge_by_rank(std::string_view piece, std::vector<Token>& ids) const {
  if (piece.size() > INT32_MAX) {
    throw InputError("the text has an unbroken run of {} bytes, expected under 2 GiB",
                     piece.size());
  }
  struct Part {
    Token token;  // no_token once merged into its left neighbour
    Position previous, next;
  };
  const auto end = static_cast<Position>(piece.size());
  std::vector<Part> parts(end);
  for (Position at = 0; at < end; ++at) parts[at] = {token_of(piece[at]), at - 1, at + 1};
  const auto pair_at = [&](Position at) {
    const bool exists = at >= 0 && parts[at].token != no_token && parts[at].next != end;
    return exists ? lookup(parts[at].token, parts[parts[at].next].token) : Slot{};
  };

  // A list of places for each rank, where a heap of all pairs would miss the cache at every step.
  // A list is sorted once: while it is in use, only longer pairs than its own come into being.
  struct Places {
    std::vector<Position> positions;
    bool sorted = false;
  };
  std::map<Rank, Places> pending;
  const auto offer = [&](Position at) {
    if (const Rank rank = pair_at(at).rank; rank != no_rank) pending[rank].positions.push_back(at);
  };
  for (Position at = 0; at < end; ++at) offer(at);

  while (!pending.empty()) {
    const Rank rank = pending.begin()->first;
    auto& [positions, sorted] = pending.begin()->second;
    if (!sorted) std::ranges::sort(positions, std::greater());
    sorted = true;
    const Position at = positions.back();
    positions.pop_back();
    if (positions.empty()) pending.erase(pending.begin());

    const Slot pair = pair_at(at);
    if (pair.rank != rank) continue;  // an earlier merge took one of the two
    Part& left = parts[at];
    Part& right = parts[left.next];
    left = {pair.merged, left.previous, right.next};
    right.token = no_token;
    if (left.next != end) parts[left.next].previous = at;
    offer(left.previous);
    offer(at);
  }
  for (Position at = 0; at != end; at = parts[at].next) ids.push_back(parts[at].token);
}

}  // namespace step5::text
