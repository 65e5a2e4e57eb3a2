// Jobs and replies, as docs/protocol.md defines them. Both sides of the protocol are here.
#pragma once

#include <map>
#include <optional>
#include <set>

#include "golden/images.hpp"

namespace step5::certify {

constexpr int protocol_version = 1;

/// The first `tokens` of a sequence are a prefix-cache hit on the sequence `of`.
struct Prefix {
  Index of = 0;
  Index tokens = 0;
};

/// A sequence's next tokens, and the drafts that follow them in the pass and are rolled back.
struct Feed {
  Index sequence = 0;
  Index tokens = 0;
  std::vector<Token> rejected;
};

/// One pass.
using Step = std::vector<Feed>;

/// One run of the model, and what is wanted of it.
struct Sequence {
  std::vector<Token> tokens;
  Index prefill = 0;
  std::set<TapId> taps;
  std::optional<Positions> rows;  ///< empty for all
  std::set<TapId> whole;          ///< taps to which `rows` does not apply
  std::optional<Index> last_layer;
  Path out;
  std::optional<Prefix> prefix;  ///< in a schedule
  /// Rows for the placeholders, or a tile. A tile's `tokens` are patch_numbers(), and not in the
  /// file.
  std::optional<ImageInput> image;
  Path image_file;

  bool has_tile() const { return image && image->is_tile(); }
  bool has_stages() const { return !taps.empty() && taps.rbegin()->mtp(); }

  Index length() const { return std::ssize(tokens); }
  Index cached() const { return prefix ? prefix->tokens : 0; }
  /// The wanted rows of one of `taps`.
  Positions rows_of(const Config& config, TapId id) const;
};

struct Job {
  std::string id;
  std::string kind;
  Path reply;

  Path model;
  std::string experts;
  std::vector<Sequence> sequences;  ///< several only for `batch` and `schedule`
  std::vector<Step> steps;          ///< for `schedule`

  std::string op;
  Path vectors;
  Path cases;
  Path tokenizer;
  Path out;  ///< for the kinds without sequences

  Path folder() const { return reply.parent_path(); }
  Index tokens() const;
};

struct Reply {
  enum class Status { done, unsupported, failed };

  std::string id;
  Status status = Status::done;
  std::string reason;
  std::map<std::string, std::string> versions;
  Path weights;
  bool more = false;
  /// Where the port departed from a schedule.
  std::vector<std::string> not_honoured;
};

std::string job_text(const Job& job);
std::string reply_text(const Reply& reply);

// What does not follow the protocol is an InputError. Unknown fields and kinds are let through.
Job read_job(const Path& path);
Reply parse_reply(std::string_view text, const Path& path);

/// The names, in the model's order.
std::vector<std::string> tap_names(const std::set<TapId>& taps);

}  // namespace step5::certify
