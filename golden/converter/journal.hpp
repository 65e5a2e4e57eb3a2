// What a conversion has finished. It is kept as conversion.unfinished.json while the work goes on,
// and as conversion.json afterwards.
#pragma once

#include <optional>

#include "golden/converter/convert.hpp"
#include "golden/converter/source.hpp"
#include "ref_cpu/base/locked_folder.hpp"

namespace step5::converter {

constexpr const char* record_file_name = "conversion.json";
constexpr JournalFormat journal_format{"step5-nvfp4", 1};

struct ShardRecord {
  Index bytes = 0;
  std::string checksum;
  std::string source_sample;
  std::vector<TensorReport> tensors;
};

struct Journal {
  Recipe recipe = Recipe::experts;
  std::string source_identity;
  std::map<std::string, ShardRecord> shards;  ///< those that are synced and verified
  std::optional<Listing> replaced;            ///< while a conversion in place is unfinished
  bool finished = false;

  /// Empty if no conversion was begun in the folder.
  static std::optional<Journal> read(const Path& folder);
  std::string text() const;
};

}  // namespace step5::converter
