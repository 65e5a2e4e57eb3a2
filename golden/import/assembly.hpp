// Makes one tap's rows out of what a rule matched: splits, then ranks, then steps.
#pragma once

#include "golden/import/block.hpp"
#include "golden/import/dump.hpp"

namespace step5::dumps {

/// Whether each row has a list for each KV group, whose length the dump chooses.
bool has_open_lists(Tap tap);

/// What the model rounds the tap to if it is a sum: BF16 or F32.
DType sum_type_of(Tap tap);

class Assembly {
 public:
  /// `target` is one of the rule's, which are all taps of the config.
  Assembly(Dump& dump, const Config& config, const Rule& rule, const Target& target)
      : dump_(dump), config_(config), rule_(rule), target_(target) {}

  /// The rows of all steps, in order.
  Block rows(const Source& source, const Steps& steps, std::optional<DType> round);

  /// Whether partial sums were added that had been rounded to 16 bits.
  bool added_rounded_parts() const { return added_rounded_parts_; }

 private:
  /// A rank's share of one tap's row.
  struct Share {
    Index lines = 1;
    Index units = 1;  ///< heads, groups or elements in a line
    Index unit_width = 1;
    Index copies = 1;  ///< neighbouring ranks that hold the same KV group

    Index columns() const { return units * unit_width; }
  };

  Share share_of(const Source& source, Tap tap, Index slices, const TensorSpec& spec) const;
  Block read(const Source& source, const Item& item, Index slices, Share& own);
  Block split(const Block& fused, const std::vector<Share>& shares) const;
  Block pass(const Source& source, const Ranks& items, std::optional<DType> round);

  Dump& dump_;
  const Config& config_;
  const Rule& rule_;
  Target target_;
  bool added_rounded_parts_ = false;
};

/// An InputError unless the blocks can be stacked. With `same_shape`, also joined or added.
void require_alike(const Block& a, const Block& b, bool same_shape, const std::string& a_name,
                   const std::string& b_name);

}  // namespace step5::dumps
