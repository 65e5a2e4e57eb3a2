// The headers of a folder's shards, read without giving up at one that is missing or damaged.
#pragma once

#include "golden/converter/inspect.hpp"
#include "ref_cpu/checkpoint/shards.hpp"

namespace step5::converter {

struct Headers {
  /// The folder's index, or one made from whatever shards there are.
  ShardIndex index;
  bool is_index_whole = false;
  std::map<std::string, std::shared_ptr<const SafetensorsFile>> files;  ///< those with a header

  /// Null unless the tensor is listed and its shard's header has it.
  const StoredTensor* find(const std::string& tensor) const;
};

/// Notes the state of each shard in `inspection`.
Headers read_headers(const Path& folder, Inspection& inspection);

}  // namespace step5::converter
