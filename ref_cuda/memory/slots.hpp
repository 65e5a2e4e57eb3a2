#pragma once

#include <list>
#include <unordered_map>
#include <vector>

#include "ref_cpu/base/index.hpp"

namespace step5::cuda {

/// Which of a fixed number of slots holds which key. The one used longest ago is given away first.
class LruSlots {
 public:
  explicit LruSlots(Index count) {
    for (Index slot = 0; slot < count; ++slot) by_age_.push_back({slot, no_key});
  }

  Index size() const { return std::ssize(by_age_); }
  bool holds(Index key) const { return entries_.contains(key); }

  bool is_full() const { return entries_.size() == by_age_.size(); }

  /// The key's slot, which becomes the most recent. A key that has none gets the oldest.
  Index use(Index key) {
    const auto found = entries_.find(key);
    const auto entry = found != entries_.end() ? found->second : by_age_.begin();
    if (entry->key != key) {
      entries_.erase(entry->key);
      entry->key = key;
      entries_.emplace(key, entry);
    }
    by_age_.splice(by_age_.end(), by_age_, entry);
    return entry->slot;
  }

  void forget_all() {
    entries_.clear();
    for (Entry& entry : by_age_) entry.key = no_key;
  }

 private:
  static constexpr Index no_key = -1;

  struct Entry {
    Index slot;
    Index key;
  };

  std::list<Entry> by_age_;  // the oldest first
  std::unordered_map<Index, std::list<Entry>::iterator> entries_;
};

}  // namespace step5::cuda
