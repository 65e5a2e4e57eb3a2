#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

struct pcre2_real_code_8;

namespace step5::text {

/// Cuts text into the pieces that merges may not cross. Each pattern cuts the pieces of the one
/// before it, and both its matches and the gaps between them are pieces.
class Splitter {
 public:
  using Visitor = std::function<void(std::string_view piece)>;

  /// An InputError that starts with `origin` for a pattern that cannot be used.
  Splitter(const std::vector<std::string>& patterns, const std::string& origin);

  /// `text` must be valid UTF-8.
  void split(std::string_view text, const Visitor& visit) const;

 private:
  class Run;

  std::string origin_;
  std::vector<std::shared_ptr<pcre2_real_code_8>> patterns_;
};

}  // namespace step5::text
